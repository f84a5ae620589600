#include "journal/parallel_copy.h"

#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/macros.h"
#include "base/thread.h"

#define PART_BYTES (512 * KIB)
#define MIN_BYTES_PER_THREAD (2 * MIB)  // copying them takes several times as long as a wakeup
enum { MAX_THREADS = 8 };               // including the caller

// A thread reads the first three fields only after it has claimed a part, and the next copy starts
// only after every part has finished. So a worker may wake up late, or never.
static struct {
  char *destination;
  const char *source;
  size_t size;
  _Atomic size_t unclaimed_count, unfinished_count;
} current_copy;

static sem_t copy_started, copy_finished;

// Uses non-temporal stores, which evict none of the program's data. `memcpy` does so only for sizes
// far above PART_BYTES.
static void copy_part(char *destination, const char *source, size_t size) {
  size_t offset = 0;
#ifdef __SSE2__
  offset = MIN(size, -(uintptr_t)destination % sizeof(__m128i));
  memcpy(destination, source, offset);
  for (; offset + sizeof(__m128i) <= size; offset += sizeof(__m128i))
    _mm_stream_si128((void *)(destination + offset),
                     _mm_loadu_si128((const void *)(source + offset)));
  _mm_sfence();
#endif
  memcpy(destination + offset, source + offset, size - offset);
}

static void copy_unclaimed_parts(void) {
  for (size_t count; (count = current_copy.unclaimed_count);) {
    if (!atomic_compare_exchange_weak(&current_copy.unclaimed_count, &count, count - 1)) continue;
    size_t offset = (count - 1) * PART_BYTES;
    copy_part(current_copy.destination + offset, current_copy.source + offset,
              MIN(PART_BYTES, current_copy.size - offset));
    if (!--current_copy.unfinished_count) sem_post(&copy_finished);
  }
}

static void *run_copy_worker(void *unused) {
  for (;;)
    if (!sem_wait(&copy_started)) copy_unclaimed_parts();
  return unused;
}

// Returns how many workers a copy of `size` bytes gets. They start on demand, and inherit the
// caller's CPU affinity.
static size_t start_workers(size_t size) {
  static size_t started_count;
  cpu_set_t cpus;
  size_t cpu_count = sched_getaffinity(0, sizeof cpus, &cpus) ? 1 : CPU_COUNT(&cpus);
  size_t needed_count = MIN(MIN(cpu_count, MAX_THREADS), size / MIN_BYTES_PER_THREAD) - 1;
  if (!started_count) sem_init(&copy_started, 0, 0), sem_init(&copy_finished, 0, 0);
  while (started_count < needed_count && start_thread(run_copy_worker, NULL)) started_count++;
  return MIN(started_count, needed_count);
}

// Under the big lock. Equivalent to `memmove`; overlapping buffers get only the calling thread.
void copy_in_parallel(char *destination, const char *source, size_t size) {
  bool is_overlapping = destination < source + size && source < destination + size;
  size_t worker_count = size < 2 * MIN_BYTES_PER_THREAD || is_overlapping ? 0 : start_workers(size);
  if (!worker_count) return (void)memmove(destination, source, size);
  current_copy.destination = destination, current_copy.source = source, current_copy.size = size;
  size_t part_count = round_up(size, PART_BYTES) / PART_BYTES;
  current_copy.unfinished_count = part_count;
  current_copy.unclaimed_count = part_count;
  while (worker_count--) sem_post(&copy_started);
  copy_unclaimed_parts();
  while (sem_wait(&copy_finished)) continue;  // a signal handler has run
}
