#include "core/hook_state.h"

bool is_control_word_on_all_devices;
_Atomic bool hooks_enabled;

_Atomic uint64_t last_resume_ns;
