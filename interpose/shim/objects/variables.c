#include "objects/variables.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/list.h"
#include "base/macros.h"
#include "clones/mappings.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "memory/allocator.h"
#include "memory/chunks.h"
#include "objects/functions.h"
#include "objects/modules.h"

// A copy costs microseconds however small it is, and cuDNN's modules have hundreds of variables.
enum { MAX_UNBATCHED_VARIABLES = 4, MAX_GATHERED_BYTES = 4096 };

enum { MAX_PLACEHOLDERS = 8192 };  // far below the default vm.max_map_count

// The addresses that a set's variables had in an earlier instance.
struct generation {
  struct generation *older;
  uint64_t recovery_index;   // `recovery_count` while that instance was active
  uint64_t last_barrier_id;  // of that instance
  struct copy_range ranges[];
};

// All mutable variables of one module, or a single variable whose address the program has queried.
struct variable_set {
  struct object object;
  size_t count;
  char *symbols;  // consecutive NUL-terminated strings
  CUdeviceptr shadow;
  CUdeviceptr virtual_address;      // the address that the program knows, or 0
  uint64_t first_saved_barrier_id;  // 0 if it has not been saved
  bool is_referenced;  // device memory holds the address of one of its module's variables
  struct generation *generations;  // newest first
  LIST_ENTRY(variable_set) link;
  struct copy_range ranges[];  // `count` ranges for each instance slot
};

static LIST_HEAD(variable_list, variable_set) private_variables, exposed_variables;
static struct variable_list *const lists[] = {&private_variables, &exposed_variables};
_Atomic unsigned exposed_variable_count;
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;  // a leaf lock

#define FOR_EACH_SET(set)                                                     \
  for (size_t list_index = 0; list_index < ARRAY_LENGTH(lists); list_index++) \
    FOR_EACH_IN_LIST(set, lists[list_index])

static CUresult locate_variables(struct instance *instance, struct object *object,
                                 void **driver_handle) {
  struct variable_set *set = (struct variable_set *)object;
  struct copy_range *ranges = &set->ranges[instance->slot * set->count];
  const char *symbol = set->symbols;
  for (size_t i = 0, offset = 0, size; i < set->count; i++, offset += size) {
    CUdeviceptr address;
    TRY(get_module_global(instance, object->parent, symbol, &address, &size));
    if (offset + size > UINT32_MAX) return CUDA_ERROR_NOT_SUPPORTED;
    ranges[i] = (struct copy_range){address, size, offset};
    symbol += strlen(symbol) + 1;
  }
  *driver_handle = ranges;
  return CUDA_SUCCESS;
}

static void release_variables(struct object *object) {
  struct variable_set *set = (struct variable_set *)object;
  pthread_mutex_lock(&list_lock);
  LIST_REMOVE(set, link);
  pthread_mutex_unlock(&list_lock);
  if (set->virtual_address) exposed_variable_count--;
  if (is_protecting()) free_to_arena(active_instance, set->shadow, last_barrier_id);
  for (struct generation *generation; (generation = set->generations); free(generation))
    set->generations = generation->older;
  free(set->symbols);
}

static const struct object_kind variables_kind = {
    .is_prebuilt = true, .create = locate_variables, .release = release_variables};

// Returns NULL in a standby that has not created `set` yet.
static const struct copy_range *get_instance_ranges(struct instance *instance,
                                                    const struct variable_set *set) {
  return set->object.driver_handles[instance->slot];
}

static CUresult init_variables(struct instance *instance, struct variable_set *set) {
  TRY(locate_variables(instance, &set->object, &set->object.driver_handles[instance->slot]));
  struct copy_range last = get_instance_ranges(instance, set)[set->count - 1];
  return allocate_from_arena(instance, &set->shadow, (size_t)last.offset + last.size + 1);
}

