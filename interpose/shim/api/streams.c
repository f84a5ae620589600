// The handwritten exports that take a stream.
#include "api/device_claim.h"
#include "api/per_thread_stream.h"
#include "core/dispatch.h"
#include "graphs/graph.h"
#include "ipc/process_state.h"
#include "journal/callback_order.h"
#include "objects/deferred_free.h"
#include "objects/pass.gen.h"
#include "record/host_callbacks.h"

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data) {
  claim_current_device();
  if (stream == CU_STREAM_PER_THREAD) stream = get_per_thread_stream();
  if (!is_protecting() || !function)
    return FORWARD(pass_cuLaunchHostFunc(instance, stream, function, data));
  return LOCKED(enqueue_host_callback(
      instance, (struct host_callback){.function = function, .stream = stream, .data = data}, 0));
}

#ifdef HAS_cuLaunchHostFunc_v2
CUresult cuLaunchHostFunc_v2(CUstream stream, CUhostFn function, void *data, unsigned sync_mode) {
  claim_current_device();
  if (stream == CU_STREAM_PER_THREAD) stream = get_per_thread_stream();
  if (!is_protecting() || !function)
    return FORWARD(pass_cuLaunchHostFunc_v2(instance, stream, function, data, sync_mode));
  struct host_callback callback = {.function = function,
                                   .stream = stream,
                                   .data = data,
                                   .has_sync_mode = true,
                                   .sync_mode = sync_mode};
  return LOCKED(enqueue_host_callback(instance, callback, 0));
}
#endif

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback function, void *data,
                             unsigned flags) {
  claim_current_device();
  if (stream == CU_STREAM_PER_THREAD) stream = get_per_thread_stream();
  if (!is_protecting() || !function)
    return FORWARD(pass_cuStreamAddCallback(instance, stream, function, data, flags));
  return LOCKED(enqueue_host_callback(
      instance, (struct host_callback){.status_function = function, .stream = stream, .data = data},
      flags));
}

CUresult cuStreamEndCapture(CUstream virtual_handle, CUgraph *graph) {
  if (virtual_handle == CU_STREAM_PER_THREAD) virtual_handle = get_per_thread_stream();
  CUresult result = LOCKED(end_capture(instance, virtual_handle, graph));
  run_deferred_frees();
  return result;
}
