// The protection state that is reported to the supervisor. Change it with `set_state`.
#pragma once

#include <stdbool.h>

#include "ipc/message.h"

extern _Atomic enum state state;
extern _Atomic bool is_exiting;
extern char state_reason[REASON_BYTES];

static inline bool is_protecting(void) { return state < UNPROTECTED; }