// Under the big lock.
CUresult track_variables(struct instance *instance, struct object *module, const char *symbols,
                         size_t bytes, CUdeviceptr virtual_address) {
  size_t count = 0;
  for (size_t i = 0; i < bytes; i++) count += !symbols[i];
  struct variable_set *set =
      is_protecting()
          ? allocate_object(&variables_kind, sizeof *set + 2 * count * sizeof *set->ranges)
          : NULL;
  if (!set) return CUDA_SUCCESS;
  set->object.parent = module;
  set->count = count;
  set->virtual_address = virtual_address;
  if ((set->symbols = malloc(bytes))) memcpy(set->symbols, symbols, bytes);
  CUresult result = set->symbols ? init_variables(instance, set) : CUDA_ERROR_OUT_OF_MEMORY;
  if (result) {
    free(set->symbols);
    free(set);
    if (is_sticky_error(result)) return result;
    return disable_protectionf("the variables of a module cannot be saved, such as %s", symbols);
  }
  pthread_mutex_lock(&list_lock);
  LIST_INSERT_HEAD(lists[virtual_address != 0], set, link);
  pthread_mutex_unlock(&list_lock);
  if (virtual_address) exposed_variable_count++;
  add_object(instance, &set->object, NULL);
  return CUDA_SUCCESS;
}

CUresult record_module_global(struct instance *instance, CUdeviceptr *address, void *owner,
                              const char *symbol) {
  struct object *module = find_module(owner);
  if (!address || (module && is_scratch_module(module))) return CUDA_SUCCESS;
  if (!module) return disable_protection("the program uses code from an untracked module");
  struct variable_set *known = FIND_IN_LIST(
      set, &exposed_variables, get_instance_ranges(instance, set)->address == *address);
  if (known) return *address = known->virtual_address, CUDA_SUCCESS;
  // A library's module has the library's variables.
  return track_variables(instance, module->parent ?: module, symbol, strlen(symbol) + 1, *address);
}

static struct variable_set *find_exposed_variable(struct instance *instance, CUdeviceptr address) {
  FOR_EACH_IN_LIST(set, &exposed_variables) {
    const struct copy_range *range = get_instance_ranges(instance, set);
    if (range && address - set->virtual_address < range->size) return set;
  }
  return NULL;
}

// Under the big lock. Returns whether `address` is in a variable, and if so marks that as needed by
// the journal.
bool mark_variable_used(CUdeviceptr address) {
  struct variable_set *set = find_exposed_variable(active_instance, address);
  if (set) set->object.needed_until = last_barrier_id + 1;
  return set;
}

// Translates each word of `bytes` that points into a variable. Returns whether any did.
bool translate_addresses(struct instance *instance, void *bytes, size_t size) {
  CUdeviceptr *words = bytes;
  bool is_translated = false;
  pthread_mutex_lock(&list_lock);
  for (size_t i = 0; i < size / sizeof *words; i++) {
    struct variable_set *set =
        find_exposed_variable(instance, words[i])
            ?: find_exposed_variable(instance, words[i] - 1);  // one past its end
    if (!set) continue;
    words[i] += get_instance_ranges(instance, set)->address - set->virtual_address;
    is_translated = true;
  }
  pthread_mutex_unlock(&list_lock);
  return is_translated;
}

// Sets `*copy` to a translated copy of `bytes`, unless no address can need translation. Returns
// false if the host is out of memory.
bool copy_and_translate(struct instance *instance, const void *bytes, size_t size, void **copy) {
  if (!exposed_variable_count || !bytes || !size) return true;
  if (!(*copy = malloc(size))) return false;
  translate_addresses(instance, memcpy(*copy, bytes, size), size);
  return true;
}

// If the launch has a variable's address, points `parameters` and `extra` at a translated copy.
void translate_parameters(struct instance *instance, CUfunction virtual_handle, void ***parameters,
                          void ***extra, struct translated_launch *translated) {
  lock();
  struct function *function = find_function(virtual_handle);
  if (function && (function->is_described || !describe_function(instance, function)) &&
      (translated->size = function->parameter_bytes) <= sizeof translated->words) {
    pack_parameters(function, (char *)translated->words, *parameters, *extra);
    if (translate_addresses(instance, translated->words, translated->size)) {
      void *packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, translated->words,
                        CU_LAUNCH_PARAM_BUFFER_SIZE, &translated->size, CU_LAUNCH_PARAM_END};
      *extra = memcpy(translated->extra, packed, sizeof packed);
      *parameters = NULL;
    }
  }
  unlock();
}

