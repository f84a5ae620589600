// Unloads dead instances, under `shim_config.unload_drivers`. One is first queued, which makes all
// calls to it fail. It is unloaded later, when any thread that raced with that has left it.
#pragma once

#include <stdbool.h>

#include "core/instance.h"

extern _Atomic bool is_unloading;

void queue_unload(struct instance *instance);
void unload_queued_instances(bool should_skip_newest);
