#include "clones/threads.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <setjmp.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"

#define STOP_TIMEOUT_NS (2 * SECOND)

struct start_routine {
  struct clone_threads *threads;
  void *(*run)(void *), *argument;
};

struct condition_waiter {
  pthread_cond_t *condition;
  LIST_ENTRY(condition_waiter) link;
};

static __thread struct clone_threads *thread_owner;  // NULL if no clone created this thread
static __thread jmp_buf *stop_target;

static bool is_thread_joinable(void) {
  pthread_attr_t attributes;
  int detach_state = PTHREAD_CREATE_DETACHED;
  if (pthread_getattr_np(pthread_self(), &attributes)) return false;
  pthread_attr_getdetachstate(&attributes, &detach_state);
  pthread_attr_destroy(&attributes);
  return detach_state == PTHREAD_CREATE_JOINABLE;
}

static void *run_clone_thread(void *argument) {
  struct start_routine routine = *(struct start_routine *)argument;
  free(argument);
  void *volatile result = NULL;
  jmp_buf target;
  thread_owner = routine.threads, stop_target = &target;
  if (!setjmp(target)) {
    result = routine.run(routine.argument);
  } else if (is_thread_joinable()) {
    unsigned index = thread_owner->stopped_count++;
    if (index < MAX_STOPPED_THREADS) thread_owner->joinable_threads[index] = pthread_self();
  }
  thread_owner = NULL;
  routine.threads->running_count--;
  return result;
}

int create_clone_thread(struct clone_threads *threads, pthread_t *id,
                        const pthread_attr_t *attributes, void *(*run)(void *), void *argument) {
  struct start_routine *routine = malloc(sizeof *routine);
  if (!routine) return EAGAIN;
  *routine = (struct start_routine){threads, run, argument};
  threads->running_count++;
  int error = pthread_create(id, attributes, run_clone_thread, routine);
  if (error) {
    threads->running_count--;
    free(routine);
  }
  return error;
}

static bool is_stoppable(const struct clone_threads *threads) {
  return thread_owner == threads && threads->stops_at_any_wait;
}

static void stop_if_requested(const struct clone_threads *threads) {
  if (is_stoppable(threads) && threads->is_stopping) longjmp(*stop_target, 1);
}

// The clone's destructors may join or detach a stopped thread.
static void remove_joinable_thread(struct clone_threads *threads, pthread_t id) {
  for (unsigned i = 0; i < MAX_STOPPED_THREADS; i++)
    if (threads->joinable_threads[i] == id) threads->joinable_threads[i] = 0;
}

int join_clone_thread(struct clone_threads *threads, pthread_t id, void **result) {
  int error = pthread_join(id, result);
  remove_joinable_thread(threads, id);
  return stop_if_requested(threads), error;
}

int detach_clone_thread(struct clone_threads *threads, pthread_t id) {
  return remove_joinable_thread(threads, id), pthread_detach(id);
}

int poll_until_stopped(struct clone_threads *threads, struct pollfd *fds, nfds_t count,
                       int timeout_ms) {
  if (thread_owner != threads || (timeout_ms >= 0 && !threads->stops_at_any_wait))
    return poll(fds, count, timeout_ms);
  struct pollfd extended_fds[count + 1];
  for (nfds_t i = 0; i < count; i++) extended_fds[i] = fds[i];
  extended_fds[count] = (struct pollfd){.fd = threads->stop_fd, .events = POLLIN};
  int ready_count = poll(extended_fds, count + 1, timeout_ms);
  if (extended_fds[count].revents) longjmp(*stop_target, 1);
  for (nfds_t i = 0; i < count; i++) fds[i].revents = extended_fds[i].revents;
  return ready_count;
}

// Call before a read from `fd` that may block.
void wait_until_readable(struct clone_threads *threads, int fd) {
  if (!is_stoppable(threads) || fcntl(fd, F_GETFL) & O_NONBLOCK) return;
  while (poll_until_stopped(threads, &(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1) < 0 &&
         errno == EINTR)
    continue;
}

static int call_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex,
                               const struct timespec *deadline) {
  return deadline ? pthread_cond_timedwait(condition, mutex, deadline)
                  : pthread_cond_wait(condition, mutex);
}

// `deadline` is NULL for no timeout.
int wait_for_condition_until(struct clone_threads *threads, pthread_cond_t *condition,
                             pthread_mutex_t *mutex, const struct timespec *deadline) {
  if (!is_stoppable(threads)) return call_condition_wait(condition, mutex, deadline);
  struct condition_waiter waiter = {.condition = condition};
  pthread_mutex_lock(&threads->waiter_lock);
  LIST_INSERT_HEAD(&threads->waiters, &waiter, link);
  pthread_mutex_unlock(&threads->waiter_lock);
  int error = call_condition_wait(condition, mutex, deadline);
  pthread_mutex_lock(&threads->waiter_lock);
  LIST_REMOVE(&waiter, link);
  pthread_mutex_unlock(&threads->waiter_lock);
  if (threads->is_stopping) pthread_mutex_unlock(mutex), longjmp(*stop_target, 1);
  return error;
}

int wait_for_condition(struct clone_threads *threads, pthread_cond_t *condition,
                       pthread_mutex_t *mutex) {
  return wait_for_condition_until(threads, condition, mutex, NULL);
}

int yield_clone_thread(struct clone_threads *threads) {
  return stop_if_requested(threads), sched_yield();
}

int sleep_microseconds(struct clone_threads *threads, useconds_t duration) {
  return stop_if_requested(threads), usleep(duration);
}

int sleep_timespec(struct clone_threads *threads, const struct timespec *duration,
                   struct timespec *remainder) {
  return stop_if_requested(threads), nanosleep(duration, remainder);
}

// Returns whether all threads have stopped.
static bool wake_waiting_threads(struct clone_threads *threads) {
  struct condition_waiter *waiter;
  pthread_mutex_lock(&threads->waiter_lock);
  LIST_FOREACH(waiter, &threads->waiters, link) pthread_cond_broadcast(waiter->condition);
  pthread_mutex_unlock(&threads->waiter_lock);
  return !threads->running_count;
}

// Returns false if a thread is blocked anywhere else.
bool stop_clone_threads(struct clone_threads *threads) {
  threads->is_stopping = true;
  eventfd_write(threads->stop_fd, 1);
  return WAIT_UNTIL(wake_waiting_threads(threads), STOP_TIMEOUT_NS, MILLISECOND / 10);
}

void release_clone_threads(struct clone_threads *threads) {
  for (unsigned i = 0; i < MAX_STOPPED_THREADS; i++)
    if (threads->joinable_threads[i]) pthread_detach(threads->joinable_threads[i]);
  close(threads->stop_fd);
}
