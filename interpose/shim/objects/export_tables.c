#include "objects/export_tables.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/list.h"
#include "base/macros.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/thunks.h"
#include "ipc/process_state.h"
#include "objects/context.h"

// Tables are identified by the first four bytes of their id. These are process-wide, and some
// callers check their addresses, so those of `first_instance` are returned unchanged.
static const uint32_t process_tables[] = {0xf8cff951, 0x6bd5fb6c, 0xa094798c,
                                          0xd4082055, 0x69a28e9f, 0xda9151d3};

#define PROFILER_TABLE 0x2c8e0ad8  // CUPTI requests it, for example for torch.profiler

// `context_tables` take contexts, so callers get copies whose slots call the active instance.
enum { CURRENT, STORAGE, IDENTITY };

static const uint32_t context_tables[EXPORT_TABLE_COUNT] = {[CURRENT] = 0x42d85a81,
                                                            [STORAGE] = 0xc693336e,
                                                            [IDENTITY] = 0x21318c60,
                                                            0x263e8860,
                                                            0x1734dc26,
                                                            0x6e163fbe};

enum { GET_CURRENT = 2, PUT = 0, REMOVE = 1, STORAGE_SLOTS = 3, GET_ID = 4 };

static struct table_copy {
  CUuuid id;
  void **slots;
} table_copies[EXPORT_TABLE_COUNT];

static struct target {
  uint8_t table, slot;
} targets[THUNK_COUNT];
static unsigned target_count;

static void *get_table_slot(struct instance *instance, unsigned table, unsigned slot) {
  if (!instance->export_tables[table])
    instance->driver.cuGetExportTable((const void **)&instance->export_tables[table],
                                      &table_copies[table].id);
  return instance->export_tables[table][slot];
}

static word call_slot(unsigned index, const word arguments[UNTYPED_ARGUMENTS]) {
  struct target target = targets[index];
  word result;
  (void)FORWARD(result = call_untyped(instance, get_table_slot(instance, target.table, target.slot),
                                      arguments));
  return result;
}

DEFINE_THUNKS(slot_thunks, call_slot);

static CUresult get_current_in_instance(struct instance *instance, CUcontext *context) {
  TRY(((CUresult (*)(CUcontext *))get_table_slot(instance, CURRENT, GET_CURRENT))(context));
  *context = TO_VIRTUAL_HANDLE(*context);
  return CUDA_SUCCESS;
}

static CUresult get_current_context(CUcontext *context) {
  return FORWARD(get_current_in_instance(instance, context));
}

static bool is_retained_context(CUcontext context) {
  CUdevice device = get_context_device(context);
  return context && (context == primary_context.virtual_handle || device != primary_context.device);
}

static CUresult get_context_id(CUcontext context, uint64_t *id) {
  typedef CUresult function(CUcontext, uint64_t *);
  TRY(FORWARD(
      ((function *)get_table_slot(instance, IDENTITY, GET_ID))(TO_DRIVER_HANDLE(context), id)));
  if (is_retained_context(context))
    *id = get_stable_context_id(get_context_device(context), PRIVATE_CONTEXT_ID, *id);
  return CUDA_SUCCESS;
}

// Each copy of the CUDA runtime stores its per-context state in the driver, with a destructor. The
// state is stored again after a recovery, and the destructor is not run for the old context.

typedef void destructor(CUcontext context, void *key, void *value);
typedef CUresult put_function(CUcontext context, void *key, void *value, destructor *destroy);

struct storage_item {
  CUcontext context;  // a virtual handle
  void *key, *value;
  destructor *destroy;
  LIST_ENTRY(storage_item) link;
};

static LIST_HEAD(, storage_item) storage_items;
static pthread_mutex_t storage_lock = PTHREAD_MUTEX_INITIALIZER;

static struct storage_item *take_storage_item(CUcontext context, void *key) {
  pthread_mutex_lock(&storage_lock);
  struct storage_item *found =
      FIND_IN_LIST(each, &storage_items, each->context == context && each->key == key);
  if (found) LIST_REMOVE(found, link);
  pthread_mutex_unlock(&storage_lock);
  return found;
}

// Returns the virtual handle of one of the primary contexts of `instance`, else NULL.
static CUcontext find_retained_context(const struct instance *instance, CUcontext driver_handle) {
  if (!driver_handle) return NULL;
  if (driver_handle == instance->context) return primary_context.virtual_handle;
  for (CUdevice device = 0; device < MAX_DEVICES; device++)
    if (instance->idle_contexts[device] == driver_handle) return context_handles[device];
  return NULL;
}

static void destroy_storage_item(CUcontext driver_handle, void *key, void *value) {
  CUcontext context = is_exiting ? NULL : find_retained_context(active_instance, driver_handle);
  if (!context) return;
  struct storage_item *item = take_storage_item(context, key);
  if (item && item->destroy) item->destroy(context, key, value);
  free(item);
}

