// A suspended program's memory exists only in the log. The process holds the log's descriptor for
// that time, so that it can restore its memory without the supervisor and the engine.
#pragma once

#include "core/instance.h"

// Both return a failure reason, or NULL. The last checkpoint must be current.
const char *retain_log(void);
const char *restore_from_retained_log(struct instance *instance);
void release_retained_log(void);
