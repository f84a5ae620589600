// Calls after which the rest of the process depends on a clone's code or heap.
#pragma once

#include <pthread.h>
#include <signal.h>
#include <stddef.h>

struct clone_references {
  const char *_Atomic reason;  // why the clone cannot be unloaded, or NULL
};

int set_signal_action(struct clone_references *references, int signal_number,
                      const struct sigaction *action, struct sigaction *old_action);
sighandler_t set_signal_handler(struct clone_references *references, int signal_number,
                                sighandler_t handler);
int register_fork_handlers(struct clone_references *references, void (*prepare)(void),
                           void (*parent)(void), void (*child)(void), void *library);
int set_thread_stack(struct clone_references *references, pthread_attr_t *attributes, void *stack,
                     size_t size);