static CUresult put_in_instance(struct instance *instance, CUcontext context,
                                struct storage_item item) {
  put_function *put_storage_item = get_table_slot(instance, STORAGE, PUT);
  CUcontext target_context = TO_DRIVER_HANDLE(context);
  if (!target_context) instance->driver.cuCtxGetCurrent(&target_context);
  if (!(item.context = find_retained_context(instance, target_context)))
    return put_storage_item(TO_DRIVER_HANDLE(context), item.key, item.value, item.destroy);

  TRY(put_storage_item(TO_DRIVER_HANDLE(context), item.key, item.value, destroy_storage_item));
  struct storage_item *stored_item =
      take_storage_item(item.context, item.key) ?: malloc(sizeof *stored_item);
  if (!stored_item) return CUDA_ERROR_OUT_OF_MEMORY;
  pthread_mutex_lock(&storage_lock);
  *stored_item = item;
  LIST_INSERT_HEAD(&storage_items, stored_item, link);
  pthread_mutex_unlock(&storage_lock);
  return CUDA_SUCCESS;
}

static CUresult put_storage_item(CUcontext context, void *key, void *value, destructor *destroy) {
  return LOCKED(
      put_in_instance(instance, context, (struct storage_item){NULL, key, value, destroy, {0}}));
}

static CUresult remove_storage_item(CUcontext context, void *key) {
  typedef CUresult function(CUcontext, void *);
  CUcontext current = is_on_other_device() ? context_handles[thread.current_device]
                                           : primary_context.virtual_handle;
  free(take_storage_item(context ?: current, key));
  return FORWARD(
      ((function *)get_table_slot(instance, STORAGE, REMOVE))(TO_DRIVER_HANDLE(context), key));
}

CUresult migrate_context_storage(struct instance *instance) {
  CUresult result = CUDA_SUCCESS;
  pthread_mutex_lock(&storage_lock);
  FOR_EACH_IN_LIST(item, &storage_items) {
    put_function *put_storage_item = get_table_slot(instance, STORAGE, PUT);
    CUcontext context = TO_DRIVER_HANDLE(item->context);
    if ((result = instance->driver.cuCtxPushCurrent_v2(context))) break;
    result = put_storage_item(context, item->key, item->value, destroy_storage_item);
    instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
    if (result) break;
  }
  pthread_mutex_unlock(&storage_lock);
  return result;
}

static void **copy_table(unsigned table, const CUuuid *id, void *const *original) {
  // Every table but STORAGE starts with its size in bytes.
  size_t first = table != STORAGE;
  size_t count =
      table == STORAGE ? STORAGE_SLOTS : (uint32_t)(uintptr_t)original[0] / sizeof *original;
  void **slots =
      count <= THUNK_COUNT - target_count ? calloc(count + GET_ID + 1, sizeof *slots) : NULL;
  if (!slots) return NULL;
  memcpy(slots, original, count * sizeof *slots);
  for (size_t slot = first; slot < count; slot++) {
    if (!original[slot]) continue;
    targets[target_count] = (struct target){table, slot};
    slots[slot] = slot_thunks[target_count++];
  }
  if (table == CURRENT) slots[GET_CURRENT] = get_current_context;
  if (table == IDENTITY) slots[GET_ID] = get_context_id;
  if (table == STORAGE) slots[PUT] = put_storage_item, slots[REMOVE] = remove_storage_item;
  table_copies[table] = (struct table_copy){*id, slots};
  return slots;
}

CUresult get_export_table(const void **table, const CUuuid *id) {
  load_first_instance();
  TRY(first_instance.driver.cuGetExportTable(table, id));
  uint32_t prefix;
  memcpy(&prefix, id, sizeof prefix);
  prefix = __builtin_bswap32(prefix);

  for (unsigned i = 0; i < ARRAY_LENGTH(process_tables); i++)
    if (prefix == process_tables[i]) return CUDA_SUCCESS;
  for (unsigned i = 0; i < ARRAY_LENGTH(context_tables); i++) {
    if (prefix != context_tables[i]) continue;
    lock();
    void **slots = table_copies[i].slots ?: copy_table(i, id, (void *const *)*table);
    unlock();
    if (!slots) break;
    *table = slots;
    return CUDA_SUCCESS;
  }

  disable_protectionf(
      prefix == PROFILER_TABLE
          ? "a profiler such as torch.profiler uses the driver's private table %08x, "
            "and may stay attached after it stops; profile in a separate run"
          : "a library uses the driver's private table %08x",
      prefix);
  return FORWARD_AS("cuGetExportTable", instance->driver.cuGetExportTable(table, id));
}
