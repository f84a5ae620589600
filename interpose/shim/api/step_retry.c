#include "api/step_retry.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "memory/allocator.h"
#include "memory/pinned.h"
#include "objects/variables.h"
#include "objects/vmm.h"
#include "record/hang_detection.h"
#include "recovery/failover.h"
#include "recovery/standby.h"

#define BASELINE_PROGRESS_TIMEOUT_NS (30 * SECOND)
#define BASELINE_TIMEOUT_NS (300 * SECOND)  // rounds that a peer declines look like progress

enum step_status { FAULT_PENDING = 1, BASELINE_STALE = 2, PROTECTION_ENDED = 4, LOG_FULL = 8 };
static char unsupported_reason[REASON_BYTES];

// Under the big lock. Sends nothing before the handshake, when `shared_page` is NULL.
void send_level_notification(void) {
  if (!shared_page || (!step_retry_enabled && !*unsupported_reason)) return;
  struct message message = {.kind = LEVEL_CHANGED,
                            .level_changed.is_step_retry = step_retry_enabled};
  COPY_TEXT(message.level_changed.reason, unsupported_reason);
  send_notification(message, -1);
}

// Call before the process allocates pinned memory, so that the standby registers all of it.
EXPORT void concordia_enable_step_retry(void) {
  lock();
  step_retry_enabled = true;
  *unsupported_reason = 0;
  open_gap("the serving engine is starting");
  send_level_notification();
  unlock();
}

// The process gets exact replay, from its next checkpoint on.
EXPORT void concordia_disable_step_retry(const char *reason) {
  lock();
  COPY_TEXT(unsupported_reason, reason);
  if (atomic_exchange(&step_retry_enabled, false)) {
    open_gap("it is changing to exact replay");
    unregister_pinned_from_standby();
  }
  send_level_notification();
  unlock();
}

// Returns a mask of `enum step_status`. It waits for a recovery that is under way.
EXPORT unsigned concordia_get_step_status(void) {
  lock();
  unsigned status = recovery_count != acknowledged_recovery_count ? FAULT_PENDING : 0;
  if (!is_protecting() || !step_retry_enabled) {
    status |= PROTECTION_ENDED;
  } else if (state == GAP || journal.size) {
    status |= BASELINE_STALE;
    if (shared_page && shared_page->journal.is_log_full) status |= LOG_FULL;
  }
  unlock();
  return status;
}

// Whether a fault would now have to wait for the rebuild of the standby. It never blocks.
EXPORT bool concordia_is_standby_pending(void) { return is_standby_pending; }

// A worker waits for a step's output in a second thread, which the hang timeout must cover too.
static unsigned set_in_step(bool is_in_step) {
  static unsigned step_thread_count;
  lock();
  step_thread_count += is_in_step - thread.in_step;
  thread.in_step = is_in_step;
  set_step_timer(step_thread_count);
  unsigned status = concordia_get_step_status();
  unlock();
  return status;
}

EXPORT unsigned concordia_begin_step(void) { return set_in_step(step_retry_enabled); }
EXPORT unsigned concordia_end_step(void) { return set_in_step(false); }

// The adapter has discarded its steps, so work runs again. Returns the number of recoveries, which
// must be equal in all ranks of a job before any of them starts a step.
EXPORT uint64_t concordia_acknowledge_faults(void) {
  lock();
  uint64_t count = acknowledged_recovery_count = recovery_count;
  unlock();
  return count;
}

EXPORT void concordia_report_retry(uint64_t duration_ns, uint64_t request_count,
                                   uint64_t damaged_block_count) {
  send_notification((struct message){.kind = RETRIED,
                                     .retried = {duration_ns, request_count, damaged_block_count}},
                    -1);
}

EXPORT void concordia_refuse_retry(const char *reason) {
  lock();
  report_refusal(reason, "");
  unlock();
}

// Causes a real fault, so that corrupted memory is repaired by the one recovery path. The fault's
// event has `cause` as its call.
EXPORT void concordia_start_repair(const char *cause) { cause_fault(cause); }

// The gap lasts until the next baseline.
EXPORT void concordia_open_gap(const char *reason) {
  lock();
  open_gap(reason);
  unlock();
}

// All device memory that the program has allocated and not freed.
EXPORT uint64_t concordia_get_allocated_bytes(void) {
  lock();
  uint64_t allocated_bytes = get_allocated_bytes() - get_variable_shadow_bytes();
  unlock();
  return allocated_bytes;
}

// `macros` is a JSON object. Returns a descriptor of the cubin, or -1 with `error` filled in.
EXPORT int concordia_compile_kv_handler(const char *macros, char error[static REASON_BYTES]) {
  struct message message = {.kind = COMPILE_KV_HANDLER};
  COPY_TEXT(message.compile_kv_handler.macros_json, macros);
  int fd = -1;
  if (!send_request(&message, &fd)) copy_text(error, REASON_BYTES, message.rejection.reason);
  return fd;
}

// Under the big lock. Translates `excluded` to chunk addresses, which the supervisor uses.
static bool request_baseline(const struct address_range *excluded, size_t range_count) {
  int fd = memfd_create("concordia-excluded-ranges", MFD_CLOEXEC);
  bool is_written = fd >= 0;
  for (size_t i = 0; is_written && i < range_count; i++)
    is_written = write_chunk_ranges(fd, excluded[i]);
  if (is_written) send_notification((struct message){.kind = SAVE_BASELINE}, fd);
  if (fd >= 0) close(fd);
  return is_written;
}

// Checkpoints all device memory that exists now, except `excluded`, and waits for the commit. Call
// it between steps. Returns false if a fault came first, a log is full, or the supervisor made no
// progress.
EXPORT bool concordia_save_baseline(const struct address_range *excluded, size_t range_count) {
  lock();
  uint64_t previous_barrier_id = last_barrier_id, last_progress = 0, deadline_ns = 0;
  baseline_requested = !(concordia_get_step_status() & (FAULT_PENDING | PROTECTION_ENDED)) &&
                       request_baseline(excluded, range_count);
  uint64_t start_ns = get_time_ns();
  struct stop_timer timer = {0};
  while (baseline_requested && committed_barrier_id <= previous_barrier_id) {
    uint64_t progress =
        last_barrier_id << 32 | shared_page->slots[last_barrier_id % BARRIER_SLOTS].progress;
    if (progress != last_progress || !deadline_ns)
      deadline_ns = get_time_ns() + BASELINE_PROGRESS_TIMEOUT_NS;
    last_progress = progress;
    unlock();
    sleep_ns(MILLISECOND / 4);
    lock();
    if (has_supervisor_timed_out(&timer)) disable_protection("the supervisor is gone");
    if (concordia_get_step_status() & (FAULT_PENDING | PROTECTION_ENDED) ||
        get_time_ns() > deadline_ns || get_time_ns() - start_ns > BASELINE_TIMEOUT_NS)
      break;
  }
  baseline_requested = false;
  bool is_saved = committed_barrier_id > previous_barrier_id;
  unlock();
  return is_saved;
}
