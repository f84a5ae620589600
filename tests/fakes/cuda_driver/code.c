// Modules, libraries, their kernels and globals, and the linker.
#include <stdio.h>

#include "driver.h"
#include "hooks.h"

#define MAX_SYMBOLS 64
#define DEFAULT_SHARED (48 << 10)
#define UNUSED __attribute__((unused))
#define JIT_OPTIONS unsigned count UNUSED, CUjit_option *options UNUSED, void **values UNUSED

static const FakeKernel *kernels[MAX_SYMBOLS];
static const FakeGlobal *globals[MAX_SYMBOLS];
static size_t kernel_count, global_count;

struct CUmod_st {
  Object object;
  CUfunction functions[MAX_SYMBOLS];
  CUdeviceptr globals[MAX_SYMBOLS];
  Hooks hooks;
};

struct CUfunc_st {
  Object object;
  const FakeKernel *native;
  CUkernel kernel;
  int attributes[CU_FUNC_ATTRIBUTE_MAX];
};

// A library and its kernels belong to no context. They wrap one module and its functions.
struct CUlib_st {
  Object object;
  Module *module;
};

struct CUkern_st {
  Object object;
  CUfunction function;
};

struct CUlinkState_st {
  Object object;
  char *image;
  size_t size;
};

void fake_add_kernel(const FakeKernel *kernel) {
  if (kernel_count == MAX_SYMBOLS) abort();
  kernels[kernel_count++] = kernel;
}

void fake_add_global(const FakeGlobal *global) {
  if (global_count == MAX_SYMBOLS) abort();
  globals[global_count++] = global;
}

static CUresult get_function(CUfunction *out, Module *module, const char *name) {
  for (size_t i = 0; i < kernel_count; i++) {
    if (strcmp(kernels[i]->name, name)) continue;
    if (!module->functions[i]) {
      CUfunction function = module->functions[i] =
          create_object(FUNCTION, sizeof *function, module);
      function->native = kernels[i];
      function->attributes[CU_FUNC_ATTRIBUTE_NUM_REGS] = module->hooks.has_few_registers ? 32 : 255;
      function->attributes[CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024;
      function->attributes[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES] = DEFAULT_SHARED;
    }
    *out = module->functions[i];
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

static CUresult get_global(CUdeviceptr *address, size_t *size, Module *module, const char *name) {
  for (size_t i = 0; i < global_count; i++) {
    const FakeGlobal *global = globals[i];
    if (strcmp(global->name, name)) continue;
    if (!module->globals[i]) {
      TRY(allocate(&module->globals[i], global->size, DEVICE, module));
      memcpy(resolve_address(module->globals[i], global->size), global->initial, global->size);
    }
    if (address) *address = module->globals[i];
    if (size) *size = global->size;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUdeviceptr fake_global(const char *name) {
  LOCK();
  CUdeviceptr address;
  return get_global(&address, NULL, running_module, name) ? 0 : address;
}

CUdeviceptr fake_control_word(void) { return running_module->hooks.control_address; }

// The caller frees the result.
static char *read_file(const char *path, size_t *size) {
  FILE *file = fopen(path, "rb");
  if (!file) return NULL;
  fseek(file, 0, SEEK_END);
  char *bytes = calloc(1, ftell(file) + 1);
  *size = ftell(file);
  rewind(file);
  *size = fread(bytes, 1, *size, file);
  fclose(file);
  return bytes;
}

#define FROM_FILE(path, call)                                   \
  size_t size;                                                  \
  char *image = read_file(path, &size);                         \
  CUresult result = image ? (call) : CUDA_ERROR_FILE_NOT_FOUND; \
  free(image);                                                  \
  return result

// Loading and unloading a module wait for the context's work, as the real driver's do.
API(cuModuleLoadData, CUmodule *module, const void *image) {
  ENTER(IN_CONTEXT);
  REQUIRE(image);
  Hooks hooks;
  TRY(find_hooks(image, &hooks));
  if (hooks.is_rejected) return CUDA_ERROR_INVALID_IMAGE;
  TRY(drain_context(get_current_context()));
  *module = create_object(MODULE, sizeof **module, get_current_context());
  (*module)->hooks = hooks;
  return CUDA_SUCCESS;
}

API(cuModuleLoadDataEx, CUmodule *module, const void *image, JIT_OPTIONS) {
  return cuModuleLoadData(module, image);
}

API(cuModuleLoad, CUmodule *module, const char *path) {
  FROM_FILE(path, cuModuleLoadData(module, image));
}

API(cuModuleLoadFatBinary, CUmodule *module, const void *image) {
  return cuModuleLoadData(module, image);
}

API(cuModuleGetFunctionCount, unsigned *count, CUmodule module) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(module, MODULE);
  *count = kernel_count;
  return CUDA_SUCCESS;
}

API(cuModuleEnumerateFunctions, CUfunction *functions, unsigned count, CUmodule module) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(module, MODULE);
  for (size_t i = 0; i < count && i < kernel_count; i++)
    TRY(get_function(&functions[i], module, kernels[i]->name));
  return CUDA_SUCCESS;
}

static CUresult unload_object(void *handle, Kind kind) {
  REQUIRE_HANDLE(handle, kind);
  if (!check_precondition(HEALTHY)) TRY(drain_context(get_current_context()));
  free_owned_memory(handle);
  return destroy_object(handle, kind);
}

API(cuModuleUnload, CUmodule module) {
  ENTER(IN_CONTEXT);
  return unload_object(module, MODULE);
}

API(cuModuleGetFunction, CUfunction *function, CUmodule module, const char *name) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(module, MODULE);
  return get_function(function, module, name);
}

API(cuModuleGetGlobal, CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(module, MODULE);
  return get_global(address, size, module, name);
}

API(cuLibraryLoadData, CUlibrary *library, const void *image, CUjit_option *jit_options UNUSED,
    void **jit_values UNUSED, unsigned jit_count UNUSED, CUlibraryOption *options UNUSED,
    void **values UNUSED, unsigned count UNUSED) {
  ENTER(HEALTHY);
  REQUIRE(image);
  Hooks hooks;
  TRY(find_hooks(image, &hooks));
  *library = create_object(LIBRARY, sizeof **library, NULL);
  (*library)->module = create_object(MODULE, sizeof(Module), *library);
  (*library)->module->hooks = hooks;
  return CUDA_SUCCESS;
}

API(cuLibraryLoadFromFile, CUlibrary *library, const char *path, CUjit_option *jit_options,
    void **jit_values, unsigned jit_count, CUlibraryOption *options, void **values,
    unsigned count) {
  FROM_FILE(path, cuLibraryLoadData(library, image, jit_options, jit_values, jit_count, options,
                                    values, count));
}

__attribute__((visibility("default"))) _Atomic int fake_unloaded;

API(cuLibraryUnload, CUlibrary library) {
  ENTER(INITIALISED);  // it works after a fault, once the context is gone
  TRY(unload_object(library, LIBRARY));
  fake_unloaded++;
  return CUDA_SUCCESS;
}

static CUresult get_kernel(CUkernel *kernel, CUlibrary library, const char *name) {
  CUfunction function;
  TRY(get_function(&function, library->module, name));
  if (!function->kernel) function->kernel = create_object(KERNEL, sizeof **kernel, library);
  function->kernel->function = function;
  *kernel = function->kernel;
  return CUDA_SUCCESS;
}

API(cuLibraryGetKernel, CUkernel *kernel, CUlibrary library, const char *name) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(library, LIBRARY);
  return get_kernel(kernel, library, name);
}

API(cuLibraryGetKernelCount, unsigned *count, CUlibrary library) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(library, LIBRARY);
  *count = kernel_count;
  return CUDA_SUCCESS;
}

