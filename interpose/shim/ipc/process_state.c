#include "ipc/process_state.h"

#include "ipc/message.h"

_Atomic enum state state = PROTECTED;
_Atomic bool is_exiting;
char state_reason[REASON_BYTES];
