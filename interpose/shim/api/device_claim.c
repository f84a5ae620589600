#include "api/device_claim.h"

#include "core/address_space.h"
#include "core/collective_ops.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/journal.h"
#include "memory/chunks.h"
#include "memory/pinned.h"
#include "objects/idle_contexts.h"
#include "recovery/instance_lifecycle.h"
#include "recovery/standby.h"

// Returns why protection cannot move to `device`, or NULL, in which case it is `selected_device`.
static const char *select_claimed_device(CUdevice device) {
  int compute_mode = CU_COMPUTEMODE_DEFAULT;
  first_instance.driver.cuDeviceGetAttribute(&compute_mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE,
                                             device);
  if (compute_mode != CU_COMPUTEMODE_DEFAULT) return "that GPU is in exclusive mode";
  if (shim_config->hooks_requested) return "hooks cannot move";
  if (!is_idle_context_active(device)) return "that GPU's context is not retained";
  // Module variables have chunks, even if the program has only loaded a library.
  if (active_instance != &first_instance || find_next_chunk(ARENA) || collective_ops.is_rank() ||
      last_barrier_id != committed_barrier_id)
    return "the first already has state";
  return select_device(device);
}

// The shim's streams, events and kernels stay in the previous context until that is destroyed.
static CUresult move_protection(struct instance *instance, CUdevice device) {
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUresult result = instance->driver.cuStreamSynchronize(instance->stream);  // a health probe
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  TRY(result);
  if (!swap_protected_context(instance, device)) return CUDA_ERROR_OUT_OF_MEMORY;
  fence_standby();
  discard_chunk_memory();  // there is none, but this starts the engine on `selected_device`
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  result = instance->driver.cuMemHostUnregister(shared_page) ?: init_context_resources(instance) ?: reregister_pinned_buffers(instance);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return result;
}

static void try_moving_protection(CUdevice device) {
  CUdevice first_device = primary_context.device;
  const char *failure_reason = pause_standby_thread();
  if (failure_reason) return (void)disable_protection(failure_reason);
  failure_reason = select_claimed_device(device);
  CUresult result = failure_reason ? CUDA_SUCCESS : move_protection(&first_instance, device);
  resume_standby_thread();
  if (failure_reason || result)
    disable_protectionf(
        "the program opened GPU %d but uses a second GPU, %d, and %s; select that GPU with "
        "CUDA_VISIBLE_DEVICES",
        first_device, device, failure_reason ?: get_error_name(result));
}

// Any other instance has registered the snapshot ring when it was opened.
static void finish_first_instance(struct instance *instance) {
  CUresult result = instance->driver.cuCtxPushCurrent_v2(instance->context);
  if (!result) {
    result = register_snapshot_ring(instance);
    instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  }
  if (result) disable_protection("the driver cannot pin memory");
}

static void make_first_claim(CUdevice device) {
  if (is_protecting() && device != primary_context.device) try_moving_protection(device);
  if (is_protecting() && active_instance == &first_instance) finish_first_instance(&first_instance);
  claimed_device = primary_context.device;
}

// Does nothing unless the program has retained the context of `device`.
void claim_device(CUdevice device) {
  if (device == claimed_device || primary_context.has_second_device ||
      (unsigned)device >= MAX_DEVICES || !context_handles[device])
    return;
  lock();
  if (claimed_device == NO_DEVICE) make_first_claim(device);
  if (device != claimed_device) {
    primary_context.has_second_device = true;
    disable_protectionf(
        "the program uses a second GPU, %d, beside GPU %d; run one process for each GPU", device,
        claimed_device);
  }
  unlock();
}
