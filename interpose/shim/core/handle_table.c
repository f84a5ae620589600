#include "core/handle_table.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "core/callbacks.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/instance.h"
#include "core/state.h"

enum { BUCKET_BITS = 16 };

static struct object *virtual_buckets[1 << BUCKET_BITS];
static struct object *driver_buckets[1 << BUCKET_BITS];  // by handle in the active instance
static int active_slot;
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;

// In creation order, so that parents come first.
struct object_list prebuilt_objects, deferred_objects;

// Reserves a virtual handle for a driver handle that has no tracked object.
static const struct object_kind alias_kind = {0};

static size_t get_bucket_index(void *handle) {
  return (uintptr_t)handle * 0x9E3779B97F4A7C15 >> (64 - BUCKET_BITS);
}

static struct object *find_by_virtual_handle(void *virtual_handle) {
  struct object *object = virtual_buckets[get_bucket_index(virtual_handle)];
  while (object && object->virtual_handle != virtual_handle)
    object = object->next_in_virtual_bucket;
  return object;
}

static struct object_list *get_object_list(struct object *object) {
  return object->kind->is_prebuilt ? &prebuilt_objects : &deferred_objects;
}

static void index_driver_handle(struct object *object) {
  struct object **head = &driver_buckets[get_bucket_index(object->driver_handles[active_slot])];
  object->next_in_driver_bucket = *head;
  *head = object;
}

static void link_object(struct object *object) {
  struct object_list *list = get_object_list(object);
  object->previous = list->last;
  *(list->last ? &list->last->next : &list->first) = object;
  list->last = object;
  if (!object->virtual_handle) return;
  object->next_in_virtual_bucket = virtual_buckets[get_bucket_index(object->virtual_handle)];
  virtual_buckets[get_bucket_index(object->virtual_handle)] = object;
  index_driver_handle(object);
}

static void unlink_object(struct object *object) {
  struct object_list *list = get_object_list(object);
  pthread_mutex_lock(&table_lock);
  *(object->previous ? &object->previous->next : &list->first) = object->next;
  *(object->next ? &object->next->previous : &list->last) = object->previous;
  if (object->virtual_handle) {
    struct object **link = &virtual_buckets[get_bucket_index(object->virtual_handle)];
    while (*link != object) link = &(*link)->next_in_virtual_bucket;
    *link = object->next_in_virtual_bucket;
    link = &driver_buckets[get_bucket_index(object->driver_handles[active_slot])];
    while (*link != object) link = &(*link)->next_in_driver_bucket;
    *link = object->next_in_driver_bucket;
  }
  pthread_mutex_unlock(&table_lock);
}

void translate_to_driver_handles(struct instance *instance, void **handles, size_t count) {
  pthread_mutex_lock(&table_lock);
  for (size_t i = 0; i < count; i++) {
    struct object *object = find_by_virtual_handle(handles[i]);
    if (object) handles[i] = object->driver_handles[instance->slot];
    if (handles[i] == primary_context.virtual_handle && primary_context.virtual_handle && !object)
      handles[i] = instance->context;
  }
  pthread_mutex_unlock(&table_lock);
}

void *get_driver_handle(struct instance *instance, void *virtual_handle) {
  if (!virtual_handle) return NULL;
  if (virtual_handle == primary_context.virtual_handle) return instance->context;
  translate_to_driver_handles(instance, &virtual_handle, 1);
  return virtual_handle;
}

// A new driver handle is its own virtual handle, unless an object from an earlier instance already
// uses that value. It then gets an alias.
void *get_virtual_handle(struct instance *instance, void *driver_handle) {
  static uintptr_t last_alias = 0xC0C0000000000000;
  if (!driver_handle) return NULL;
  if (driver_handle == instance->context) return primary_context.virtual_handle;
  thread.entered_instance = NULL;  // a recovery may hold the lock and wait for this thread
  lock();
  struct object *object = driver_buckets[get_bucket_index(driver_handle)];
  while (object && object->driver_handles[active_slot] != driver_handle)
    object = object->next_in_driver_bucket;
  bool is_in_use = !object && (find_by_virtual_handle(driver_handle) ||
                               driver_handle == primary_context.virtual_handle);
  if (is_in_use && instance == active_instance &&
      (object = allocate_object(&alias_kind, sizeof *object))) {
    object->virtual_handle = (void *)(last_alias += 64);
    object->driver_handles[instance->slot] = driver_handle;
    pthread_mutex_lock(&table_lock);
    link_object(object);
    pthread_mutex_unlock(&table_lock);
  }
  void *virtual_handle = object ? object->virtual_handle : driver_handle;
  unlock();
  return virtual_handle;
}

void *find_object(void *virtual_handle, const struct object_kind *kind) {
  struct object *object = find_by_virtual_handle(virtual_handle);
  return object && object->kind == kind ? object : NULL;
}

struct object *find_object_with_lock(void *virtual_handle) {
  pthread_mutex_lock(&table_lock);
  struct object *object = find_by_virtual_handle(virtual_handle);
  pthread_mutex_unlock(&table_lock);
  return object;
}

