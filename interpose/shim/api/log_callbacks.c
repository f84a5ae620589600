// The driver's error log callbacks. PyTorch registers one at its first CUDA call and unregisters it
// at exit, by when another instance may be active. Only the instance that issued a handle knows it.
#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>

#include "base/driver.gen.h"
#include "core/dispatch.h"
#include "core/instance.h"

#ifdef HAS_cuLogsRegisterCallback
// The program's handle is the address of one of these. The list is append-only and has no lock, so
// an exit handler never waits for another thread.
static struct log_callback {
  struct instance *_Atomic issuer;  // NULL once unregistered
  CUlogsCallbackHandle handle;
  struct log_callback *next;
} *_Atomic log_callbacks;

// Not repeated after a recovery, which would register the callback twice.
CUresult cuLogsRegisterCallback(CUlogsCallback function, void *data, CUlogsCallbackHandle *handle) {
  struct instance *instance = enter();
  struct log_callback *callback = handle ? malloc(sizeof *callback) : NULL;
  CUresult result = handle && !callback ? CUDA_ERROR_OUT_OF_MEMORY
                                        : instance->driver.cuLogsRegisterCallback(
                                              function, data, callback ? &callback->handle : NULL);
  thread.entered_instance = NULL;
  if (result || !callback) return free(callback), result;
  callback->issuer = instance;
  callback->next = log_callbacks;
  while (!atomic_compare_exchange_weak(&log_callbacks, &callback->next, callback)) continue;
  *handle = (CUlogsCallbackHandle)callback;
  return CUDA_SUCCESS;
}

// This call needs no context. An instance that is being unloaded logs nothing more.
CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) {
  struct log_callback *callback = log_callbacks;
  while (callback && callback != (struct log_callback *)handle) callback = callback->next;
  struct instance *issuer = callback ? atomic_exchange(&callback->issuer, NULL) : NULL;
  if (!issuer) return CUDA_ERROR_INVALID_VALUE;
  issuer->direct_call_count++;
  CUresult result = issuer->driver.cuLogsUnregisterCallback(callback->handle);
  issuer->direct_call_count--;
  return issuer->library ? result : CUDA_SUCCESS;
}
#endif
