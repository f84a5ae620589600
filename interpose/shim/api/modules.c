// The calls that load code. Unless the code is loaded with hooks, the call is forwarded unchanged.
#include <stdbool.h>
#include <stddef.h>

#include "api/device_claim.h"
#include "base/driver.gen.h"
#include "base/module_image.h"
#include "control/hooked_load.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/hook_state.h"
#include "objects/functions.h"
#include "objects/modules.h"
#include "objects/pass.gen.h"

#define LOAD(call, ...)                                                   \
  ({                                                                      \
    const struct load_request load = {__VA_ARGS__};                       \
    if (!load.is_library) claim_current_device();                         \
    (hooks_enabled && load_with_hooks(&load))                             \
        ? CUDA_SUCCESS                                                    \
        : FORWARD((call) ?: RECORD(record_module_load(instance, &load))); \
  })

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  return LOAD(pass_cuModuleLoad(instance, module, path), .virtual_handle = (void **)module,
              .path = path);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return LOAD(pass_cuModuleLoadData(instance, module, image), .virtual_handle = (void **)module,
              .image = image);
}

CUresult cuModuleLoadFatBinary(CUmodule *module, const void *image) {
  return LOAD(pass_cuModuleLoadFatBinary(instance, module, image),
              .virtual_handle = (void **)module, .image = image);
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *keys,
                            void **values) {
  return LOAD(pass_cuModuleLoadDataEx(instance, module, image, count, keys, values),
              .virtual_handle = (void **)module, .image = image, .jit = {count, keys, values});
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_keys,
                           void **jit_values, unsigned jit_count, CUlibraryOption *keys,
                           void **values, unsigned count) {
  return LOAD(pass_cuLibraryLoadData(instance, library, image, jit_keys, jit_values, jit_count,
                                     keys, values, count),
              .is_library = true, .virtual_handle = (void **)library, .image = image,
              .jit = {jit_count, jit_keys, jit_values}, .options = {count, keys});
}

CUresult cuLibraryLoadFromFile(CUlibrary *library, const char *path, CUjit_option *jit_keys,
                               void **jit_values, unsigned jit_count, CUlibraryOption *keys,
                               void **values, unsigned count) {
  return LOAD(pass_cuLibraryLoadFromFile(instance, library, path, jit_keys, jit_values, jit_count,
                                         keys, values, count),
              .is_library = true, .virtual_handle = (void **)library, .path = path,
              .jit = {jit_count, jit_keys, jit_values}, .options = {count, keys});
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  claim_device(device);
  return set_kernel_attribute(attribute, value, kernel, device);
}