static CUresult copy_variables(struct instance *instance, const struct variable_set *set,
                               bool is_restore) {
  struct copy_range batch[RANGES_PER_LAUNCH] = {0};
  unsigned batch_count = 0;
  for (size_t i = 0; i < set->count; i++) {
    struct copy_range range = get_instance_ranges(instance, set)[i];
    CUdeviceptr endpoints[] = {range.address, set->shadow + range.offset};
    if (set->count > MAX_UNBATCHED_VARIABLES && range.size <= MAX_GATHERED_BYTES) {
      batch[batch_count++] = range;
    } else {
      TRY(instance->driver.cuMemcpyDtoDAsync_v2(endpoints[!is_restore], endpoints[is_restore],
                                                range.size, instance->stream));
    }
    if (batch_count < RANGES_PER_LAUNCH && (i + 1 < set->count || !batch_count)) continue;
    TRY(launch_gather(instance, instance->stream, set->shadow, is_restore, batch, batch_count));
    batch_count = 0;
  }
  return CUDA_SUCCESS;
}

// Under the big lock. The part of `get_allocated_bytes` that holds copies of variables.
size_t get_variable_shadow_bytes(void) {
  size_t shadow_bytes = 0;
  FOR_EACH_SET(set) {
    const struct allocation *shadow = find_allocation(set->shadow);
    if (shadow) shadow_bytes += get_slot_size(shadow->size);
  }
  return shadow_bytes;
}

// A variable whose address the program does not have changes only when its module's kernels run.
CUresult save_variables(struct instance *instance) {
  FOR_EACH_SET(set) {
    if (!set->virtual_address && !set->is_referenced &&
        set->object.parent->needed_until <= committed_barrier_id)
      continue;
    set->first_saved_barrier_id = set->first_saved_barrier_id ?: last_barrier_id;
    TRY(copy_variables(instance, set, false));
  }
  return CUDA_SUCCESS;
}

// Keeps the addresses of the instance that `instance` replaces. Without them, which happens if the
// host is out of memory, a stored address only causes a refusal.
static void archive_addresses(struct instance *instance, struct variable_set *set) {
  if (set->generations && set->generations->recovery_index == recovery_count) return;
  size_t size = set->count * sizeof *set->ranges;
  struct generation *generation = malloc(sizeof *generation + size);
  if (!generation) return;
  *generation = (struct generation){set->generations, recovery_count, last_barrier_id};
  memcpy(generation->ranges, &set->ranges[!instance->slot * set->count], size);
  set->generations = generation;
}

