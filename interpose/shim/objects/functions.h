// Kernels and functions: their parameter layouts, which the journal needs, and their attributes.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "core/instance.h"

struct parameter {
  uint32_t offset, size;
};

enum { MAX_FUNCTION_ATTRIBUTES = 32 };

struct function {
  struct object object;
  char *symbol;
  bool is_described;
  CUfunction loaded;  // a kernel's function, once `is_described`
  uint32_t parameter_count, parameter_bytes;
  struct parameter *parameters;
  uint32_t cached_attributes;  // bit mask of a kernel's attributes that the driver already has
  uint64_t attribute_epoch;    // `cached_attributes` is valid only in this epoch
  // The standby thread reads the rest without the big lock. A value is stored before its flag.
  _Atomic uint32_t attributes_set;
  _Atomic int attributes[MAX_FUNCTION_ATTRIBUTES];
  _Atomic int max_shared_memory;
  _Atomic bool has_cache_config, has_bank_config;
  _Atomic CUfunc_cache cache_config;
  _Atomic CUsharedconfig bank_config;
};

CUresult record_function(struct instance *instance, CUfunction virtual_handle, CUmodule module,
                         const char *symbol);
CUresult record_kernel(struct instance *instance, CUkernel virtual_handle, CUlibrary library,
                       const char *symbol);
CUresult record_enumeration(struct instance *instance, void **handles, unsigned capacity,
                            void *owner, bool is_library);
CUresult record_function_module(struct instance *instance, CUmodule module,
                                CUfunction virtual_handle);
CUresult record_kernel_function(struct instance *instance, CUfunction virtual_handle,
                                CUkernel kernel);
CUresult substitute_stored_symbol(const char **symbol, void *function);
CUresult record_function_attribute(void *function, CUfunction_attribute attribute, int value);
CUresult record_cache_config(void *function, CUfunc_cache config);
CUresult record_bank_config(void *function, CUsharedconfig config);
bool is_kernel(const struct function *function);
struct function *find_function(void *virtual_handle);
struct function *find_function_with_lock(void *virtual_handle);
CUresult adopt_function(struct instance *instance, CUfunction virtual_handle,
                        struct function **adopted);
CUresult describe_function(struct instance *instance, struct function *function);
void pack_parameters(const struct function *function, char *bytes, void **parameters, void **extra);
CUresult configure_functions(struct instance *instance, bool for_replay);
CUresult update_function_configuration(struct instance *instance);
CUresult set_kernel_attribute(CUfunction_attribute attribute, int value, CUkernel virtual_handle,
                              CUdevice device);
