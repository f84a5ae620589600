// Step retry: a serving engine's adapter repeats the steps that a fault interrupted, so their work
// is not journaled. The only checkpoint is the baseline, which the adapter takes between steps and
// which leaves out the KV pool. Work outside steps is journaled and replayed as usual.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "core/dispatch.h"

extern _Atomic bool step_retry_enabled;
extern _Atomic uint64_t recovery_count;
extern uint64_t acknowledged_recovery_count;  // under the big lock, like the next
extern bool baseline_requested;

// After a recovery, the rest of a step would run on memory that was rolled back to the baseline.
static inline bool is_step_discarded(void) {
  return thread.in_step && recovery_count != acknowledged_recovery_count;
}
