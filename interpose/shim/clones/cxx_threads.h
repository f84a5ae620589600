// std::thread and std::condition_variable, whose calls to the C library are made by libstdc++ and
// so would bypass the forwarder. The layouts are part of libstdc++'s stable ABI.
#pragma once

#include <pthread.h>

#include "clones/threads.h"

struct cxx_thread_state;

void start_cxx_thread(struct clone_threads *threads, pthread_t *id,
                      struct cxx_thread_state **state);
void join_cxx_thread(struct clone_threads *threads, pthread_t *id);
void detach_cxx_thread(struct clone_threads *threads, pthread_t *id);
void wait_for_cxx_condition(struct clone_threads *threads, pthread_cond_t *condition,
                            pthread_mutex_t **lock);
