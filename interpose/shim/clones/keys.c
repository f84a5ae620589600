#include "clones/keys.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "core/thunks.h"

#define DESTRUCTOR_TIMEOUT_NS (200 * MILLISECOND)

static struct key_slot {
  struct clone_keys *_Atomic owner;  // NULL if the slot is free
  pthread_key_t key;
  void (*_Atomic destructor)(void *);
  _Atomic unsigned running_count;
} slots[THUNK_COUNT];

static word call_destructor(unsigned index, const word arguments[UNTYPED_ARGUMENTS]) {
  slots[index].running_count++;
  void (*destructor)(void *) = slots[index].destructor;
  if (destructor) destructor((void *)arguments[0]);
  slots[index].running_count--;
  return 0;
}

DEFINE_THUNKS(destructor_thunks, call_destructor);

// Slots are taken in rotation: an exiting thread may be about to call a deleted key's thunk.
int create_clone_key(struct clone_keys *keys, pthread_key_t *key, void (*destructor)(void *)) {
  static _Atomic unsigned next_index;
  for (unsigned attempt_count = 0; attempt_count < THUNK_COUNT; attempt_count++) {
    unsigned index = next_index++ % THUNK_COUNT;
    struct key_slot *slot = &slots[index];
    if (!atomic_compare_exchange_strong(&slot->owner, &(struct clone_keys *){NULL}, keys)) continue;
    slot->destructor = destructor;
    int error = pthread_key_create(key, destructor ? destructor_thunks[index] : NULL);
    if (error) slot->owner = NULL;
    if (!error) slot->key = *key;
    return error;
  }
  keys->has_untracked_key = true;
  return pthread_key_create(key, destructor);
}

int delete_clone_key(struct clone_keys *keys, pthread_key_t key) {
  for (struct key_slot *slot = slots; slot < slots + THUNK_COUNT; slot++) {
    if (slot->owner != keys || slot->key != key) continue;
    slot->destructor = NULL;
    slot->owner = NULL;
  }
  return pthread_key_delete(key);
}

// Returns false if a destructor may still run. Those of deleted keys have no owner, so this waits
// for every slot.
bool disable_key_destructors(struct clone_keys *keys) {
  for (struct key_slot *slot = slots; slot < slots + THUNK_COUNT; slot++) {
    if (slot->owner == keys) slot->destructor = NULL;
    if (!WAIT_UNTIL(!slot->running_count, DESTRUCTOR_TIMEOUT_NS, MILLISECOND / 10)) return false;
  }
  return !keys->has_untracked_key;
}

void delete_clone_keys(struct clone_keys *keys) {
  for (struct key_slot *slot = slots; slot < slots + THUNK_COUNT; slot++)
    if (slot->owner == keys) delete_clone_key(keys, slot->key);
}
