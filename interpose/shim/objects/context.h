// The settings of the primary context, which a new instance must be given.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"

// From cuCtxGetId, and from one of the driver's private tables.
enum context_id_kind { PUBLIC_CONTEXT_ID, PRIVATE_CONTEXT_ID, CONTEXT_ID_KINDS };

bool is_in_primary_context(void);
CUresult configure_context(struct instance *instance);
CUresult migrate_context(struct instance *instance);
CUresult record_context_limit(CUlimit limit, size_t value);
CUresult record_context_flags(CUdevice device, unsigned flags);
CUresult configure_context_flags(struct instance *instance, CUdevice device);
CUresult record_context_cache_config(CUfunc_cache config);
CUresult record_context_bank_config(CUsharedconfig config);
uint64_t get_stable_context_id(CUdevice device, enum context_id_kind kind, uint64_t driver_id);
void clear_context_ids(CUdevice device);
CUresult replace_current_context(CUcontext context);
CUresult set_current_context(CUcontext context);
CUresult exchange_capture_mode(CUstreamCaptureMode *mode);
CUresult get_primary_context_state(CUdevice device, unsigned *flags, int *is_active);
