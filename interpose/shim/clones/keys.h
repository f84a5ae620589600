// A clone's thread-specific data keys. Any of the program's threads may run their destructors when
// it exits, so each is called through a thunk that can be disabled.
#pragma once

#include <pthread.h>
#include <stdbool.h>

struct clone_keys {
  _Atomic bool has_untracked_key;  // every thunk was in use
};

bool disable_key_destructors(struct clone_keys *keys);
void delete_clone_keys(struct clone_keys *keys);

int create_clone_key(struct clone_keys *keys, pthread_key_t *key, void (*destructor)(void *));
int delete_clone_key(struct clone_keys *keys, pthread_key_t key);
