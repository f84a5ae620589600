// Starts protection, and handles a fork and the main thread's exit.
#pragma once

#include "core/instance.h"

void start_protection(struct instance *instance);
void stop_threads(void);
