#include "objects/context.h"

#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "objects/pass.gen.h"

static struct {
  bool is_set;
  size_t value;
} limits[CU_LIMIT_MAX];
static CUfunc_cache cache_config;  // 0 is the default, as for `bank_config`
static CUsharedconfig bank_config;

static struct device_settings {
  bool has_flags;  // the program has set `flags`
  unsigned flags;
  _Atomic uint64_t cached_flags;  // the driver's flags plus 1, or 0
  _Atomic uint64_t ids[CONTEXT_ID_KINDS];
} settings[MAX_DEVICES + 1];

// Ordinals that are out of range share the last element.
static struct device_settings *get_settings(CUdevice device) {
  return &settings[(unsigned)device < MAX_DEVICES ? device : MAX_DEVICES];
}

CUresult replace_current_context(CUcontext context) {
  TRY(FORWARD_AS("cuCtxSetCurrent", pass_cuCtxSetCurrent(instance, context)));
  pop_thread_device();
  if (context) push_thread_device(get_context_device(context));
  return CUDA_SUCCESS;
}

// For the shim's own threads. If protection moves to another GPU, `wait_for_recovery` follows it.
CUresult set_current_context(CUcontext context) {
  thread.follows_protected_device = true;
  return replace_current_context(context);
}

// Libraries key their caches by a context's id, so this returns the first `driver_id` of `device`.
// Each instance numbers its contexts from the start, so the recovery count keeps new ids unique.
uint64_t get_stable_context_id(CUdevice device, enum context_id_kind kind, uint64_t driver_id) {
  uint64_t known_id = 0;
  if (device != primary_context.device) driver_id ^= recovery_count << 40;
  atomic_compare_exchange_strong(&get_settings(device)->ids[kind], &known_id, driver_id);
  return known_id ?: driver_id;
}

void clear_context_ids(CUdevice device) {
  for (int kind = 0; kind < CONTEXT_ID_KINDS; kind++) get_settings(device)->ids[kind] = 0;
}

CUresult exchange_capture_mode(CUstreamCaptureMode *mode) {
  if (!mode) return CUDA_ERROR_INVALID_VALUE;
  CUstreamCaptureMode requested_mode = *mode;
  TRY(FORWARD_AS("cuThreadExchangeStreamCaptureMode",
                 (*mode = requested_mode, pass_cuThreadExchangeStreamCaptureMode(instance, mode))));
  thread.capture_mode = requested_mode;
  return CUDA_SUCCESS;
}

CUresult record_context_limit(CUlimit limit, size_t value) {
  if (limit >= CU_LIMIT_MAX) return disable_protection("the program sets an unknown context limit");
  limits[limit].is_set = true;
  limits[limit].value = value;
  return CUDA_SUCCESS;
}

CUresult record_context_flags(CUdevice device, unsigned flags) {
  get_settings(device)->has_flags = true;
  get_settings(device)->flags = flags;
  return CUDA_SUCCESS;
}

// `device` is the program's ordinal.
CUresult configure_context_flags(struct instance *instance, CUdevice device) {
  if (!get_settings(device)->has_flags) return CUDA_SUCCESS;
  return instance->driver.cuDevicePrimaryCtxSetFlags_v2(swap_device(instance, device),
                                                        get_settings(device)->flags);
}

CUresult record_context_cache_config(CUfunc_cache config) {
  cache_config = config;
  return CUDA_SUCCESS;
}

CUresult record_context_bank_config(CUsharedconfig config) {
  bank_config = config;
  return CUDA_SUCCESS;
}

CUresult configure_context(struct instance *instance) {
  if (cache_config) TRY(instance->driver.cuCtxSetCacheConfig(cache_config));
  if (bank_config) TRY(instance->driver.cuCtxSetSharedMemConfig(bank_config));
  TRY(configure_context_flags(instance, primary_context.device));
  for (CUlimit limit = 0; limit < CU_LIMIT_MAX; limit++)
    if (limits[limit].is_set) TRY(instance->driver.cuCtxSetLimit(limit, limits[limit].value));
  return CUDA_SUCCESS;
}

// `instance` has already retained its context once, which counts toward `retain_count`.
CUresult migrate_context(struct instance *instance) {
  for (unsigned i = 1; i < primary_context.retain_count; i++)
    TRY(instance->driver.cuDevicePrimaryCtxRetain(&(CUcontext){0}, instance->device));
  return CUDA_SUCCESS;
}

bool is_in_primary_context(void) {
  CUcontext current;
  return !FORWARD_AS("cuCtxGetCurrent", pass_cuCtxGetCurrent(instance, &current)) && current &&
         current == primary_context.virtual_handle;
}

CUresult get_primary_context_state(CUdevice device, unsigned *flags, int *is_active) {
  struct device_settings *known = get_settings(device);
  uint64_t cached = known->cached_flags;
  if (cached && !known->has_flags && device == primary_context.device && flags && is_active &&
      state <= GAP) {
    *flags = cached - 1;
    *is_active = true;
    return CUDA_SUCCESS;
  }
  TRY(FORWARD_AS("cuDevicePrimaryCtxGetState",
                 pass_cuDevicePrimaryCtxGetState(instance, device, flags, is_active)));
  if (shared_page && device == primary_context.device && !known->has_flags)
    known->cached_flags = (uint64_t)*flags + 1;
  return CUDA_SUCCESS;
}
