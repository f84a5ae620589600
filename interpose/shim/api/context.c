// Primary contexts: the only ones that a protected program has.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api/device_claim.h"
#include "api/startup.h"
#include "base/driver.gen.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "memory/allocator.h"
#include "memory/pinned.h"
#include "objects/context.h"
#include "objects/idle_contexts.h"
#include "objects/pass.gen.h"
#include "objects/pools.h"

CUresult cuInit(unsigned flags) {
  CUresult result = FORWARD(pass_cuInit(instance, flags));
  if (!result || flags) return result;
  struct message message = {.kind = NO_GPU};
  COPY_TEXT(message.no_gpu.reason, get_error_name(result));
  send_notification(message, -1);
  return result;
}

static CUresult retain_primary_context(struct instance *instance, CUcontext *context,
                                       CUdevice device) {
  TRY(pass_cuDevicePrimaryCtxRetain(instance, context, device));
  if (!primary_context.virtual_handle) {
    primary_context =
        (struct primary_context){.device = device, .virtual_handle = instance->context = *context};
    if (device < MAX_DEVICES) context_handles[device] = *context;
    init_device_selection(instance);
    start_protection(instance);
  }
  if (state == FINISHED)
    disable_protection("the program destroyed its context and created another");
  if (device != primary_context.device) return record_idle_retain(instance, device, *context);
  primary_context.retain_count++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return LOCKED(retain_primary_context(instance, context, device));
}

// Chunks and pinned buffers do not belong to the context, so they are freed explicitly when it is
// destroyed.
static CUresult release_or_reset_context(struct instance *instance, CUdevice device,
                                         bool is_reset) {
  bool is_destroyed = primary_context.virtual_handle && device == primary_context.device &&
                      (is_reset || primary_context.retain_count == 1);
  if (is_destroyed && !is_exiting) {
    set_state(FINISHED, "the program destroyed its context");
    instance->driver.cuCtxPushCurrent_v2(instance->context);
    instance->driver.cuCtxSynchronize();
    collect_pool_blocks(instance, UINT64_MAX);
    remove_all_chunks(instance);
    remove_all_pinned_buffers(instance);
    instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
    remove_context_objects();
    primary_context.generation++;
    clear_context_ids(device);
  }
  TRY(is_reset ? pass_cuDevicePrimaryCtxReset_v2(instance, device)
               : pass_cuDevicePrimaryCtxRelease_v2(instance, device));
  record_idle_release(device, is_reset);
  if (!is_reset && primary_context.retain_count && device == primary_context.device)
    primary_context.retain_count--;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  return LOCKED(release_or_reset_context(instance, device, false));
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  return LOCKED(release_or_reset_context(instance, device, true));
}

// The unversioned functions differ from _v2: release accepts a context that is not retained, and
// reset also releases it.
CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  CUresult result = cuDevicePrimaryCtxRelease_v2(device);
  return result == CUDA_ERROR_INVALID_CONTEXT ? CUDA_SUCCESS : result;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  TRY(cuDevicePrimaryCtxReset_v2(device));
  lock();
  if (device == primary_context.device) primary_context.retain_count = 0;
  clear_idle_retain_count(device);
  unlock();
  return FORWARD(pass_cuDevicePrimaryCtxReset(instance, device));
}

CUresult cuCtxSetCurrent(CUcontext context) { return replace_current_context(context); }

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  TRY(FORWARD(pass_cuCtxPushCurrent_v2(instance, context)));
  push_thread_device(get_context_device(context));
  if (thread.context_depth > MAX_CONTEXT_DEPTH) claim_current_device();  // see `device_stack`
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  TRY(FORWARD(pass_cuCtxPopCurrent_v2(instance, context)));
  pop_thread_device();
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) { return cuCtxPushCurrent_v2(context); }
CUresult cuCtxPopCurrent(CUcontext *context) { return cuCtxPopCurrent_v2(context); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  return exchange_capture_mode(mode);
}

static CUresult get_context_id(struct instance *instance, CUcontext context,
                               unsigned long long *id) {
  TRY(pass_cuCtxGetId(instance, context, id));
  if (!is_protecting()) return CUDA_SUCCESS;
  *id = get_stable_context_id(context ? get_context_device(context) : thread.current_device,
                              PUBLIC_CONTEXT_ID, *id);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long *id) {
  return LOCKED(get_context_id(instance, context, id));
}

// PyTorch calls cuCtxGetDevice and cuDevicePrimaryCtxGetState 16,000 times a token. For the
// protected context, both return cached values without a driver call. A fault shows at the next
// launch instead.

static bool get_cached_device(CUdevice *device, CUcontext context) {
  bool is_primary = context ? context == primary_context.virtual_handle
                            : thread.context_depth && !is_on_other_device();
  if (!is_primary || !device || state > GAP || !shared_page) return false;
  *device = context ? get_context_device(context) : thread.current_device;
  return true;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  return get_cached_device(device, NULL) ? CUDA_SUCCESS
                                         : FORWARD(pass_cuCtxGetDevice(instance, device));
}

#ifdef HAS_cuCtxGetDevice_v2
CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context) {
  return get_cached_device(device, context)
             ? CUDA_SUCCESS
             : FORWARD(pass_cuCtxGetDevice_v2(instance, device, context));
}
#endif

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  return get_primary_context_state(device, flags, is_active);
}
