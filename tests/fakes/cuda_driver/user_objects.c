// User objects. Destructors run on another thread, once the last launch that needs them is done.
#include "driver.h"

struct CUuserObject_st {
  Object object;
  CUhostFn destroy;
  void *data;
  unsigned reference_count;
  CUuserObject next;
};

static CUuserObject user_objects;

static void *run_destructor(void *argument) {
  CUuserObject object = argument;
  object->destroy(object->data);
  return NULL;
}

static void release_object(CUuserObject object, unsigned count) {
  if (!is_live(object, USER_OBJECT) || (object->reference_count -= count)) return;
  destroy_object(object, USER_OBJECT);
  start_thread(run_destructor, object);
}

// For a reset after a sticky error. The real driver's behaviour is undocumented, and this is the
// one that is harder for the shim.
void destroy_user_objects(void) {
  for (CUuserObject object = user_objects; object; object = object->next)
    release_object(object, object->reference_count);
}

API(cuUserObjectCreate, CUuserObject *object, void *data, CUhostFn destroy, unsigned count,
    unsigned flags) {
  ENTER(HEALTHY);
  REQUIRE(object && destroy && count && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  *object = create_object(USER_OBJECT, sizeof **object, NULL);
  **object = (struct CUuserObject_st){(*object)->object, destroy, data, count, user_objects};
  user_objects = *object;
  return CUDA_SUCCESS;
}

API(cuUserObjectRetain, CUuserObject object, unsigned count) {
  ENTER(HEALTHY);
  REQUIRE(is_live(object, USER_OBJECT) && count);
  object->reference_count += count;
  return CUDA_SUCCESS;
}

API(cuUserObjectRelease, CUuserObject object, unsigned count) {
  ENTER(HEALTHY);
  REQUIRE(is_live(object, USER_OBJECT) && count && count <= object->reference_count);
  release_object(object, count);
  return CUDA_SUCCESS;
}

CUresult add_references(References *references, CUuserObject object, unsigned count, bool is_move) {
  REQUIRE(is_live(object, USER_OBJECT) && count && references->count + count <= MAX_REFERENCES);
  if (!is_move) object->reference_count += count;
  while (count--) references->objects[references->count++] = object;
  return CUDA_SUCCESS;
}

CUresult remove_references(References *references, CUuserObject object, unsigned count) {
  for (size_t i = references->count; count && i--;) {
    if (references->objects[i] != object) continue;
    references->objects[i] = references->objects[--references->count];
    release_object(object, 1);
    count--;
  }
  return count ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

void copy_references(References *references, const References *source) {
  references->count = 0;
  for (size_t i = 0; i < source->count; i++)
    add_references(references, source->objects[i], 1, false);
}

typedef struct {
  References references;
  SyncPoint last_use;
} PendingRelease;

// After a sticky error, the references are held until a reset.
static void *release_after_last_use(void *argument) {
  PendingRelease *pending = argument;
  LOCK();
  if (!wait_for_sync_point(pending->last_use))
    for (size_t i = 0; i < pending->references.count; i++)
      release_object(pending->references.objects[i], 1);
  free(pending);
  return NULL;
}

void release_references(References *references, SyncPoint last_use) {
  if (!references->count) return;
  PendingRelease *pending = malloc(sizeof *pending);
  *pending = (PendingRelease){*references, last_use};
  references->count = 0;
  start_thread(release_after_last_use, pending);
}