API(cuLibraryEnumerateKernels, CUkernel *handles, unsigned count, CUlibrary library) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(library, LIBRARY);
  for (size_t i = 0; i < count && i < kernel_count; i++)
    TRY(get_kernel(&handles[i], library, kernels[i]->name));
  return CUDA_SUCCESS;
}

API(cuFuncGetModule, CUmodule *module, CUfunction function) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(function, FUNCTION);
  *module = (Module *)function->object.parent;
  return CUDA_SUCCESS;
}

API(cuLibraryGetModule, CUmodule *module, CUlibrary library) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(library, LIBRARY);
  if (library->module->hooks.is_rejected) return CUDA_ERROR_INVALID_IMAGE;  // libraries load lazily
  *module = library->module;
  return CUDA_SUCCESS;
}

API(cuLibraryGetGlobal, CUdeviceptr *address, size_t *size, CUlibrary library, const char *name) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(library, LIBRARY);
  return get_global(address, size, library->module, name);
}

// Returns NULL, an invalid handle, if `kernel` is invalid.
static CUfunction get_kernel_function(CUkernel kernel) {
  LOCK();
  return is_live(kernel, KERNEL) ? kernel->function : NULL;
}

API(cuKernelGetFunction, CUfunction *function, CUkernel kernel) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(kernel, KERNEL);
  *function = kernel->function;
  return CUDA_SUCCESS;
}

API(cuFuncLoad, CUfunction function) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(function, FUNCTION);
  return CUDA_SUCCESS;
}

API(cuFuncGetName, const char **name, CUfunction function) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(function, FUNCTION);
  *name = function->native->name;
  return CUDA_SUCCESS;
}

API(cuKernelGetName, const char **name, CUkernel kernel) {
  return cuFuncGetName(name, get_kernel_function(kernel));
}

// Fills in the offsets and `total`, and returns the number of parameters.
static size_t compute_param_layout(const FakeKernel *kernel, size_t *offsets, size_t *total) {
  size_t count = 0;
  for (*total = 0; count < FAKE_MAX_PARAMS && kernel->param_sizes[count]; count++) {
    size_t size = kernel->param_sizes[count], alignment = size % 8 ? size & -size : 8;
    offsets[count] = (*total + alignment - 1) & -alignment;
    *total = offsets[count] + size;
  }
  return count;
}

