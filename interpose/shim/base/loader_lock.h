// The dynamic loader's lock, which dlopen and dlclose hold while a library's constructors and
// destructors run. Those may call CUDA, and so wait for a thread of the shim that needs the lock:
// loading and initializing a driver instance takes it.
#pragma once

#include <stdbool.h>
#include <stdint.h>

void wait_for_loader_lock(void);
bool is_loader_lock_available(uint64_t timeout_ns);
bool is_loader_lock_held_for(uint64_t duration_ns);
