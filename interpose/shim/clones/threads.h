// A clone's threads. One that never returns is stopped where it waits, by a jump out of the clone's
// code. The driver has one that waits in `poll`; NCCL's also sleep, spin and wait for conditions.
#pragma once

#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

enum { MAX_STOPPED_THREADS = 1024 };

struct clone_threads {
  // Otherwise a thread stops only in a `poll` without a timeout: elsewhere it may hold a lock that
  // the clone's exit handlers need.
  bool stops_at_any_wait;
  _Atomic bool is_stopping;
  int stop_fd;                     // an eventfd
  _Atomic unsigned running_count;  // of threads that are in their start routines
  _Atomic unsigned stopped_count;
  _Atomic pthread_t joinable_threads[MAX_STOPPED_THREADS];  // of the stopped ones; 0 once joined
  pthread_mutex_t waiter_lock;
  LIST_HEAD(, condition_waiter) waiters;
};

bool stop_clone_threads(struct clone_threads *threads);
void release_clone_threads(struct clone_threads *threads);
void wait_until_readable(struct clone_threads *threads, int fd);

int create_clone_thread(struct clone_threads *threads, pthread_t *id,
                        const pthread_attr_t *attributes, void *(*run)(void *), void *argument);
int join_clone_thread(struct clone_threads *threads, pthread_t id, void **result);
int detach_clone_thread(struct clone_threads *threads, pthread_t id);
int poll_until_stopped(struct clone_threads *threads, struct pollfd *fds, nfds_t count,
                       int timeout_ms);
int wait_for_condition(struct clone_threads *threads, pthread_cond_t *condition,
                       pthread_mutex_t *mutex);
int wait_for_condition_until(struct clone_threads *threads, pthread_cond_t *condition,
                             pthread_mutex_t *mutex, const struct timespec *deadline);
int yield_clone_thread(struct clone_threads *threads);
int sleep_microseconds(struct clone_threads *threads, useconds_t duration);
int sleep_timespec(struct clone_threads *threads, const struct timespec *duration,
                   struct timespec *remainder);
