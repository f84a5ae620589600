#include "clones/exit_handlers.h"

#include <stdlib.h>

extern int __cxa_atexit(void (*)(void *), void *, void *);

struct exit_handler {
  const struct clone_exit_handlers *owner;
  void (*run)(void *), *argument;
};

static void run_exit_handler(void *argument) {
  struct exit_handler handler = *(struct exit_handler *)argument;
  free(argument);
  if (!handler.owner->are_disabled) handler.run(handler.argument);
}

int register_exit_handler(struct clone_exit_handlers *handlers, void (*run)(void *), void *argument,
                          void *library) {
  struct exit_handler *handler = malloc(sizeof *handler);
  if (!handler) return -1;
  *handler = (struct exit_handler){handlers, run, argument};
  return __cxa_atexit(run_exit_handler, handler, library);
}

// For a C++ thread_local, whose destructor would keep the clone loaded as long as the thread runs.
// NCCL's hold only short strings.
int ignore_thread_exit_handler(void) { return 0; }
