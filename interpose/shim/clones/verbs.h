// The InfiniBand devices that a clone opens. Closing one releases its queues and its registered
// memory. NCCL has a thread for each, which waits for its events.
#pragma once

#include "clones/threads.h"

enum { MAX_VERBS_DEVICES = 64 };

struct verbs_context;

struct clone_verbs {
  struct clone_threads *threads;
  struct verbs_context *_Atomic contexts[MAX_VERBS_DEVICES];  // NULL if the slot is free
};

void close_verbs_devices(struct clone_verbs *verbs);

struct verbs_context *open_verbs_device(struct clone_verbs *verbs, void *device);
int close_verbs_device(struct clone_verbs *verbs, struct verbs_context *context);
int get_verbs_event(struct clone_verbs *verbs, struct verbs_context *context, void *event);
