#include "api/memory_pressure.h"

#include "base/clock.h"
#include "base/macros.h"
#include "core/collective_ops.h"
#include "core/dispatch.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/journal.h"
#include "memory/allocator.h"
#include "objects/deferred_free.h"
#include "objects/pass.gen.h"
#include "objects/pools.h"
#include "record/barrier.h"
#include "recovery/standby.h"

// Approximate size of the engine's context, the standby's context and the staging buffer.
// Fingerprints and the log's page tables add under 1% of the GPU's memory.
#define PROTECTION_OVERHEAD_BYTES (1536 * MIB)

// Waits until the engine and the standby have finished their pending allocations and frees.
void wait_until_memory_stable(void) {
  if (!shared_page) return;
  wait_for_standby_thread();
  collective_ops.wait_for_standby_comms();
  host_wait_start_ns = get_time_ns();
  send_request(&(struct message){.kind = SYNC_ENGINE}, NULL);
  host_wait_start_ns = 0;
}

// Between closing a dead instance and opening the next standby, their memory appears free. An
// allocation of `size` bytes that could use that memory waits for the standby.
void wait_for_standby_memory(size_t size) {
  size_t available, total;
  if (step_retry_enabled && recovery_count &&
      !FORWARD(pass_cuMemGetInfo_v2(instance, &available, &total)) &&
      available < size + PROTECTION_OVERHEAD_BYTES)
    wait_for_standby_thread();
}

// Returns whether to retry the allocation. After the first failure (`failure_count` is 0), it
// releases memory that the program has freed. After the second, it disables protection if `size`
// would then fit: an allocation that succeeds without the shim must succeed with it.
bool reclaim_memory(size_t size, int failure_count) {
  if (!shared_page || failure_count > 1) return false;
  size_t available, total;
  if (FORWARD(pass_cuMemGetInfo_v2(instance, &available, &total)) || size > total) return false;
  if (failure_count == 0) {
    run_deferred_frees();
    drain_pools();
    lock();
    if (get_spare_bytes()) open_gap("device memory is low");
    collect_spare_chunks(active_instance);
    unlock();
  } else {
    size_t overhead_bytes =
        PROTECTION_OVERHEAD_BYTES + total / 100 + collective_ops.get_max_standby_comm_bytes();
    if (!is_protecting() || size > available + overhead_bytes) return false;
    disable_protection("the program needs the GPU memory that protection takes");
  }
  wait_until_memory_stable();
  return true;
}
