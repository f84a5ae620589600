#include "recovery/address_tables.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/list.h"
#include "base/macros.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "memory/chunks.h"
#include "objects/functions.h"
#include "objects/variables.h"

#define MAX_TABLE_BYTES (4 * KIB)

// A table in a chunk. It is a child of its module in the handle table, so that it is removed with
// it.
struct table {
  struct object object;
  CUdeviceptr address;
  LIST_ENTRY(table) link;
};

static LIST_HEAD(, table) tables;

static CUresult keep_table(struct instance *instance, struct object *object, void **driver_handle) {
  (void)instance;
  *driver_handle = object;
  return CUDA_SUCCESS;
}

static void release_table(struct object *object) { LIST_REMOVE((struct table *)object, link); }

static const struct object_kind table_kind = {
    .is_prebuilt = true, .create = keep_table, .release = release_table};

// Patches are collected first and written afterwards, so that overlapping tables are not relocated
// twice.
struct search {
  struct instance *instance;
  bool keeps_current_addresses;  // memory may already hold addresses of `instance`
  bool is_known;                 // each recovery has relocated the table since it was found
  size_t patch_count;
  struct patch {
    CUdeviceptr location, value;
  } *patches;
};

static CUresult add_patch(struct search *search, struct patch patch) {
  struct patch *patches = reallocarray(search->patches, search->patch_count + 1, sizeof patch);
  if (!patches) return CUDA_ERROR_OUT_OF_MEMORY;
  (search->patches = patches)[search->patch_count++] = patch;
  return CUDA_SUCCESS;
}

static CUresult search_range(void *context, const struct object *module, CUdeviceptr address,
                             size_t size) {
  struct search *search = context;
  struct instance *instance = search->instance;
  CUdeviceptr words[MAX_TABLE_BYTES / sizeof(CUdeviceptr)];
  size_t count = MIN(size, sizeof words) / sizeof *words;
  if (!count || address % sizeof *words) return CUDA_SUCCESS;
  TRY(instance->driver.cuMemcpyDtoHAsync_v2(words, address, count * sizeof *words,
                                            instance->stream));
  TRY(instance->driver.cuStreamSynchronize(instance->stream));
  for (size_t i = 0; i < count; i++) {
    CUdeviceptr value =
        words[i] ? relocate_variable_address(instance, module, words[i], search->is_known) : 0;
    if (!value || (search->keeps_current_addresses && is_variable_address(instance, words[i])))
      continue;
    TRY(add_patch(search, (struct patch){address + i * sizeof *words, value}));
    mark_variables_referenced(module);
  }
  return CUDA_SUCCESS;
}

static CUresult search_chunk(struct search *search, const struct object *module,
                             CUdeviceptr address) {
  const struct chunk *chunk = find_chunk(address);
  return chunk ? search_range(search, module, address, chunk->address + chunk->size - address)
               : CUDA_SUCCESS;
}

// Returns `result`, that of the search, if it is an error.
static CUresult apply_patches(struct search *search, CUresult result, bool *has_relocated) {
  struct instance *instance = search->instance;
  for (struct patch *patch = search->patches;
       !result && patch < search->patches + search->patch_count; patch++) {
    *has_relocated = true;
    result = instance->driver.cuMemcpyHtoDAsync_v2(patch->location, &patch->value,
                                                   sizeof patch->value, instance->stream);
  }
  free(search->patches);
  return result;
}

// Call after `restore_variables`. Without `is_searching`, only tables found earlier are read.
CUresult relocate_restored_tables(struct instance *instance, bool is_searching,
                                  bool *has_relocated) {
  struct search search = {.instance = instance, .is_known = !is_searching};
  CUresult result = visit_restored_variables(instance, !is_searching, search_range, &search);
  search.is_known = true;
  FOR_EACH_IN_LIST(table, &tables)
    result = result ?: search_chunk(&search, table->object.parent, table->address);
  return apply_patches(&search, result, has_relocated);
}

static void add_table(struct instance *instance, struct object *module, CUdeviceptr address) {
  if (FIND_IN_LIST(each, &tables, each->address == address && each->object.parent == module))
    return;
  struct table *table = allocate_object(&table_kind, sizeof *table);
  if (!table) return;
  table->object.parent = module;
  table->address = address;
  LIST_INSERT_HEAD(&tables, table, link);
  add_object(instance, &table->object, NULL);
}

CUresult relocate_launch_tables(struct instance *instance, const struct entry *launch,
                                bool *has_relocated) {
  struct function *function = find_function(launch->launch.function);
  struct object *module = function ? get_root_object(&function->object) : NULL;
  if (!module || !has_variables(module)) return CUDA_SUCCESS;
  struct search search = {.instance = instance, .keeps_current_addresses = true};
  CUresult result = CUDA_SUCCESS;
  CUdeviceptr address;
  for (size_t offset = 0; !result && offset + sizeof address <= function->parameter_bytes;
       offset += sizeof address) {
    memcpy(&address, get_launch_parameters(launch) + offset, sizeof address);
    size_t previous_count = search.patch_count;
    result = search_chunk(&search, module, address);
    if (search.patch_count > previous_count) add_table(instance, module, address);
  }
  return apply_patches(&search, result, has_relocated);
}
