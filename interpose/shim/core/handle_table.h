// The handle table. An object's virtual handle is the driver handle that the program got at its
// creation, so nothing is translated until a recovery migrates the object to another instance.
//
// A change needs both the big lock and `table_lock`. Either is enough to read.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"

struct object;

struct object_kind {
  bool is_prebuilt;  // slow to create, so the standby creates it before a fault
  bool outlives_context;
  bool maps_memory;  // its driver handle is the instance that has it mapped
  CUresult (*create)(struct instance *instance, struct object *object, void **driver_handle);
  void (*destroy)(struct instance *instance, struct object *object, void *driver_handle);
  void (*release)(struct object *object);
};

struct object {
  const struct object_kind *kind;
  void *virtual_handle;  // the handle that the program holds; NULL for memory
  void *driver_handles[2];
  struct object *parent;
  bool has_children;
  uint64_t needed_until;  // the journal refers to it until this barrier commits
  struct object *previous, *next, *next_in_virtual_bucket, *next_in_driver_bucket;
};

struct object_list {
  struct object *first, *last;
};

extern struct object_list prebuilt_objects, deferred_objects;

// Visits `prebuilt_objects`, then `deferred_objects`. The body must not add or remove any.
#define FOR_EACH_OBJECT(each)                                                 \
  for (struct object *each = prebuilt_objects.first ? prebuilt_objects.first  \
                                                    : deferred_objects.first; \
       each; each = each == prebuilt_objects.last ? deferred_objects.first : each->next)

void *get_driver_handle(struct instance *instance, void *virtual_handle);
void translate_to_driver_handles(struct instance *instance, void **handles, size_t count);
void *get_virtual_handle(struct instance *instance, void *driver_handle);
void *find_object(void *virtual_handle, const struct object_kind *kind);
struct object *find_object_with_lock(void *virtual_handle);
void *find_prebuilt_object(void *virtual_handle, const struct object_kind *kind);
void *allocate_object(const struct object_kind *kind, size_t size);
void add_object(struct instance *instance, struct object *object, void *virtual_handle);
void remove_object(struct object *object);
CUresult remove_handle(void *virtual_handle);
struct object *get_next_object(struct object_list *list, struct object *object);
void clear_handle_slot(int slot);
void migrate_handle_table(struct instance *instance);
void remove_context_objects(void);
void translate_node_handles(struct instance *instance, CUgraphNodeParams *node,
                            void *(*translate)(struct instance *, void *));

// For a function or a set of variables, this is the module or library that the program loaded.
static inline struct object *get_root_object(struct object *object) {
  while (object->parent) object = object->parent;
  return object;
}

#define TO_DRIVER_HANDLE(handle)                                                          \
  (instance->translates_handles ? (__typeof__(handle))get_driver_handle(instance, handle) \
                                : (handle))
#define TO_VIRTUAL_HANDLE(driver_handle)                                        \
  (instance->translates_handles                                                 \
       ? (__typeof__(driver_handle))get_virtual_handle(instance, driver_handle) \
       : (driver_handle))
