#include "objects/idle_contexts.h"

#include "core/device.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "objects/context.h"

struct idle_context {
  struct object object;
  CUdevice device;
  unsigned retain_count;
  bool is_active;  // it has not been reset or fully released since it was last retained
};

// A context that is not active is retained too: the program may still hold its handle.
static CUresult create_idle_context(struct instance *instance, struct object *object,
                                    void **driver_handle) {
  struct idle_context *context = (struct idle_context *)object;
  CUdevice device = swap_device(instance, context->device);
  TRY(configure_context_flags(instance, context->device));
  for (unsigned i = 0; i < (context->retain_count ?: 1); i++) {
    TRY(instance->driver.cuDevicePrimaryCtxRetain((CUcontext *)driver_handle, device));
    instance->idle_contexts[context->device] = *driver_handle;
  }
  if (!context->retain_count) return instance->driver.cuDevicePrimaryCtxRelease_v2(device);
  return context->is_active ? CUDA_SUCCESS : instance->driver.cuDevicePrimaryCtxReset_v2(device);
}

// Not prebuilt, since each context takes hundreds of MiB on its GPU.
static const struct object_kind idle_context_kind = {.outlives_context = true,
                                                     .create = create_idle_context};

static struct idle_context *find_idle_context(CUdevice device) {
  return (unsigned)device < MAX_DEVICES ? find_object(context_handles[device], &idle_context_kind)
                                        : NULL;
}

static struct idle_context *add_idle_context(struct instance *instance, CUdevice device,
                                             CUcontext virtual_handle) {
  struct idle_context *context = allocate_object(&idle_context_kind, sizeof *context);
  if (!context) return NULL;
  context->device = device;
  add_object(instance, &context->object, context_handles[device] = virtual_handle);
  instance->idle_contexts[device] = context->object.driver_handles[instance->slot];
  return context;
}

CUresult record_idle_retain(struct instance *instance, CUdevice device, CUcontext virtual_handle) {
  if (device >= MAX_DEVICES || primary_context.device >= MAX_DEVICES)
    return disable_protection("more than 64 GPUs are visible; set CUDA_VISIBLE_DEVICES");
  struct idle_context *context =
      find_idle_context(device) ?: add_idle_context(instance, device, virtual_handle);
  if (!context) return CUDA_SUCCESS;
  context->retain_count++;
  context->is_active = true;
  return CUDA_SUCCESS;
}

void record_idle_release(CUdevice device, bool is_reset) {
  struct idle_context *context = find_idle_context(device);
  if (!context) return;
  if (!is_reset && context->retain_count) context->retain_count--;
  context->is_active &= !is_reset && context->retain_count;
  if (!context->is_active) clear_context_ids(device);
}

void clear_idle_retain_count(CUdevice device) {
  struct idle_context *context = find_idle_context(device);
  if (context) context->retain_count = 0;
}

bool is_idle_context_active(CUdevice device) {
  struct idle_context *context = find_idle_context(device);
  return context && context->is_active;
}

// Makes the idle context of `device` the protected one, and the protected one idle. `instance` must
// be `first_instance`. Returns false if the host is out of memory.
bool swap_protected_context(struct instance *instance, CUdevice device) {
  struct idle_context *next = find_idle_context(device),
                      *previous =
                          add_idle_context(instance, primary_context.device, instance->context);
  if (!previous) return false;
  previous->retain_count = primary_context.retain_count;
  previous->is_active = true;
  primary_context.retain_count = next->retain_count;
  primary_context.virtual_handle = instance->context = context_handles[device];
  primary_context.device = instance->device = device;
  instance->idle_contexts[device] = NULL;
  remove_object(&next->object);
  return true;
}

// For an instance that is shut down. The standby thread calls this without the big lock.
void reset_idle_contexts(struct instance *instance) {
  for (CUdevice device = 0; device < MAX_DEVICES; device++)
    if (instance->idle_contexts[device])
      instance->driver.cuDevicePrimaryCtxReset_v2(swap_device(instance, device));
}
