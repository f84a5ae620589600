// The ids of the last barrier that was inserted, and of the last that became a checkpoint.
#pragma once

#include <stdint.h>

// Both change under the big lock. The command thread also polls them without it.
extern uint64_t last_barrier_id;
extern _Atomic uint64_t committed_barrier_id;
