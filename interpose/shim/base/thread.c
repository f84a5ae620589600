#include "base/thread.h"

#include <pthread.h>
#include <signal.h>

#include "base/macros.h"

// Under `ulimit -s unlimited` the default is 2 MiB, too little for NCCL's graph search.
#define STACK_BYTES (8 * MIB)

bool start_thread(void *(*run)(void *), void *argument) {
  sigset_t all_signals, previous_mask;
  sigfillset(&all_signals);
  pthread_sigmask(SIG_SETMASK, &all_signals, &previous_mask);
  pthread_attr_t attributes;
  size_t stack_bytes = 0;
  pthread_attr_init(&attributes);
  pthread_attr_getstacksize(&attributes, &stack_bytes);
  if (stack_bytes < STACK_BYTES) pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_t id;
  bool is_running = !pthread_create(&id, &attributes, run, argument);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &previous_mask, NULL);
  if (is_running) pthread_setname_np(id, "concordia"), pthread_detach(id);
  return is_running;
}
