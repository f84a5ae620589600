// The monotonic clock, in nanoseconds.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MILLISECOND ((uint64_t)1000000)
#define SECOND (1000 * MILLISECOND)
#define NO_TIMEOUT (UINT64_MAX / 2)

uint64_t get_time_ns(void);
void sleep_ns(uint64_t duration_ns);

// Evaluates `condition` every `interval_ns`, and yields whether it was true within `timeout_ns`.
#define WAIT_UNTIL(condition, timeout_ns, interval_ns)            \
  ({                                                              \
    bool is_met;                                                  \
    for (uint64_t deadline_ns = get_time_ns() + (timeout_ns);     \
         !(is_met = (condition)) && get_time_ns() < deadline_ns;) \
      sleep_ns(interval_ns);                                      \
    is_met;                                                       \
  })
