// Starts the shim's own threads, detached and with all signals blocked.
#pragma once

#include <stdbool.h>

bool start_thread(void *(*run)(void *), void *argument);
