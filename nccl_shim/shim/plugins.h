// NCCL's plugins. All copies of NCCL would share one loaded plugin, whose state is global and whose
// driver calls reach the active instance, even for a standby communicator's memory.
#pragma once

#include <stdbool.h>

extern _Atomic bool is_plugin_loaded;

void check_plugin_symbol(const char *name);
