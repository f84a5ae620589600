// Collectives, sends and receives. A group is deferred until ncclGroupEnd, and is then one entry of
// the journal, so no recovery can start in the middle of it.
#pragma once

#include <stdbool.h>

bool forward_open_group(void);
