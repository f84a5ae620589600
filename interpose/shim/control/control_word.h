// The control word, which hooks read. Its address is compiled into them, so it is the same in every
// instance. Its memory is not shared: each instance starts with CONTROL_RUN. It is not a chunk, so
// it is not checkpointed, and it stays mapped when protection is disabled.
#pragma once

#include "core/instance.h"

void start_hooks(struct instance *instance);
