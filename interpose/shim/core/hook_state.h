// The state of hooks that hang detection reads. control/ sets it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "core/address_space.h"

#define CONTROL_WORD (ARENA + ARENA_BYTES - GRANULE)
enum { CONTROL_RUN = 0, CONTROL_PAUSE = 1, CONTROL_END = 2 };

extern bool is_control_word_on_all_devices;
extern _Atomic bool hooks_enabled;

#define CURRENTLY_PAUSED UINT64_MAX

extern _Atomic uint64_t last_resume_ns;  // the end of the last pause
