// Times the ring from native code. tools/benchmark/session.py builds and calls it.
#include <time.h>

#include "jit_handlers/ring.h"

#define TIMEOUT_NS 2e9

static double get_time_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

// For each of `rounds` bursts of tasks: the nanoseconds until all were in the ring, and until all
// were done. Returns 0 if the worker timed out.
int time_bursts(struct ring *ring, unsigned slot, uint64_t argument, void (*wake)(void), int burst,
                int rounds, double *submitted_ns, double *done_ns) {
  for (int round = 0; round < rounds; round++) {
    const double start = get_time_ns();
    int asleep = 0;
    for (int i = 0; i < burst; i++) asleep |= ring_submit(ring, slot, argument) == RING_ASLEEP;
    submitted_ns[round] = get_time_ns() - start;
    if (asleep) wake();
    for (unsigned spins = 1; !ring_is_done(ring, ring->submitted); spins++)
      if (spins % 65536 == 0 && get_time_ns() - start > TIMEOUT_NS) return 0;
    done_ns[round] = get_time_ns() - start;
  }
  return 1;
}