API(cuFuncGetParamInfo, CUfunction function, size_t index, size_t *offset, size_t *size) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(function, FUNCTION);
  size_t offsets[FAKE_MAX_PARAMS], total;
  REQUIRE(index < compute_param_layout(function->native, offsets, &total));
  *offset = offsets[index];
  if (size) *size = function->native->param_sizes[index];
  return CUDA_SUCCESS;
}

API(cuKernelGetParamInfo, CUkernel kernel, size_t index, size_t *offset, size_t *size) {
  return cuFuncGetParamInfo(get_kernel_function(kernel), index, offset, size);
}

API(cuFuncGetAttribute, int *value, CUfunction_attribute attribute, CUfunction function) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(function, FUNCTION);
  REQUIRE(attribute < CU_FUNC_ATTRIBUTE_MAX);
  *value = function->attributes[attribute];
  return CUDA_SUCCESS;
}

API(cuFuncSetAttribute, CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(function, FUNCTION);
  REQUIRE(attribute < CU_FUNC_ATTRIBUTE_MAX);
  function->attributes[attribute] = value;
  return CUDA_SUCCESS;
}

API(cuKernelGetAttribute, int *value, CUfunction_attribute attribute, CUkernel kernel,
    CUdevice device) {
  if ((unsigned)device >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
  return cuFuncGetAttribute(value, attribute, get_kernel_function(kernel));
}

API(cuKernelSetAttribute, CUfunction_attribute attribute, int value, CUkernel kernel,
    CUdevice device) {
  if ((unsigned)device >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
  return cuFuncSetAttribute(get_kernel_function(kernel), attribute, value);
}

// The driver has no query for a function's cache configuration. Here it reads as the carveout.
API(cuFuncSetCacheConfig, CUfunction function, CUfunc_cache config) {
  return cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, config);
}

API(cuKernelSetCacheConfig, CUkernel kernel, CUfunc_cache config, CUdevice device) {
  if ((unsigned)device >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
  return cuFuncSetCacheConfig(get_kernel_function(kernel), config);
}

API(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *blocks, CUfunction function, int threads,
    size_t shared UNUSED) {
  ENTER(IN_CONTEXT);
  if (!is_live(function, KERNEL)) REQUIRE_HANDLE(function, FUNCTION);
  REQUIRE(threads > 0);
  *blocks = threads < 64 ? 32 : 2048 / threads;
  return CUDA_SUCCESS;
}

CUresult prepare_launch(CUfunction function, unsigned shared, void **params, void **extra, Op *op) {
  if (is_live(function, KERNEL)) function = ((CUkernel)function)->function;
  REQUIRE_HANDLE(function, FUNCTION);
  REQUIRE(shared <=
          (unsigned)function->attributes[CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES]);
  const FakeKernel *kernel = function->native;
  size_t offsets[FAKE_MAX_PARAMS], total, count = compute_param_layout(kernel, offsets, &total),
                                          buffer_size = 0;
  const void *buffer = NULL;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
    if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) buffer_size = *(size_t *)extra[1];
  }
  REQUIRE(buffer ? !params && buffer_size >= total : params || !count);
  char *packed = calloc(1, total + 8);  // allows for a struct's tail padding
  if (buffer) memcpy(packed, buffer, total);
  for (size_t i = 0; params && i < count; i++)
    memcpy(packed + offsets[i], params[i], kernel->param_sizes[i]);
  Module *module = (Module *)function->object.parent;
  *op = (Op){.kind = LAUNCH, .owned = packed, .launch = {kernel, module, packed}};
  return CUDA_SUCCESS;
}

API(cuLinkCreate, JIT_OPTIONS, CUlinkState *link) {
  ENTER(IN_CONTEXT);
  *link = create_object(LINK, sizeof **link, NULL);
  return CUDA_SUCCESS;
}

API(cuLinkAddData, CUlinkState link, CUjitInputType type UNUSED, void *data, size_t size,
    const char *name UNUSED, JIT_OPTIONS) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(link, LINK);
  link->image = realloc(link->image, link->size + size);
  memcpy(link->image + link->size, data, size);
  link->size += size;
  return CUDA_SUCCESS;
}

API(cuLinkAddFile, CUlinkState link, CUjitInputType type, const char *path, JIT_OPTIONS) {
  FROM_FILE(path, cuLinkAddData(link, type, image, size + 1, path, 0, NULL, NULL));
}

API(cuLinkComplete, CUlinkState link, void **image, size_t *size) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(link, LINK);
  *image = link->image;
  if (size) *size = link->size;
  return CUDA_SUCCESS;
}

API(cuLinkDestroy, CUlinkState link) {
  ENTER(INITIALISED);
  TRY(destroy_object(link, LINK));
  free(link->image);
  return CUDA_SUCCESS;
}
