// A clone's exit handlers and static destructors, which must not run once its threads have been
// stopped at arbitrary waits: they may take those threads' locks, or use closed descriptors.
#pragma once

#include <stdbool.h>

struct clone_exit_handlers {
  _Atomic bool are_disabled;
};

int register_exit_handler(struct clone_exit_handlers *handlers, void (*run)(void *), void *argument,
                          void *library);
int ignore_thread_exit_handler(void);
