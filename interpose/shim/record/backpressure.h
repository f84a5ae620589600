// Delays the program's next submission until a checkpoint has closed a gap, or has freed space in a
// nearly full journal. New work then never runs unprotected. The supervisor bounds the cost.
#pragma once

#include <stdbool.h>

#include "core/instance.h"

bool is_checkpoint_awaited(void);
void wait_for_checkpoint(struct instance *instance, bool (*is_barrier_allowed)(void),
                         const _Atomic bool *is_barrier_overdue);
