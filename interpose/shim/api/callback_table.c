// Binds core/callbacks.h to the higher layers.

#include "api/startup.h"
#include "control/control_word.h"
#include "core/callbacks.h"
#include "journal/journal.h"
#include "memory/allocator.h"
#include "record/barrier.h"
#include "recovery/failover.h"
#include "recovery/standby.h"

static void on_protection_lost(void) {
  // Later work does not wait for the barrier, so a scan in progress would read partial results.
  abandon_barrier();
  wake_standby_thread();
}

const struct core_callbacks core_callbacks = {
    .handle_fault = handle_fault,
    .on_protection_lost = on_protection_lost,
    .on_object_added = wake_standby_thread,
    .on_object_removed = remove_from_standby,
    .open_gap = open_gap,
    .collect_memory = collect_spare_chunks,
    .start_hooks = start_hooks,
    .stop_threads = stop_threads,
    .destroy_stream = cuStreamDestroy_v2,
};
