#include "objects/deferred_free.h"

#include <stdlib.h>

#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "journal/recording.h"
#include "memory/allocator.h"
#include "memory/synchronization.h"
#include "objects/pools.h"

// Frees that were requested during a capture, when the context cannot be synchronized.
static struct deferred_free {
  CUdeviceptr address;
  struct deferred_free *next;
} *deferred_frees;

static CUresult defer_free(CUdeviceptr address) {
  struct deferred_free *item = malloc(sizeof *item);
  if (!item) return CUDA_ERROR_OUT_OF_MEMORY;
  *item = (struct deferred_free){address, deferred_frees};
  deferred_frees = item;
  return CUDA_SUCCESS;
}

// Like the driver's frees, this waits for queued work, which may still use the memory.
CUresult run_deferred_frees(void) {
  lock();
  struct deferred_free *pending = open_capture_count ? NULL : deferred_frees;
  if (pending) deferred_frees = NULL;
  unlock();
  if (!pending) return CUDA_SUCCESS;

  CUresult result = wait_for_gpu();
  lock();
  for (struct deferred_free *next; pending; pending = next) {
    next = pending->next;
    if (result == CUDA_ERROR_NOT_READY) {
      pending->next = deferred_frees;
      deferred_frees = pending;
      continue;
    }
    if (!result && find_allocation(pending->address))
      free_to_arena(active_instance, pending->address, last_barrier_id);
    free(pending);
  }
  unlock();
  return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
}

// Allocates and frees a temporary buffer in the driver, which waits as the program's cuMemFree
// would.
static CUresult synchronize_during_capture(struct instance *instance) {
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  instance->driver.cuThreadExchangeStreamCaptureMode(&mode);
  CUdeviceptr temporary;
  CUresult result =
      instance->driver.cuMemAlloc_v2(&temporary, 1) ?: instance->driver.cuMemFree_v2(temporary);
  void *host_temporary;
  if (result == CUDA_ERROR_OUT_OF_MEMORY)
    result = instance->driver.cuMemHostAlloc(&host_temporary, 1, 0)
                 ?: instance->driver.cuMemFreeHost(host_temporary);
  instance->driver.cuThreadExchangeStreamCaptureMode(&mode);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return result;
}

// Programs rely on cuMemFree's implicit synchronization, so every call waits for the GPU.
CUresult free_allocation(CUdeviceptr address, bool waits_during_capture) {
  CUresult result = wait_for_gpu();
  bool is_capturing = result == CUDA_ERROR_NOT_READY;
  if (!is_capturing) TRY(result);
  if (is_capturing && waits_during_capture) TRY(FORWARD(synchronize_during_capture(instance)));
  lock();
  result = mark_freed(address) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  if (!result && is_capturing) result = defer_free(address);
  if (!result && !is_capturing) free_to_arena(active_instance, address, last_barrier_id);
  unlock();
  return result ?: run_deferred_frees();
}
