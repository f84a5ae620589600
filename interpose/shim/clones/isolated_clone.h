// A library clone that can be unloaded together with its heap, threads, descriptors, mappings and
// keys. Neither the driver nor a dead NCCL releases those by itself.
//
// The clone is loaded as a dependency of a copy of the forwarder library, with RTLD_DEEPBIND. Its
// symbols therefore bind to the forwarder (see imports.h), then to the shim, then to the C library.
// No other library's calls are affected, and the clone is not modified.
//
// A clone of NCCL depends on its driver's clone, its base. They hold pointers to each other's code,
// so they are unloaded by one dlclose, which runs all destructors before it unmaps anything.
#pragma once

#include "base/library_clone.h"

struct isolated_clone;

struct isolated_clone *load_isolated_clone(int original_fd, const char *name,
                                           struct isolated_clone *base,
                                           struct library_clone *library_clone);
void finish_clone_initialization(struct isolated_clone *clone);
void stop_dependent_clone(struct isolated_clone *clone);
const char *unload_isolated_clone(struct isolated_clone *base);
void trim_isolated_clone(struct isolated_clone *base);
