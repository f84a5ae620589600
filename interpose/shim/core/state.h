// Changes of the protection state.
#pragma once

#include "base/driver.gen.h"
#include "ipc/message.h"

void set_state(enum state new_state, const char *reason);
CUresult disable_protection(const char *reason);
CUresult disable_protectionf(const char *format, ...) __attribute__((format(printf, 1, 2)));
