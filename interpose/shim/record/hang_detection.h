// A hang shows as a barrier that does not arrive, a step that does not end, or a blocked launch
// that keeps the big lock. If `hang_timeout_ns` is set, the shim forces a fault, and a normal
// recovery follows. If the hung kernel leaves no SM free for the fault kernel, only its hooks can
// end it.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"

CUresult init_hang_detection(struct instance *instance);
void set_barrier_timer(bool is_running);
void set_step_timer(bool is_running);
void lock_with_hang_timer(void);
void reset_hang_timers(void);
void check_for_hang(bool is_barrier_blocking);
void *abort_hung_work(void *argument);
