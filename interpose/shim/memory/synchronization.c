#include "memory/synchronization.h"

#include "base/clock.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "journal/recording.h"

// Synchronizing the context would invalidate a capture, so the two are mutually exclusive.
static _Atomic unsigned synchronizing_count;

// Under the big lock, so no new synchronization can start. Waits up to 5 s for those in progress.
CUresult wait_before_capture(void) {
  WAIT_UNTIL(!synchronizing_count, 5 * SECOND, MILLISECOND);
  return CUDA_SUCCESS;
}

static CUresult synchronize_context(struct instance *instance) {
  thread.entered_instance = NULL;
  lock();
  bool is_allowed = !open_capture_count && instance == active_instance;
  synchronizing_count += is_allowed;
  unlock();
  if (!is_allowed) return CUDA_ERROR_NOT_READY;
  thread.entered_instance = instance;
  CUresult result = instance->driver.cuCtxPushCurrent_v2(instance->context);
  if (!result) {
    result = instance->driver.cuCtxSynchronize();
    instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  }
  synchronizing_count--;
  return result;
}

// Returns CUDA_ERROR_NOT_READY if a capture is open.
CUresult wait_for_gpu(void) { return FORWARD(synchronize_context(instance)); }

// Call before taking the big lock for a call in which the driver would wait for the GPU.
CUresult wait_before_release(void) {
  bool is_needed = primary_context.retain_count && !is_exiting && state != FINISHED;
  CUresult result = is_needed ? wait_for_gpu() : CUDA_SUCCESS;
  return is_sticky_error(result) ? result : CUDA_SUCCESS;
}
