#include "objects/user_objects.h"

#include <pthread.h>
#include <stdlib.h>

#include "base/list.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"

struct user_object {
  CUuserObject virtual_handle;
  uint64_t serial;
  CUhostFn destroy;
  void *data;
  unsigned flags;
  unsigned program_reference_count;  // excludes those of graphs
  struct {
    struct instance *instance;
    CUuserObject handle;
    uintptr_t token;    // the argument of `handle_destruction`; never reused
  } driver_objects[2];  // by instance slot
  _Atomic bool is_destroyed;
  LIST_ENTRY(user_object) link;
};

// Changes of the list need both the big lock and `list_lock`, a leaf lock. The destructor takes
// only the latter, since it must not block.
static LIST_HEAD(, user_object) user_objects;
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static uintptr_t last_token;

static void handle_destruction(void *token) {
  pthread_mutex_lock(&list_lock);
  struct instance *instance = active_instance;
  struct user_object *object =
      FIND_IN_LIST(each, &user_objects,
                   each->driver_objects[instance->slot].instance == instance &&
                       each->driver_objects[instance->slot].token == (uintptr_t)token);
  CUhostFn destroy = object && !instance->is_dead ? object->destroy : NULL;
  void *data = destroy ? object->data : NULL;
  if (destroy) object->is_destroyed = true;
  pthread_mutex_unlock(&list_lock);
  if (destroy) destroy(data);
}

static void collect_user_objects(void) {
  pthread_mutex_lock(&list_lock);
  for (struct user_object *object = LIST_FIRST(&user_objects), *next; object; object = next) {
    next = LIST_NEXT(object, link);
    if (!object->is_destroyed) continue;
    LIST_REMOVE(object, link);
    free(object);
  }
  pthread_mutex_unlock(&list_lock);
}

static CUresult create_driver_object(struct instance *instance, struct user_object *object,
                                     unsigned reference_count) {
  CUuserObject handle;
  TRY(instance->driver.cuUserObjectCreate(&handle, (void *)++last_token, handle_destruction,
                                          reference_count, object->flags));
  pthread_mutex_lock(&list_lock);
  object->driver_objects[instance->slot] =
      (__typeof__(*object->driver_objects)){instance, handle, last_token};
  pthread_mutex_unlock(&list_lock);
  return CUDA_SUCCESS;
}

// After a recovery, a driver handle may equal the virtual handle of an older object. So then the
// virtual handle is odd, unlike any driver handle, even without protection.
CUresult create_user_object(struct instance *instance, CUuserObject *virtual_handle, void *data,
                            CUhostFn destroy, unsigned reference_count, unsigned flags) {
  if (!virtual_handle || !destroy || (!is_protecting() && !instance->translates_handles))
    return instance->driver.cuUserObjectCreate(virtual_handle, data, destroy, reference_count,
                                               flags);
  collect_user_objects();
  struct user_object *object = malloc(sizeof *object);
  if (!object) return CUDA_ERROR_OUT_OF_MEMORY;
  *object = (struct user_object){
      .destroy = destroy, .data = data, .flags = flags, .program_reference_count = reference_count};
  CUresult result = create_driver_object(instance, object, reference_count);
  if (result) return free(object), result;
  object->serial = last_token;
  *virtual_handle = object->virtual_handle = instance->translates_handles
                                                 ? (CUuserObject)(last_token << 1 | 1)
                                                 : object->driver_objects[instance->slot].handle;
  pthread_mutex_lock(&list_lock);
  LIST_INSERT_HEAD(&user_objects, object, link);
  pthread_mutex_unlock(&list_lock);
  return CUDA_SUCCESS;
}

// The newest comes first: the driver may reuse a handle before it has run the old destructor.
static struct user_object *find_user_object(CUuserObject virtual_handle) {
  return FIND_IN_LIST(each, &user_objects,
                      each->virtual_handle == virtual_handle && !each->is_destroyed);
}

static CUuserObject get_object_handle(struct instance *instance, const struct user_object *object,
                                      CUuserObject virtual_handle) {
  return object && instance->translates_handles ? object->driver_objects[instance->slot].handle
                                                : virtual_handle;
}

CUresult change_program_references(struct instance *instance, CUuserObject virtual_handle,
                                   unsigned count, bool is_release) {
  struct user_object *object = find_user_object(virtual_handle);
  CUuserObject handle = get_object_handle(instance, object, virtual_handle);
  TRY(is_release ? instance->driver.cuUserObjectRelease(handle, count)
                 : instance->driver.cuUserObjectRetain(handle, count));
  if (object) object->program_reference_count += is_release ? -count : count;
  return CUDA_SUCCESS;
}

CUresult change_graph_references(struct instance *instance, CUuserObject virtual_handle,
                                 struct graph_reference_change change) {
  struct user_object *object = find_user_object(virtual_handle);
  CUuserObject handle = get_object_handle(instance, object, virtual_handle);
  TRY(change.is_release
          ? instance->driver.cuGraphReleaseUserObject(change.graph, handle, change.count)
          : instance->driver.cuGraphRetainUserObject(change.graph, handle, change.count,
                                                     change.flags));
  if (!is_protecting()) return CUDA_SUCCESS;
  if (!object || !change.recording)
    return disable_protection(
        "a graph's user objects change after its instantiation; retain them before it");
  if (change.flags & CU_GRAPH_USER_OBJECT_MOVE) object->program_reference_count -= change.count;
  struct entry *entry =
      append_entry(&(struct stream){.recording = change.recording}, USER_OBJECT, 0);
  int count = change.count;
  if (entry)
    entry->user_object =
        (__typeof__(entry->user_object)){object->serial, change.is_release ? -count : count};
  return CUDA_SUCCESS;
}

// Each object gets an extra reference, which keeps it alive until its graphs are rebuilt.
CUresult migrate_user_objects(struct instance *instance) {
  collect_user_objects();
  FOR_EACH_IN_LIST(object, &user_objects)
    TRY(create_driver_object(instance, object, object->program_reference_count + 1));
  return CUDA_SUCCESS;
}

// The standby thread may call this, but only for a recording without USER_OBJECT entries.
CUresult recreate_graph_references(struct instance *instance, const struct recording *recording,
                                   CUgraph graph) {
  FOR_EACH_ENTRY(entry, &recording->entries) {
    if (entry->kind != USER_OBJECT) continue;
    struct user_object *object =
        FIND_IN_LIST(each, &user_objects, each->serial == entry->user_object.serial);
    if (!object) continue;  // the graph has released it
    CUuserObject handle = object->driver_objects[instance->slot].handle;
    int count = entry->user_object.reference_count;
    TRY(count < 0 ? instance->driver.cuGraphReleaseUserObject(graph, handle, -count)
                  : instance->driver.cuGraphRetainUserObject(graph, handle, count, 0));
  }
  return CUDA_SUCCESS;
}

// This destroys the objects that only the dead instance's unfinished launches referred to.
void release_migration_references(struct instance *instance) {
  FOR_EACH_IN_LIST(object, &user_objects)
    instance->driver.cuUserObjectRelease(object->driver_objects[instance->slot].handle, 1);
}
