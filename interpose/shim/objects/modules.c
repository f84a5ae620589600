#include "objects/modules.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/module_image.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/journal.h"

enum { MAX_STORED_OPTIONS = 32 };  // at most MAX_JIT_OPTIONS

unsigned uninspected_image_count;
__thread bool is_loading_scratch_module;

static CUresult create_module(struct instance *instance, struct object *object,
                              void **driver_handle) {
  const struct module *module = (struct module *)object;
  struct jit_options_copy jit = module->options;
  return instance->driver.cuModuleLoadDataEx((CUmodule *)driver_handle, module->image, jit.count,
                                             jit.keys, jit.values);
}

// `image` must stay mapped while the library is loaded.
CUresult load_library(struct instance *instance, CUlibrary *library, const void *image,
                      struct jit_options_copy *jit) {
  return instance->driver.cuLibraryLoadData(library, image, jit->keys, jit->values, jit->count,
                                            &(CUlibraryOption){CU_LIBRARY_BINARY_IS_PRESERVED},
                                            &(void *){(void *)1}, 1);
}

static CUresult create_library(struct instance *instance, struct object *object,
                               void **driver_handle) {
  const struct module *module = (struct module *)object;
  struct jit_options_copy jit = module->options;
  return load_library(instance, (CUlibrary *)driver_handle, module->image, &jit);
}

static CUresult create_library_module(struct instance *instance, struct object *object,
                                      void **driver_handle) {
  return instance->driver.cuLibraryGetModule((CUmodule *)driver_handle,
                                             object->parent->driver_handles[instance->slot]);
}

static void destroy_module(struct instance *instance, struct object *object, void *driver_handle) {
  (void)object;
  instance->driver.cuModuleUnload(driver_handle);
}

static void destroy_library(struct instance *instance, struct object *object, void *driver_handle) {
  (void)object;
  instance->driver.cuLibraryUnload(driver_handle);
}

static void release_image(struct object *object) {
  struct module *module = (struct module *)object;
  if (module->mapped_size) munmap((void *)module->image, module->mapped_size);
}

static const struct object_kind module_kind = {.is_prebuilt = true,
                                               .create = create_module,
                                               .destroy = destroy_module,
                                               .release = release_image};
static const struct object_kind library_kind = {.is_prebuilt = true,
                                                .outlives_context = true,
                                                .create = create_library,
                                                .destroy = destroy_library,
                                                .release = release_image};
static const struct object_kind library_module_kind = {.is_prebuilt = true,
                                                       .create = create_library_module};

struct object *find_module(void *virtual_handle) {
  return find_object(virtual_handle, &module_kind)    ?:
         find_object(virtual_handle, &library_kind)   ?: find_object(virtual_handle, &library_module_kind);
}

bool is_scratch_module(const struct object *object) {
  return object->kind == &module_kind && ((const struct module *)object)->is_scratch;
}

// Returns NULL unless `object` is a library that `instance` has loaded.
CUlibrary get_library_handle(struct instance *instance, const struct object *object) {
  return object->kind == &library_kind ? object->driver_handles[instance->slot] : NULL;
}

bool is_output_option(CUjit_option key) {
  return key == CU_JIT_WALL_TIME ||
         (key >= CU_JIT_INFO_LOG_BUFFER && key <= CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES);
}

// Stores only the options that affect the code. Log and timing options apply to the first load
// alone.
bool store_options(struct jit_options_copy *stored, struct jit_options jit) {
  for (unsigned i = 0; i < jit.count; i++) {
    CUjit_option key = jit.keys[i];
    if (is_output_option(key) || key == CU_JIT_LOG_VERBOSE) continue;
    bool is_pointer = (uintptr_t)jit.values[i] > UINT16_MAX;
    if (is_pointer || key == CU_JIT_THREADS_PER_BLOCK || stored->count == MAX_STORED_OPTIONS)
      return false;
    stored->keys[stored->count] = key;
    stored->values[stored->count++] = jit.values[i];
  }
  return true;
}

