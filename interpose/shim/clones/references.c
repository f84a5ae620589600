#include "clones/references.h"

extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);

static void record_signal_handler(struct clone_references *references, sighandler_t handler) {
  if (handler != SIG_DFL && handler != SIG_IGN) references->reason = "it has a signal handler";
}

int set_signal_action(struct clone_references *references, int signal_number,
                      const struct sigaction *action, struct sigaction *old_action) {
  if (action) record_signal_handler(references, action->sa_handler);
  return sigaction(signal_number, action, old_action);
}

sighandler_t set_signal_handler(struct clone_references *references, int signal_number,
                                sighandler_t handler) {
  record_signal_handler(references, handler);
  return signal(signal_number, handler);
}

// dlclose removes a library's handlers, but does not wait for one that is running. A child has its
// own copy of the library.
int register_fork_handlers(struct clone_references *references, void (*prepare)(void),
                           void (*parent)(void), void (*child)(void), void *library) {
  if (prepare || parent) references->reason = "it has fork handlers that run in the parent";
  return __register_atfork(prepare, parent, child, library);
}

// The C library lists a thread's stack until the thread is joined.
int set_thread_stack(struct clone_references *references, pthread_attr_t *attributes, void *stack,
                     size_t size) {
  references->reason = "it has allocated a thread's stack";
  return pthread_attr_setstack(attributes, stack, size);
}
