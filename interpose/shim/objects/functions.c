#include "objects/functions.h"

#include <stdlib.h>
#include <string.h>

#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/journal.h"
#include "objects/modules.h"

#define UNKNOWN_ATTRIBUTE_REASON \
  "the program sets an unknown attribute, or one of an untracked kernel"

// Incremented after each change to what `configure_functions` sets for a replay.
static _Atomic uint64_t configuration_version = 1;

static CUresult create_kernel(struct instance *instance, struct object *object,
                              void **driver_handle) {
  instance->configured_version = 0;
  return instance->driver.cuLibraryGetKernel((CUkernel *)driver_handle,
                                             object->parent->driver_handles[instance->slot],
                                             ((struct function *)object)->symbol);
}

// Either call also loads the code, so that the standby does not load it during a recovery.
static CUresult create_function(struct instance *instance, struct object *object,
                                void **driver_handle) {
  void *parent = object->parent->driver_handles[instance->slot];
  const char *symbol = ((struct function *)object)->symbol;
  instance->configured_version = 0;
  return object->parent->kind->create == create_kernel
             ? instance->driver.cuKernelGetFunction((CUfunction *)driver_handle, parent)
             : instance->driver.cuModuleGetFunction((CUfunction *)driver_handle, parent, symbol);
}

static void release_function(struct object *object) {
  struct function *function = (struct function *)object;
  free(function->symbol);
  free(function->parameters);
}

static const struct object_kind kernel_kind = {.is_prebuilt = true,
                                               .outlives_context = true,
                                               .create = create_kernel,
                                               .release = release_function};
static const struct object_kind function_kind = {
    .is_prebuilt = true, .create = create_function, .release = release_function};

bool is_kernel(const struct function *function) { return function->object.kind == &kernel_kind; }

struct function *find_function(void *virtual_handle) {
  return find_object(virtual_handle, &function_kind) ?: find_object(virtual_handle, &kernel_kind);
}

static CUresult add_function(struct instance *instance, const struct object_kind *kind,
                             void *virtual_handle, struct object *parent, const char *symbol) {
  if (!is_protecting() || find_function(virtual_handle)) return CUDA_SUCCESS;
  if (!parent) return disable_protection("the program uses code from an untracked module");
  struct function *function = allocate_object(kind, sizeof *function);
  if (!function) return CUDA_SUCCESS;
  if (!(function->symbol = strdup(symbol)))
    return free(function), disable_protection("the host is out of memory");
  function->object.parent = parent;
  add_object(instance, &function->object, virtual_handle);
  return CUDA_SUCCESS;
}

CUresult record_function(struct instance *instance, CUfunction virtual_handle, CUmodule module,
                         const char *symbol) {
  return add_function(instance, &function_kind, virtual_handle, find_module(module), symbol);
}

CUresult record_kernel(struct instance *instance, CUkernel virtual_handle, CUlibrary library,
                       const char *symbol) {
  return add_function(instance, &kernel_kind, virtual_handle, find_module(library), symbol);
}

CUresult record_kernel_function(struct instance *instance, CUfunction virtual_handle,
                                CUkernel kernel) {
  struct function *parent = find_object(kernel, &kernel_kind);
  return add_function(instance, &function_kind, virtual_handle, (struct object *)parent,
                      parent ? parent->symbol : "");
}

static CUresult record_enumerated_handle(struct instance *instance, void **handle, void *owner,
                                         bool is_library) {
  void *driver_handle = *handle;
  *handle = TO_VIRTUAL_HANDLE(driver_handle);
  if (!is_protecting()) return CUDA_SUCCESS;
  const char *symbol;
  CUresult result = is_library ? instance->driver.cuKernelGetName(&symbol, driver_handle)
                               : instance->driver.cuFuncGetName(&symbol, driver_handle);
  if (is_sticky_error(result)) return result;
  if (result) return disable_protection("the driver does not report an enumerated kernel's name");
  return add_function(instance, is_library ? &kernel_kind : &function_kind, *handle,
                      find_module(owner), symbol);
}

// `handles` has room for `capacity` driver handles, which this replaces with virtual handles.
// Another instance finds each by its name.
CUresult record_enumeration(struct instance *instance, void **handles, unsigned capacity,
                            void *owner, bool is_library) {
  unsigned count;
  TRY(is_library ? instance->driver.cuLibraryGetKernelCount(&count, TO_DRIVER_HANDLE(owner))
                 : instance->driver.cuModuleGetFunctionCount(&count, TO_DRIVER_HANDLE(owner)));
  for (unsigned i = 0; handles && i < count && i < capacity; i++)
    TRY(record_enumerated_handle(instance, &handles[i], owner, is_library));
  return CUDA_SUCCESS;
}

// The module of a library's kernel may be one that the program has not seen yet.
CUresult record_function_module(struct instance *instance, CUmodule module,
                                CUfunction virtual_handle) {
  struct function *function = find_function(virtual_handle);
  return record_library_module(
      instance, module, function ? get_root_object(&function->object)->virtual_handle : NULL);
}

