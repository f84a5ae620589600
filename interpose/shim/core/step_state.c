#include "core/step_state.h"

_Atomic bool step_retry_enabled;
_Atomic uint64_t recovery_count;
uint64_t acknowledged_recovery_count;
bool baseline_requested;
