// The primary contexts of GPUs other than the protected one. A program may retain them and make
// them current, for example to query free memory. They hold no state, so a recovery only retains
// them again. All functions are called under the big lock.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"

CUresult record_idle_retain(struct instance *instance, CUdevice device, CUcontext virtual_handle);
void record_idle_release(CUdevice device, bool is_reset);
void clear_idle_retain_count(CUdevice device);
bool is_idle_context_active(CUdevice device);
bool swap_protected_context(struct instance *instance, CUdevice device);
void reset_idle_contexts(struct instance *instance);
