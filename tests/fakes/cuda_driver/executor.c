// The device: one thread that runs queued work in a seeded, random, legal order.
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"

#define POLL_MICROSECONDS 100
#define QUEUE_ENTRIES 1021
#define MAX_DELAY_MICROSECONDS 400

CUresult sticky_error;
Module *running_module;
Context *running_context;

static pthread_cond_t state_changed = PTHREAD_COND_INITIALIZER;
static Stream *busy_streams;
static uint64_t last_serial;
static unsigned seed;
static bool is_op_running;

typedef struct Unmapping {
  void *host;
  size_t size;
  struct Unmapping *next;
} Unmapping;
static Unmapping *unmappings;

void unmap_when_idle(void *host, size_t size) {
  if (!is_op_running) {
    munmap(host, size);
    return;
  }
  Unmapping *unmapping = malloc(sizeof *unmapping);
  *unmapping = (Unmapping){host, size, unmappings};
  unmappings = unmapping;
}

// As in the real driver, nothing else is submitted while a thread waits for a full queue.
CUresult wait_for_queue_space(Stream *stream) {
  static bool is_queue_full;
  while (is_queue_full) pthread_cond_wait(&state_changed, &lock);
  if (stream->depth < QUEUE_ENTRIES) return CUDA_SUCCESS;
  is_queue_full = true;
  while (!sticky_error && stream->depth >= QUEUE_ENTRIES) pthread_cond_wait(&state_changed, &lock);
  is_queue_full = false;
  pthread_cond_broadcast(&state_changed);
  return sticky_error;
}

void enqueue(Stream *stream, Op op) {
  Op *queued = malloc(sizeof *queued);
  *queued = op;
  queued->serial = ++last_serial;
  if (stream->head) {
    stream->tail->next = queued;
  } else {
    stream->head = queued;
    stream->next_busy = busy_streams;
    busy_streams = stream;
  }
  stream->tail = queued;
  stream->depth++;
  pthread_cond_broadcast(&state_changed);
}

static void retire_op(Stream *stream) {
  Op *op = stream->head;
  if (!(stream->head = op->next)) {
    Stream **link = &busy_streams;
    while (*link != stream) link = &(*link)->next_busy;
    *link = stream->next_busy;
  }
  stream->depth--;
  free(op->owned);
  free(op);
  pthread_cond_broadcast(&state_changed);
}

static bool is_ordered_by_legacy(const Stream *legacy, const Stream *other) {
  return legacy->legacy && other->blocking && legacy->context == other->context;
}

static bool is_reached(SyncPoint sync_point) {
  for (Stream *s = busy_streams; s; s = s->next_busy) {
    bool covered = sync_point.stream
                       ? s == sync_point.stream || is_ordered_by_legacy(sync_point.stream, s)
                       : s->context == sync_point.context;
    if (covered && s->head->serial <= sync_point.serial) return false;
  }
  return true;
}

SyncPoint get_stream_sync_point(Stream *stream) {
  return (SyncPoint){.stream = stream, .serial = last_serial};
}

CUresult query_sync_point(SyncPoint sync_point) {
  return is_reached(sync_point) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult wait_for_sync_point(SyncPoint sync_point) {
  while (!sticky_error && !is_reached(sync_point)) pthread_cond_wait(&state_changed, &lock);
  return sticky_error;
}

CUresult drain_context(Context *context) {
  return wait_for_sync_point((SyncPoint){.context = context, .serial = last_serial});
}

static bool is_runnable(const Stream *stream) {
  const Op *op = stream->head;
  if (stream->in_host_call) return false;
  if (sticky_error) return true;
  for (Stream *s = busy_streams; s; s = s->next_busy)
    if (s->head->serial < op->serial && (stream->shares_queue || is_ordered_by_legacy(s, stream) ||
                                         is_ordered_by_legacy(stream, s)))
      return false;
  if (op->kind == WAIT) return is_reached(op->sync_point);
  if (op->kind != WAIT_VALUE) return true;
  void *address = resolve_address(op->word.address, op->word.size);
  if (!address) return true;  // and it faults
  bool is_wide = op->word.size == sizeof(uint64_t);
  uint64_t value = op->word.value,
           word = is_wide ? __atomic_load_n((uint64_t *)address, __ATOMIC_ACQUIRE)
                          : __atomic_load_n((uint32_t *)address, __ATOMIC_ACQUIRE);
  switch (op->word.condition) {
    case CU_STREAM_WAIT_VALUE_GEQ:
      return is_wide ? (int64_t)(word - value) >= 0 : (int32_t)(word - value) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return word == value;
    case CU_STREAM_WAIT_VALUE_AND: return word & value;
    default: return (word | value) != (is_wide ? UINT64_MAX : UINT32_MAX);
  }
}

static char *get_row(CopyOperand operand, size_t index, size_t width) {
  CUdeviceptr address = operand.address + index * operand.pitch;
  return operand.pageable ? (char *)address : fake_memory(address, width);
}

// Runs without the lock, so that host threads can continue.
static CUresult run(const Op *op) {
  switch (op->kind) {
    case LAUNCH: return op->launch.kernel->run(op->launch.params);
    case COPY:
      for (size_t i = 0, width = op->copy.width; i < op->copy.height; i++) {
        char *to = get_row(op->copy.to, i, width), *from = get_row(op->copy.from, i, width);
        if (!to || !from) return CUDA_ERROR_ILLEGAL_ADDRESS;
        memmove(to, from, width);
      }
      return CUDA_SUCCESS;
    case MEMSET: {
      size_t size = op->set.count * op->set.width;
      char *to = fake_memory(op->set.address, size);
      if (!to) return CUDA_ERROR_ILLEGAL_ADDRESS;
      memcpy(to, &op->set.value, op->set.width);
      for (size_t filled = op->set.width; filled < size; filled *= 2)
        memcpy(to + filled, to, filled < size - filled ? filled : size - filled);
      return CUDA_SUCCESS;
    }
    case WAIT_VALUE:
    case WRITE_VALUE: {
      void *word = fake_memory(op->word.address, op->word.size);
      if (!word) return CUDA_ERROR_ILLEGAL_ADDRESS;
      if (op->kind == WAIT_VALUE) return CUDA_SUCCESS;
      if (op->word.size == sizeof(uint64_t))
        __atomic_store_n((uint64_t *)word, op->word.value, __ATOMIC_RELEASE);
      else
        __atomic_store_n((uint32_t *)word, op->word.value, __ATOMIC_RELEASE);
      return CUDA_SUCCESS;
    }
    default: return CUDA_SUCCESS;
  }
}

void start_thread(void *(*function)(void *), void *argument) {
  sigset_t all, old_mask;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old_mask);
  pthread_t thread;
  // pthread_create fails with EAGAIN while another thread is in exec, which ends this thread.
  for (int attempt_count = 0; pthread_create(&thread, NULL, function, argument); usleep(1000))
    if (++attempt_count == 5000) abort();
  pthread_detach(thread);
  pthread_sigmask(SIG_SETMASK, &old_mask, NULL);
}

