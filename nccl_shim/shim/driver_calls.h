// The driver calls of a tracked NCCL. They go to that copy's own instance. A few are observed on
// the way, to track its allocations and to detect transports that a recovery cannot rely on.
#pragma once

void *find_driver_function(const char *name, const void *caller);
