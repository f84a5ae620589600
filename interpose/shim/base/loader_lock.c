#include "base/loader_lock.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stddef.h>

#include "base/clock.h"
#include "base/thread.h"

#define PROBE_INTERVAL_NS (10 * MILLISECOND)

static _Atomic uint64_t probe_start_ns;  // 0 if no probe is running
static _Atomic uint64_t last_acquired_ns;

void wait_for_loader_lock(void) { dladdr(NULL, &(Dl_info){0}); }

static void *run_probe_thread(void *unused) {
  wait_for_loader_lock();
  last_acquired_ns = get_time_ns();
  sleep_ns(PROBE_INTERVAL_NS);
  probe_start_ns = 0;
  return unused;
}

// Call it repeatedly: the first call only starts the measurement. It never blocks.
bool is_loader_lock_held_for(uint64_t duration_ns) {
  uint64_t start_ns = 0;
  if (!atomic_compare_exchange_strong(&probe_start_ns, &start_ns, get_time_ns()))
    return get_time_ns() - start_ns >= duration_ns;
  if (!start_thread(run_probe_thread, NULL)) probe_start_ns = 0;
  return false;
}

// Whether another thread gets the lock within `timeout_ns`. It does not if the caller holds it.
bool is_loader_lock_available(uint64_t timeout_ns) {
  uint64_t start_ns = get_time_ns();
  WAIT_UNTIL(last_acquired_ns > start_ns || is_loader_lock_held_for(timeout_ns), timeout_ns,
             MILLISECOND / 10);
  return last_acquired_ns > start_ns;
}