// Runs on a separate thread, so that a blocking host function stalls only its stream.
static void *call_host(void *argument) {
  Stream *stream = argument;
  pthread_mutex_lock(&lock);
  Op op = *stream->head;
  CUresult status = sticky_error;
  pthread_mutex_unlock(&lock);
  if (op.host.callback)
    op.host.callback(op.host.stream, status, op.host.data);
  else if (!status)
    op.host.function(op.host.data);
  LOCK();
  stream->in_host_call = false;
  retire_op(stream);
  return NULL;
}

static void execute_head(Stream *stream) {
  Op *op = stream->head;
  if (op->kind == HOST_CALL) {
    stream->in_host_call = true;
    start_thread(call_host, stream);
    return;
  }
  if (op->kind == RECORD && op->event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    op->event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
  }
  if (!sticky_error) {
    is_op_running = true;
    running_context = stream->context;
    running_module = op->kind == LAUNCH ? op->launch.module : NULL;
    pthread_mutex_unlock(&lock);
    CUresult result = run(op);
    pthread_mutex_lock(&lock);
    is_op_running = false;
    if (result == CUDA_ERROR_NOT_READY) return;
    sticky_error = result;
    for (Unmapping *next; unmappings; unmappings = next) {
      next = unmappings->next;
      munmap(unmappings->host, unmappings->size);
      free(unmappings);
    }
  }
  retire_op(stream);
}

static void sleep_unlocked(unsigned microseconds) {
  pthread_mutex_unlock(&lock);
  usleep(microseconds);
  pthread_mutex_lock(&lock);
}

static bool is_executor_running;
static int active_context_count;

static void *run_executor(void *unused __attribute__((unused))) {
  pthread_mutex_lock(&lock);
  for (;;) {
    // Random delays, most often after an idle period, leave work queued while the host continues.
    bool was_idle = !busy_streams;
    while (!busy_streams && active_context_count) pthread_cond_wait(&state_changed, &lock);
    if (!busy_streams) break;
    if (rand_r(&seed) % (was_idle ? 2 : 16) == 0)
      sleep_unlocked(rand_r(&seed) % MAX_DELAY_MICROSECONDS);
    Stream *selected = NULL;
    int candidate_count = 0;
    for (Stream *s = busy_streams; s; s = s->next_busy)
      if (is_runnable(s) && rand_r(&seed) % ++candidate_count == 0) selected = s;
    if (selected)
      execute_head(selected);
    else
      sleep_unlocked(POLL_MICROSECONDS);  // another process may write the awaited word
  }
  is_executor_running = false;
  pthread_mutex_unlock(&lock);
  return NULL;
}

// Like the real driver's event thread, the executor runs while a context is active.
void set_context_active(Context *context, bool is_active) {
  active_context_count += is_active - context->active;
  context->active = is_active;
  pthread_cond_broadcast(&state_changed);
  if (is_executor_running || !active_context_count) return;
  is_executor_running = true;
  seed = get_setting("FAKE_SEED", 0);
  start_thread(run_executor, NULL);
}