// The driver's string is valid only while its instance lives, so `*symbol` is set to the shim's
// copy.
CUresult substitute_stored_symbol(const char **symbol, void *virtual_handle) {
  struct function *function = find_function(virtual_handle);
  if (function) *symbol = function->symbol;
  return CUDA_SUCCESS;
}

// For a function that the program found by enumerating a module. `*adopted` is NULL on failure.
CUresult adopt_function(struct instance *instance, CUfunction virtual_handle,
                        struct function **adopted) {
  CUmodule module;
  const char *symbol;
  CUfunction driver_handle = TO_DRIVER_HANDLE(virtual_handle);
  CUresult result = instance->driver.cuFuncGetModule(&module, driver_handle)
                        ?: instance->driver.cuFuncGetName(&symbol, driver_handle);
  if (!result) module = TO_VIRTUAL_HANDLE(module);
  if (!result && find_module(module)) record_function(instance, virtual_handle, module, symbol);
  *adopted = find_function(virtual_handle);
  return is_sticky_error(result) ? result : CUDA_SUCCESS;
}

// Queries the parameter layout, on a function's first launch.
CUresult describe_function(struct instance *instance, struct function *function) {
  void *driver_handle = function->object.driver_handles[instance->slot];
  bool is_library_kernel = is_kernel(function);
  function->parameter_count = function->parameter_bytes = 0;
  for (size_t offset, size;;) {
    uint32_t index = function->parameter_count;
    CUresult result =
        is_library_kernel
            ? instance->driver.cuKernelGetParamInfo(driver_handle, index, &offset, &size)
            : instance->driver.cuFuncGetParamInfo(driver_handle, index, &offset, &size);
    if (result == CUDA_ERROR_INVALID_VALUE) break;
    TRY(result);
    struct parameter *grown = reallocarray(function->parameters, index + 1, sizeof *grown);
    if (!grown) return CUDA_ERROR_OUT_OF_MEMORY;
    function->parameters = grown;
    grown[function->parameter_count++] = (struct parameter){offset, size};
    if (offset + size > function->parameter_bytes) function->parameter_bytes = offset + size;
  }
  function->is_described = true;

  // The launch loads the kernel in this instance. Recording its function makes the standby load it
  // too.
  CUfunction loaded;
  if (!is_library_kernel || instance->driver.cuKernelGetFunction(&loaded, driver_handle))
    return CUDA_SUCCESS;
  return record_kernel_function(instance, function->loaded = TO_VIRTUAL_HANDLE(loaded),
                                function->object.virtual_handle);
}

static void copy_extra_buffer(char *bytes, size_t size, void **extra) {
  const void *buffer = NULL;
  size_t buffer_size = 0;
  for (; extra && extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE) buffer_size = *(size_t *)extra[1];
  }
  memset(bytes, 0, size);
  if (buffer) memcpy(bytes, buffer, buffer_size < size ? buffer_size : size);
}

// Padding is zeroed: stale bytes there could look like an address.
void pack_parameters(const struct function *function, char *bytes, void **parameters,
                     void **extra) {
  if (!parameters) return copy_extra_buffer(bytes, function->parameter_bytes, extra);
  for (uint32_t i = 0, end = 0; i < function->parameter_count; i++) {
    struct parameter parameter = function->parameters[i];
    while (end < parameter.offset) bytes[end++] = 0;
    memcpy(bytes + parameter.offset, parameters[i], parameter.size);
    end = parameter.offset + parameter.size;
  }
}

// Libraries change a kernel's shared-memory limit between launches, so replay uses
// `max_shared_memory`. Any other change is rare, and opens a gap if the journal has a launch of the
// function.
static CUresult store_attribute(void *virtual_handle, CUfunction_attribute attribute, int value) {
  if (!is_protecting()) return CUDA_SUCCESS;
  struct function *function = find_function(virtual_handle);
  if (!function || attribute >= (int)MAX_FUNCTION_ATTRIBUTES)
    return disable_protection(UNKNOWN_ATTRIBUTE_REASON);
  if (function->attributes_set & 1u << attribute && function->attributes[attribute] == value)
    return CUDA_SUCCESS;
  bool is_changed = true;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    is_changed = value > function->max_shared_memory;
    if (is_changed) function->max_shared_memory = value;
  } else if (attribute != CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT &&
             function->object.needed_until > committed_barrier_id) {
    open_gap("an attribute of a kernel changed");
  }
  function->attributes[attribute] = value;
  function->attributes_set |= 1u << attribute;
  if (is_changed) configuration_version++;
  return CUDA_SUCCESS;
}

// Incremented when attributes are set other than by `set_attribute_if_changed`.
static uint64_t attribute_epoch;

CUresult record_function_attribute(void *virtual_handle, CUfunction_attribute attribute,
                                   int value) {
  attribute_epoch++;
  return store_attribute(virtual_handle, attribute, value);
}

