#include "clones/cxx_threads.h"

#include <dlfcn.h>
#include <errno.h>

#include "base/dynamic_library.h"

// std::thread::_State
struct cxx_thread_state {
  const struct {
    void (*destroy)(struct cxx_thread_state *), (*destroy_and_free)(struct cxx_thread_state *),
        (*run)(struct cxx_thread_state *);
  } *methods;
};

// Throws std::system_error, as libstdc++ does.
static void throw_if_failed(int error) {
  if (!error) return;
  void *library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  ((void (*)(int))call_next_dlsym(library, "_ZSt20__throw_system_errori"))(error);
}

static void *run_cxx_thread(void *argument) {
  struct cxx_thread_state *state = argument;
  state->methods->run(state);
  state->methods->destroy_and_free(state);
  return NULL;
}

// `state` is a std::unique_ptr, which this releases.
void start_cxx_thread(struct clone_threads *threads, pthread_t *id,
                      struct cxx_thread_state **state) {
  throw_if_failed(create_clone_thread(threads, id, NULL, run_cxx_thread, *state));
  *state = NULL;
}

void join_cxx_thread(struct clone_threads *threads, pthread_t *id) {
  throw_if_failed(*id ? join_clone_thread(threads, *id, NULL) : EINVAL);
  *id = 0;
}

void detach_cxx_thread(struct clone_threads *threads, pthread_t *id) {
  throw_if_failed(*id ? detach_clone_thread(threads, *id) : EINVAL);
  *id = 0;
}

// `lock` is a std::unique_lock.
void wait_for_cxx_condition(struct clone_threads *threads, pthread_cond_t *condition,
                            pthread_mutex_t **lock) {
  wait_for_condition(threads, condition, *lock);
}
