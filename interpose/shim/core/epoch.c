#include "core/epoch.h"

uint64_t last_barrier_id;
_Atomic uint64_t committed_barrier_id;