// For the standby thread, whose `mirror_lock` keeps only prebuilt objects from being removed.
void *find_prebuilt_object(void *virtual_handle, const struct object_kind *kind) {
  pthread_mutex_lock(&table_lock);
  void *object = find_object(virtual_handle, kind);
  pthread_mutex_unlock(&table_lock);
  return object;
}

void *allocate_object(const struct object_kind *kind, size_t size) {
  struct object *object = calloc(1, size);
  if (object) object->kind = kind;
  if (!object) disable_protection("the host is out of memory");
  return object;
}

// Call when `object` is fully initialized: the standby thread may read it at once. It replaces any
// object that has the same `virtual_handle`.
void add_object(struct instance *instance, struct object *object, void *virtual_handle) {
  struct object *replaced = virtual_handle ? find_by_virtual_handle(virtual_handle) : NULL;
  object->virtual_handle = virtual_handle;
  if (object->parent) object->parent->has_children = true;
  if (virtual_handle)
    object->driver_handles[instance->slot] =
        replaced ? replaced->driver_handles[instance->slot] : virtual_handle;
  pthread_mutex_lock(&table_lock);
  link_object(object);
  pthread_mutex_unlock(&table_lock);
  if (replaced) remove_object(replaced);
  if (object->kind->is_prebuilt) core_callbacks.on_object_added();
}

static void remove_single_object(struct object *object) {
  if (object->needed_until > committed_barrier_id)
    core_callbacks.open_gap("an object that journaled work uses was destroyed");
  if (object->kind->is_prebuilt) {
    core_callbacks.on_object_removed(object, unlink_object);
  } else {
    unlink_object(object);
  }
  if (object->kind->release) object->kind->release(object);
  free(object);
}

static bool is_descendant(struct object *object, struct object *ancestor) {
  while (object && object != ancestor) object = object->parent;
  return object;
}

void remove_object(struct object *object) {
  struct object *later = object->has_children ? prebuilt_objects.last : object;
  while (later != object) {
    struct object *candidate = later;
    later = later->previous;
    if (is_descendant(candidate, object)) remove_single_object(candidate);
  }
  remove_single_object(object);
}

CUresult remove_handle(void *virtual_handle) {
  struct object *object = find_by_virtual_handle(virtual_handle);
  if (object) remove_object(object);
  return CUDA_SUCCESS;
}

void remove_context_objects(void) {
  struct object_list *lists[] = {&deferred_objects, &prebuilt_objects};
  for (size_t i = 0; i < ARRAY_LENGTH(lists); i++) {
    // Oldest first: removing a graph removes its nodes, and removing a module its functions.
    for (struct object *kept = NULL, *object; (object = kept ? kept->next : lists[i]->first);) {
      if (object->kind->outlives_context) {
        kept = object;
      } else {
        remove_object(object);
      }
    }
  }
}

// Takes `table_lock`, for the standby thread, which walks a list while the program adds to it.
struct object *get_next_object(struct object_list *list, struct object *object) {
  pthread_mutex_lock(&table_lock);
  struct object *next = object ? object->next : list->first;
  pthread_mutex_unlock(&table_lock);
  return next;
}

void clear_handle_slot(int slot) {
  pthread_mutex_lock(&table_lock);
  FOR_EACH_OBJECT(object) object->driver_handles[slot] = NULL;
  pthread_mutex_unlock(&table_lock);
}

void migrate_handle_table(struct instance *instance) {
  pthread_mutex_lock(&table_lock);
  active_slot = instance->slot;
  memset(driver_buckets, 0, sizeof driver_buckets);
  FOR_EACH_OBJECT(object)
    if (object->virtual_handle) index_driver_handle(object);
  pthread_mutex_unlock(&table_lock);
}

// CUgraphNodeParams keeps handles in a union, so the generator cannot tell which are in use.
void translate_node_handles(struct instance *instance, CUgraphNodeParams *node,
                            void *(*translate)(struct instance *, void *)) {
#define TRANSLATE(field) node->field = translate(instance, node->field)
  switch (node->type) {
    case CU_GRAPH_NODE_TYPE_KERNEL:
      TRANSLATE(kernel.func), TRANSLATE(kernel.kern), TRANSLATE(kernel.ctx);
      break;
    case CU_GRAPH_NODE_TYPE_MEMCPY: TRANSLATE(memcpy.copyCtx); break;
    case CU_GRAPH_NODE_TYPE_MEMSET: TRANSLATE(memset.ctx); break;
    case CU_GRAPH_NODE_TYPE_GRAPH: TRANSLATE(graph.graph); break;
    case CU_GRAPH_NODE_TYPE_WAIT_EVENT: TRANSLATE(eventWait.event); break;
    case CU_GRAPH_NODE_TYPE_EVENT_RECORD: TRANSLATE(eventRecord.event); break;
    case CU_GRAPH_NODE_TYPE_BATCH_MEM_OP: TRANSLATE(memOp.ctx); break;
    case CU_GRAPH_NODE_TYPE_CONDITIONAL: TRANSLATE(conditional.ctx); break;
    default: break;
  }
}
