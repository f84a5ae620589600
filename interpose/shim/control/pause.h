// Pausing: kernels stop at their hooks, and the big lock keeps the program from queueing more.
//
// A program's thread may wait for a paused kernel while it holds any lock, the shim's or the
// driver's. So the write of CONTROL_RUN is queued with that of CONTROL_PAUSE, behind a wait on
// `shared_page->ended_pause_count`, and resuming needs no driver call.
#pragma once

#include <stdbool.h>

bool start_pause_thread(void);
void reset_pause_after_fork(void);