// The generated pass_cuKernelSetAttribute depends on variables.c, which depends on this file.
static CUresult call_set_attribute(struct instance *instance, CUfunction_attribute attribute,
                                   int value, CUkernel kernel, CUdevice device) {
  if (instance->translates_handles) device = swap_device(instance, device);
  return instance->driver.cuKernelSetAttribute(attribute, value, TO_DRIVER_HANDLE(kernel), device);
}

// Libraries set the same value before each launch.
static CUresult set_attribute_if_changed(struct instance *instance, struct function *kernel,
                                         CUfunction_attribute attribute, int value) {
  if (kernel->attribute_epoch != attribute_epoch) kernel->cached_attributes = 0;
  kernel->attribute_epoch = attribute_epoch;
  if (kernel->cached_attributes & 1u << attribute && kernel->attributes[attribute] == value)
    return CUDA_SUCCESS;
  TRY(call_set_attribute(instance, attribute, value, kernel->object.virtual_handle,
                         primary_context.device));
  kernel->cached_attributes |= 1u << attribute;
  return store_attribute(kernel->object.virtual_handle, attribute, value);
}

// Loading a kernel may wait for the GPU, so the big lock is held only if `kernel->loaded` is set.
CUresult set_kernel_attribute(CUfunction_attribute attribute, int value, CUkernel virtual_handle,
                              CUdevice device) {
  lock();
  struct function *kernel = is_protecting() ? find_object(virtual_handle, &kernel_kind) : NULL;
  bool is_loaded = kernel && kernel->loaded && device == primary_context.device &&
                   (unsigned)attribute < MAX_FUNCTION_ATTRIBUTES;
  CUresult result = is_loaded
                        ? FORWARD_AS("cuKernelSetAttribute",
                                     set_attribute_if_changed(instance, kernel, attribute, value))
                        : 0;
  unlock();
  if (is_loaded) return result;
  return FORWARD_AS("cuKernelSetAttribute",
                    call_set_attribute(instance, attribute, value, virtual_handle, device)
                        ?: RECORD(record_function_attribute(virtual_handle, attribute, value)));
}

CUresult record_cache_config(void *virtual_handle, CUfunc_cache config) {
  struct function *function = find_function(virtual_handle);
  if (!function) return disable_protection(UNKNOWN_ATTRIBUTE_REASON);
  function->cache_config = config;
  function->has_cache_config = true;
  configuration_version++;
  return CUDA_SUCCESS;
}

CUresult record_bank_config(void *virtual_handle, CUsharedconfig config) {
  struct function *function = find_function(virtual_handle);
  if (!function) return disable_protection(UNKNOWN_ATTRIBUTE_REASON);
  function->bank_config = config;
  function->has_bank_config = true;
  configuration_version++;
  return CUDA_SUCCESS;
}

static CUresult configure_function(struct instance *instance, struct function *function,
                                   bool for_replay) {
  void *driver_handle = function->object.driver_handles[instance->slot];
  if (function->has_cache_config)
    TRY(is_kernel(function)
            ? instance->driver.cuKernelSetCacheConfig(driver_handle, function->cache_config,
                                                      instance->device)
            : instance->driver.cuFuncSetCacheConfig(driver_handle, function->cache_config));
  if (function->has_bank_config)
    TRY(instance->driver.cuFuncSetSharedMemConfig(driver_handle, function->bank_config));
  for (uint32_t remaining = function->attributes_set; remaining; remaining &= remaining - 1) {
    CUfunction_attribute attribute = __builtin_ctz(remaining);
    int value = function->attributes[attribute];
    if (for_replay && attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      value = function->max_shared_memory;
    TRY(is_kernel(function) ? instance->driver.cuKernelSetAttribute(attribute, value, driver_handle,
                                                                    instance->device)
                            : instance->driver.cuFuncSetAttribute(driver_handle, attribute, value));
  }
  return CUDA_SUCCESS;
}

// Sets the attributes of every function that the instance has so far.
CUresult configure_functions(struct instance *instance, bool for_replay) {
  uint64_t version = configuration_version;
  if (!for_replay) attribute_epoch++;
  for (struct object *object = NULL; (object = get_next_object(&prebuilt_objects, object));)
    if (object->kind->release == release_function && object->driver_handles[instance->slot])
      TRY(configure_function(instance, (struct function *)object, for_replay));
  instance->configured_version = for_replay ? version : 0;
  return CUDA_SUCCESS;
}

// Configures functions for a replay, unless that is current. vLLM has over 1,000 graphs to capture.
CUresult update_function_configuration(struct instance *instance) {
  if (instance->configured_version == configuration_version) return CUDA_SUCCESS;
  return configure_functions(instance, true);
}

// For the standby thread, which does not hold the big lock.
struct function *find_function_with_lock(void *virtual_handle) {
  struct object *object = find_object_with_lock(virtual_handle);
  return object && object->kind->release == release_function ? (struct function *)object : NULL;
}
