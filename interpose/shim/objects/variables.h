// Module variables. They are outside the arena, so each barrier copies them into it and a recovery
// copies them back. Their addresses differ between instances: the program keeps the first that it
// got, and the shim translates that in copies and in launch parameters.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>

#include "base/driver.gen.h"
#include "base/macros.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "ipc/message.h"

void handle_track_variables(const struct message *command, int symbols_fd);

extern _Atomic unsigned exposed_variable_count;

CUresult track_variables(struct instance *instance, struct object *module, const char *symbols,
                         size_t bytes, CUdeviceptr virtual_address);
CUresult record_module_global(struct instance *instance, CUdeviceptr *address, void *owner,
                              const char *symbol);
bool mark_variable_used(CUdeviceptr address);
bool translate_addresses(struct instance *instance, void *bytes, size_t size);
bool copy_and_translate(struct instance *instance, const void *bytes, size_t size, void **copy);
static inline void free_translated_copy(void **copy) { free(*copy); }
CUresult save_variables(struct instance *instance);
CUresult restore_variables(struct instance *instance);
size_t get_variable_ranges(struct instance *instance, const struct object *object,
                           const struct copy_range **ranges);
void reserve_variable_addresses(const struct copy_range *ranges, size_t count);
size_t get_variable_shadow_bytes(void);

// For recovery/address_tables.c. `module` is a root object.
typedef CUresult variable_visitor(void *context, const struct object *module, CUdeviceptr address,
                                  size_t size);
CUresult visit_restored_variables(struct instance *instance, bool only_referenced,
                                  variable_visitor *visit, void *context);
CUdeviceptr relocate_variable_address(struct instance *instance, const struct object *module,
                                      CUdeviceptr address, bool was_valid_at_checkpoint);
bool is_variable_address(struct instance *instance, CUdeviceptr address);
bool has_variables(const struct object *module);
void mark_variables_referenced(const struct object *module);

struct translated_launch {
  void *extra[5];
  size_t size;
  CUdeviceptr words[32 * KIB / sizeof(CUdeviceptr)];  // the maximum size of a kernel's parameters
};

void translate_parameters(struct instance *instance, CUfunction virtual_handle, void ***parameters,
                          void ***extra, struct translated_launch *translated);

static inline CUdeviceptr translate_address(struct instance *instance, CUdeviceptr address) {
  if (exposed_variable_count && instance->translates_handles)
    translate_addresses(instance, &address, sizeof address);
  return address;
}
