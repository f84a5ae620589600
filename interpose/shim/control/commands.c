#include "control/commands.h"

#include <unistd.h>

#include "control/health_probe.h"
#include "core/collective_ops.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "graphs/capture.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/callback_order.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "journal/snapshot_memory.h"
#include "memory/allocator.h"
#include "objects/context.h"
#include "objects/pools.h"
#include "objects/variables.h"
#include "record/barrier.h"
#include "record/hang_detection.h"
#include "record/host_callbacks.h"
#include "recovery/failover.h"

enum { FAULT_POLL_INTERVAL_MS = 50, RANK_FAULT_POLL_INTERVAL_MS = 10 };

static void send_command_result(const char *failure_reason) {
  send_notification(create_command_result(failure_reason), -1);
}

static const char *get_unrecoverable_reason(void) {
  if (state != PROTECTED) return state_reason;
  return has_exposed_capture() ? "it is capturing a graph" : NULL;
}

// The big lock is held until the fault shows, so that no gap can open in between and make it
// unrecoverable.
static void inject_fault(bool loses_memory) {
  const char *failure_reason = get_unrecoverable_reason();
  send_command_result(failure_reason);
  if (failure_reason) return;
  active_instance->is_fault_injected = true;
  active_instance->has_lost_memory = loses_memory;
  cause_fault("an injected fault");
}

static void collect_garbage(void) {
  collect_pool_blocks(active_instance, 0);
  collect_spare_chunks(active_instance);
  collect_recordings();
  collect_callbacks();
}

static void handle_insert_barrier(const struct message *command) {
  insert_barrier(command->insert_barrier.barrier_id, command->insert_barrier.round_id);
  if (!is_checkpoint_current() || open_capture_count) return;
  free_unused_segments(active_instance);  // the program is idle
  trim_journal();
}

// `reason` replaces that of an earlier hole, because this gap may last.
static void handle_open_gap(const char *reason) {
  if (state != PROTECTED && state != GAP) return;
  open_gap(reason);
  set_state(GAP, reason);
  collect_spare_chunks(active_instance);
  trim_journal();
}

static bool is_holding_lock;  // the big lock, from HOLD until RESUME

static void hold_program(void) {
  send_command_result(is_holding_lock ? "it is suspended already" : NULL);
  if (!is_holding_lock) lock();
  is_holding_lock = true;
}

static void release_program(void) {
  if (is_holding_lock) unlock();
  is_holding_lock = false;
}

static void resume_program(CUdevice device) {
  const char *failure_reason = state == SUSPENDED ? resume_from_log(device) : NULL;
  send_command_result(failure_reason);
  if (!failure_reason) release_program();
}

static void execute_command(const struct message *command, int fd) {
  if (state == SUSPENDED && command->kind == INSERT_BARRIER)
    return decline_barrier(command->insert_barrier.barrier_id, true);
  if (state == SUSPENDED && command->kind >= INJECT && command->kind != RESUME)
    return send_command_result("it is suspended");
  if (state != SUSPENDED) wait_for_recovery();
  check_callback_order();
  switch (command->kind) {
    case INSERT_BARRIER: return handle_insert_barrier(command);
    case COMMIT_BARRIER:
      commit_barrier(command->commit_barrier.barrier_id);
      collect_garbage();
      return report_barrier_pause(command->commit_barrier.barrier_id);
    case TIME_BARRIER: return report_barrier_pause(command->time_barrier.barrier_id);
    case TRACK_VARIABLES: return handle_track_variables(command, fd);
    case DISABLE_PROTECTION: return (void)disable_protection(command->disable_protection.reason);
    case OPEN_GAP: return handle_open_gap(command->open_gap.reason);
    case REJECT_BASELINE: return (void)(baseline_requested = false);
    case PROBE_GPU: return run_health_probe();
    case INJECT: return inject_fault(command->inject.loses_memory);
    case HOLD: return hold_program();
    case SUSPEND: return send_command_result(get_unrecoverable_reason() ?: suspend_to_log());
    case RESUME: return resume_program(command->resume.device);
  }
}

static bool is_step_retry_rank(void) { return step_retry_enabled && collective_ops.is_rank(); }

// A program makes no driver call that would return the fault while it waits for a callback, for a
// supervisor that is waiting for a barrier, or for a peer whose kernel is waiting for its own.
static void poll_for_fault(void) {
  if (!pending_callback_count && last_barrier_id == committed_barrier_id && !is_step_retry_rank())
    return;
  lock_with_hang_timer();
  if (!is_exiting && is_protecting() && state != SUSPENDED) {
    struct instance *instance = enter();
    leave(instance, instance->driver.cuStreamQuery(instance->stream),
          "work that the program was not waiting for");
  }
  unlock();
}

static void wait_for_command(void) {
  while (is_protecting() && !poll_for_command(is_step_retry_rank() ? RANK_FAULT_POLL_INTERVAL_MS
                                                                   : FAULT_POLL_INTERVAL_MS))
    poll_for_fault();
  if (state != UNPROTECTED) return;
  lock();
  trim_journal();
  unlock();
}

void *run_command_thread(void *unused) {
  // Relaxed, so that this thread's queries cannot invalidate the program's captures.
  exchange_capture_mode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
  set_current_context(primary_context.virtual_handle);
  for (;;) {
    wait_for_command();
    struct message command;
    int fd;
    if (!receive_command(&command, &fd)) break;
    if (command.kind == INSERT_BARRIER) record_barrier_request(command.insert_barrier.barrier_id);
    lock_with_hang_timer();
    if (!is_exiting) execute_command(&command, fd);
    if (!is_protecting()) release_program();
    unlock();
    if (fd >= 0) close(fd);
  }
  if (state == SUSPENDED) resume_without_supervisor();
  if (!is_exiting) disable_protection("the supervisor is gone");
  release_program();
  return unused;
}