bool has_supported_jit_options(struct jit_options jit) {
  return (!jit.count || (jit.keys && jit.values)) &&
         store_options(&(struct jit_options_copy){0}, jit);
}

bool has_supported_options(const struct load_request *load) {
  for (unsigned i = 0; i < load->options.count; i++)
    if (!load->options.keys || load->options.keys[i] != CU_LIBRARY_BINARY_IS_PRESERVED)
      return false;
  return has_supported_jit_options(load->jit);
}

// The supervisor reads each image, to learn whether it has variables that kernels can change.
static void track_module(struct instance *instance, struct module *module,
                         const struct load_request *load, struct image original) {
  static uint64_t image_count;
  store_options(&module->options, load->jit);
  if ((module->is_scratch = is_loading_scratch_module))
    return add_object(instance, &module->object, *load->virtual_handle);
  uninspected_image_count++;
  module->serial = ++image_count;
  send_notification((struct message){.kind = IMAGE_LOADED,
                                     .image_loaded = {(uintptr_t)*load->virtual_handle, image_count,
                                                      original.size}},
                    original.fd);
  add_object(instance, &module->object, *load->virtual_handle);
}

static struct module *allocate_module(const struct load_request *load) {
  const struct object_kind *kind = load->is_library ? &library_kind : &module_kind;
  return is_protecting() ? allocate_object(kind, sizeof(struct module)) : NULL;
}

CUresult record_module_load(struct instance *instance, const struct load_request *load) {
  struct module *module = allocate_module(load);
  if (!module) return CUDA_SUCCESS;
  if (!has_supported_options(load))
    return free(module), disable_protection("code is loaded with unsupported options");
  struct image copy = copy_image(load);
  bool is_image_persistent =
      !load->path && (get_fatbin_wrapper(load->image) || load->options.count);
  module->image = copy.fd < 0 ? NULL : is_image_persistent ? load->image : map_image(copy);
  module->mapped_size = is_image_persistent ? 0 : copy.size;
  if (module->image) {
    track_module(instance, module, load, copy);
  } else {
    disable_protection(errno == EFBIG ? "a module is larger than the file size limit (ulimit -f)"
                       : load->path   ? "the file of a module cannot be read again"
                                      : "the host is out of memory");
    free(module);
  }
  close_image(copy);
  return CUDA_SUCCESS;
}

// Takes ownership of the `hooked` mapping. If the module is not tracked, it is never unmapped,
// since the driver may need it.
CUresult record_hooked_load(struct instance *instance, const struct load_request *load,
                            struct image original, const void *hooked, size_t size) {
  struct module *module = allocate_module(load);
  if (!module) return CUDA_SUCCESS;
  module->image = hooked;
  module->mapped_size = size;
  track_module(instance, module, load, original);
  return CUDA_SUCCESS;
}

CUresult record_library_module(struct instance *instance, CUmodule virtual_handle,
                               CUlibrary library) {
  if (!is_protecting() || find_module(virtual_handle)) return CUDA_SUCCESS;
  struct object *parent = find_module(library);
  if (!parent) return disable_protection("the program uses code from an untracked module");
  struct object *module = allocate_object(&library_module_kind, sizeof *module);
  if (!module) return CUDA_SUCCESS;
  module->parent = parent;
  add_object(instance, module, virtual_handle);
  return CUDA_SUCCESS;
}

CUresult get_module_global(struct instance *instance, struct object *module, const char *symbol,
                           CUdeviceptr *address, size_t *size) {
  void *driver_handle = module->driver_handles[instance->slot];
  return module->kind == &library_kind
             ? instance->driver.cuLibraryGetGlobal(address, size, driver_handle, symbol)
             : instance->driver.cuModuleGetGlobal_v2(address, size, driver_handle, symbol);
}
