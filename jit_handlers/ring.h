// Submitting to the worker from C or C++. One thread at a time may submit to a ring.
#pragma once

#include <stdint.h>

#include "layout.h"

enum submission {
  RING_TAKEN,   // a resident worker will run it
  RING_ASLEEP,  // it is in the ring, and runs once Worker.wake() has been called
  RING_FULL,    // nothing was submitted
};

// The task's ticket is ring->submitted afterwards. `argument` must be below 2^56.
static inline enum submission ring_submit(struct ring *ring, unsigned slot, uint64_t argument) {
  const uint64_t number = ring->submitted, tag = (number / RING_TASKS % 2 + 1) << TAG_SHIFT;
  // The GPU keeps writing `completed`, so reading it each time would miss the cache each time.
  if (number - ring->seen_completed >= RING_TASKS) {
    ring->seen_completed = __atomic_load_n(&ring->completed, __ATOMIC_ACQUIRE);
    if (number - ring->seen_completed >= RING_TASKS) return RING_FULL;
  }
  struct task *task = &ring->tasks[number % RING_TASKS];
  const uint64_t function = __atomic_load_n(&ring->operators[slot], __ATOMIC_RELAXED);
  __atomic_store_n(&task->argument, tag | argument, __ATOMIC_RELEASE);
  __atomic_store_n(&task->function, tag | function, __ATOMIC_RELEASE);
  // An exiting worker clears `resident`, then reads `submitted`: one side sees the other's store.
  __atomic_store_n(&ring->submitted, number + 1, __ATOMIC_SEQ_CST);
  return __atomic_load_n(&ring->resident, __ATOMIC_SEQ_CST) ? RING_TAKEN : RING_ASLEEP;
}

static inline int ring_is_done(const struct ring *ring, uint64_t ticket) {
  return __atomic_load_n(&ring->completed, __ATOMIC_ACQUIRE) >= ticket;
}
