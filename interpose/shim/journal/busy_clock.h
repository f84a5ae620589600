// A clock that stops while the GPU is known to be idle. The replay's deadline uses it, so that the
// deadline depends on the journaled work and not on how long the program has been idle.
#pragma once

#include <stdint.h>

uint64_t get_busy_time_ns(void);
void *measure_idle_time(void *unused);