static void reserve_pages(CUdeviceptr start, CUdeviceptr end) {
  static unsigned placeholder_count;
  if (start >= end || placeholder_count == MAX_PLACEHOLDERS) return;
  exclude_from_clone_mappings((void *)start, end - start);
  void *mapped = mmap((void *)start, end - start, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
  if (mapped == (void *)start) {
    placeholder_count++;
  } else if (mapped != MAP_FAILED) {
    munmap(mapped, end - start);  // Linux before 4.17 takes `start` as a hint
  }
}

// Returns the count of `*ranges`, which is 0 unless `object` is a set of variables in `instance`.
size_t get_variable_ranges(struct instance *instance, const struct object *object,
                           const struct copy_range **ranges) {
  const struct variable_set *set = (const struct variable_set *)object;
  *ranges = object->kind == &variables_kind ? get_instance_ranges(instance, set) : NULL;
  return *ranges ? set->count : 0;
}

// `ranges` are the variables of an instance that has been shut down. A later instance does not
// allocate addresses that are mapped, so a stale one faults instead of reaching other data. The
// first and last pages may be shared, and so already be reserved.
void reserve_variable_addresses(const struct copy_range *ranges, size_t count) {
  size_t page_size = get_page_size();
  for (size_t i = 0; i < count; i++) {
    CUdeviceptr start = ranges[i].address / page_size * page_size,
                end = round_up(ranges[i].address + ranges[i].size, page_size);
    reserve_pages(start, start + page_size);
    reserve_pages(start + page_size, end - page_size);
    if (end - start > page_size) reserve_pages(end - page_size, end);
  }
}

// Returns the index of the range that contains `address`, else of one that ends there, else
// `count`.
static size_t find_range_index(const struct copy_range *ranges, size_t count, CUdeviceptr address) {
  size_t found = count;
  for (size_t i = 0; i < count; i++) {
    if (address - ranges[i].address < ranges[i].size) return i;
    if (address - ranges[i].address == ranges[i].size) found = i;
  }
  return found;
}

// Whether `generation` is that of the instance that took the last checkpoint.
static bool took_checkpoint(const struct generation *generation) {
  return generation->last_barrier_id >= committed_barrier_id &&
         (!generation->older || generation->older->last_barrier_id < committed_barrier_id);
}

// Returns what `address` has become in `instance`, if it was in a variable of `module` in an
// earlier instance. Returns 0 if it was not, or if the result is ambiguous, since instances can
// reuse addresses. With `was_valid_at_checkpoint`, the instance that took the checkpoint takes
// precedence.
CUdeviceptr relocate_variable_address(struct instance *instance, const struct object *module,
                                      CUdeviceptr address, bool was_valid_at_checkpoint) {
  CUdeviceptr relocated = 0;
  bool is_ambiguous = false;
  FOR_EACH_SET(set) {
    for (struct generation *each = set->generations; each && set->object.parent == module;
         each = each->older) {
      size_t index = find_range_index(each->ranges, set->count, address);
      if (index == set->count) continue;
      CUdeviceptr candidate =
          address - each->ranges[index].address + get_instance_ranges(instance, set)[index].address;
      if (was_valid_at_checkpoint && took_checkpoint(each)) return candidate;
      is_ambiguous |= relocated && relocated != candidate;
      relocated = candidate;
    }
  }
  return is_ambiguous ? 0 : relocated;
}

bool is_variable_address(struct instance *instance, CUdeviceptr address) {
  FOR_EACH_SET(set)
  if (find_range_index(get_instance_ranges(instance, set), set->count, address) < set->count)
    return true;
  return false;
}

bool has_variables(const struct object *module) {
  FOR_EACH_SET(set) if (set->object.parent == module) return true;
  return false;
}

// Any kernel may write the variables of `module` through a stored address, so every later
// checkpoint saves them.
void mark_variables_referenced(const struct object *module) {
  FOR_EACH_SET(set) set->is_referenced |= set->object.parent == module;
}

// Visits the variables that a recovery has restored; the others have their initial values.
CUresult visit_restored_variables(struct instance *instance, bool only_referenced,
                                  variable_visitor *visit, void *context) {
  FOR_EACH_SET(set) {
    bool is_visited = set->first_saved_barrier_id && (set->is_referenced || !only_referenced);
    for (size_t i = 0; is_visited && i < set->count; i++) {
      struct copy_range range = get_instance_ranges(instance, set)[i];
      TRY(visit(context, set->object.parent, range.address, range.size));
    }
  }
  return CUDA_SUCCESS;
}

// A set that no checkpoint has saved was unchanged at the last one, so its initial values are
// correct.
CUresult restore_variables(struct instance *instance) {
  FOR_EACH_SET(set) {
    archive_addresses(instance, set);
    if (set->first_saved_barrier_id > committed_barrier_id) set->first_saved_barrier_id = 0;
    if (set->first_saved_barrier_id) TRY(copy_variables(instance, set, true));
  }
  return CUDA_SUCCESS;
}

// Under the big lock. The module may have been unloaded since.
void handle_track_variables(const struct message *command, int symbols_fd) {
  struct module *module = (struct module *)find_module((void *)command->track_variables.handle);
  uninspected_image_count--;
  size_t size = command->track_variables.size;
  if (!size || !module || module->object.parent ||
      module->serial != command->track_variables.serial)
    return;
  const char *text = mmap(NULL, size, PROT_READ, MAP_PRIVATE, symbols_fd, 0);
  if (text == MAP_FAILED) return (void)disable_protection("the host is out of memory");
  (void)FORWARD(track_variables(instance, &module->object, text, size, 0));
  munmap((void *)text, size);
}
