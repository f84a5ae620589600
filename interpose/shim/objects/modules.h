// Modules and libraries: their images, kept so that another instance can load them.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "base/module_image.h"
#include "core/handle_table.h"
#include "core/instance.h"

enum { MAX_JIT_OPTIONS = 64 };

// The driver writes to `values`, so each load by the shim gets its own copy.
struct jit_options_copy {
  unsigned count;
  CUjit_option keys[MAX_JIT_OPTIONS];
  void *values[MAX_JIT_OPTIONS];
};

struct module {
  struct object object;
  uint64_t serial;  // distinguishes it from an earlier module with the same handle
  const void *image;
  size_t mapped_size;  // size of the shim's copy; 0 if the program preserves the image
  struct jit_options_copy options;
  bool is_scratch;  // its variables are not saved; see api/scratch_streams.c
};

extern unsigned uninspected_image_count;
extern __thread bool is_loading_scratch_module;

bool is_scratch_module(const struct object *object);
CUresult record_library_module(struct instance *instance, CUmodule virtual_handle,
                               CUlibrary library);
struct object *find_module(void *virtual_handle);
CUlibrary get_library_handle(struct instance *instance, const struct object *object);
CUresult get_module_global(struct instance *instance, struct object *module, const char *symbol,
                           CUdeviceptr *address, size_t *size);
bool is_output_option(CUjit_option key);
bool store_options(struct jit_options_copy *stored, struct jit_options jit);
CUresult load_library(struct instance *instance, CUlibrary *library, const void *image,
                      struct jit_options_copy *jit);
bool has_supported_jit_options(struct jit_options jit);
bool has_supported_options(const struct load_request *load);
CUresult record_module_load(struct instance *instance, const struct load_request *load);
CUresult record_hooked_load(struct instance *instance, const struct load_request *load,
                            struct image original, const void *hooked, size_t size);
