#include "recovery/failover.h"

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "core/collective_ops.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "core/state.h"
#include "core/step_state.h"
#include "graphs/capture.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/journal.h"
#include "memory/chunks.h"
#include "memory/pinned.h"
#include "memory/retained_log.h"
#include "objects/context.h"
#include "objects/export_tables.h"
#include "objects/functions.h"
#include "objects/streams.h"
#include "objects/user_objects.h"
#include "record/barrier.h"
#include "record/host_callbacks.h"
#include "recovery/replay.h"
#include "recovery/standby.h"

// Destroying and creating a context blocks other driver calls, so the retried step runs first.
#define STANDBY_REBUILD_DELAY_NS (250 * MILLISECOND)
enum { MAX_REPLAY_INTERRUPTIONS = 32 };

struct recovery {
  struct recovery_report report;
  struct replay_result replay_result;
  uint64_t phase_start_ns;
  unsigned replay_count;  // a peer may have resumed after each, and counted it as a recovery
  bool needs_new_memory;
  bool uses_retained_log;  // the supervisor is gone
  bool has_gpu_failed;     // false for CUDA_ERROR_CONTAINED, which a peer's GPU can cause
  char reason[REASON_BYTES];
};

static void end_phase(struct recovery *recovery, enum phase phase) {
  uint64_t time_ns = get_time_ns();
  recovery->report.phases_ns[phase] += time_ns - recovery->phase_start_ns;
  recovery->phase_start_ns = time_ns;
}

static CUresult refuse_recovery(struct recovery *recovery, const char *reason, CUresult error) {
  snprintf(recovery->reason, sizeof recovery->reason, error ? "%.200s (%s)" : "%.200s", reason,
           get_error_name(error));
  return error ?: CUDA_ERROR_ILLEGAL_STATE;
}

// Recreates the state that the program needs, but that the replay did not.
static CUresult migrate_program_state(struct instance *instance) {
  TRY(migrate_pinned_buffers(instance));
  TRY(migrate_user_objects(instance));
  for (struct object *object = deferred_objects.first; object; object = object->next)
    if (object->kind->create)
      TRY(object->kind->create(instance, object, &object->driver_handles[instance->slot]));
  TRY(instance->driver.cuStreamSynchronize(instance->stream));
  TRY(migrate_context(instance));
  TRY(migrate_context_storage(instance));
  TRY(configure_streams(instance));
  TRY(migrate_captures(instance));
  return configure_functions(instance, false);
}

static const char *get_replay_fault_reason(const struct recovery *recovery) {
  if (state == GAP) return state_reason;
  return recovery->replay_result.has_relocated
             ? "the fault repeats on replay, and device memory holds addresses of __device__ "
               "variables, which a recovery moves; pass them as kernel parameters, or allocate "
               "that data"
             : "the fault repeats on replay";
}

static CUresult wait_for_restore(struct recovery *recovery) {
  // The engine may have committed a barrier whose COMMIT_BARRIER command has not been handled yet.
  struct message message = {.kind = WAIT_FOR_RESTORE};
  if (!send_request(&message, NULL))
    return refuse_recovery(recovery, message.rejection.reason, CUDA_SUCCESS);
  commit_barrier(message.restored.barrier_id);
  check_callback_order();
  if (!is_journal_complete()) return refuse_recovery(recovery, state_reason, CUDA_SUCCESS);
  if (committed_barrier_id != message.restored.barrier_id)
    return refuse_recovery(recovery, "the log and the journal disagree", CUDA_SUCCESS);
  return CUDA_SUCCESS;
}

static CUresult restore_memory(struct recovery *recovery, struct instance *instance) {
  if (!recovery->uses_retained_log) return wait_for_restore(recovery);
  const char *failure_reason = restore_from_retained_log(instance);
  return failure_reason ? refuse_recovery(recovery, failure_reason, CUDA_SUCCESS) : CUDA_SUCCESS;
}

// The context of `instance` must be current.
static CUresult restore_and_replay(struct recovery *recovery, struct instance *instance,
                                   bool is_single_stepping) {
  CUresult result = configure_context(instance) ?: configure_functions(instance, true);
  end_phase(recovery, DRIVER);
  if (result) return refuse_recovery(recovery, "the new driver instance cannot be set up", result);

  TRY(restore_memory(recovery, instance));
  end_phase(recovery, MEMORY);
  const char *failure_reason = collective_ops.wait_for_ready_ranks(instance);
  end_phase(recovery, DRIVER);
  if (failure_reason) return refuse_recovery(recovery, failure_reason, CUDA_SUCCESS);

  recovery->replay_count++;
  recovery->replay_result = (struct replay_result){0};
  result = replay_journal(instance, is_single_stepping, &recovery->replay_result);
  end_phase(recovery, REPLAY);
  recovery->replay_result.refusal_reason =
      collective_ops.check_job_after_replay() ?: recovery->replay_result.refusal_reason;
  if (recovery->replay_result.refusal_reason)
    return refuse_recovery(recovery, recovery->replay_result.refusal_reason, CUDA_SUCCESS);
  if (is_sticky_error(result))
    return refuse_recovery(recovery, get_replay_fault_reason(recovery), result);
  if (result) return refuse_recovery(recovery, "the replay fails", result);

  result = migrate_program_state(instance);
  end_phase(recovery, DRIVER);
  // Checked again, because building graphs can take seconds.
  recovery->replay_result.refusal_reason = collective_ops.check_job_after_replay();
  if (recovery->replay_result.refusal_reason)
    return refuse_recovery(recovery, recovery->replay_result.refusal_reason, CUDA_SUCCESS);
  return result ? refuse_recovery(recovery, "the new driver instance cannot be set up", result)
                : result;
}

static CUresult attempt_recovery(struct recovery *recovery, bool is_single_stepping,
                                 struct instance **candidate) {
  const char *failure_reason = collective_ops.wait_for_fenced_ranks();
  end_phase(recovery, FENCE);
  if (failure_reason) return refuse_recovery(recovery, failure_reason, CUDA_SUCCESS);
  // The engine restores memory concurrently, unless the chunks must first be reallocated.
  if (!recovery->needs_new_memory) send_notification((struct message){.kind = START_RESTORE}, -1);
  struct instance *instance = NULL;
  CUresult result = take_standby(&instance);
  if (recovery->needs_new_memory && !result)
    send_notification((struct message){.kind = START_RESTORE}, -1);
  if (result) {
    refuse_recovery(recovery, "no new driver instance can be created", result);
  } else {
    instance->driver.cuCtxPushCurrent_v2(instance->context);
    result = restore_and_replay(recovery, instance, is_single_stepping);
    instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  }
  if (instance && result) fence_instance(instance);
  if (instance && result && !recovery->replay_result.has_hung)
    retire_instance(instance);  // a reset would wait for the kernel
  *candidate = instance;
  return result;
}

// Each dead instance that stays loaded keeps about 15 descriptors open.
enum { MIN_FREE_DESCRIPTORS = 128 };

static bool has_enough_descriptors(void) {
  long free_count = sysconf(_SC_OPEN_MAX);
  DIR *directory = opendir("/proc/self/fd");
  if (!directory) return false;
  while (readdir(directory)) free_count--;
  closedir(directory);
  return free_count >= MIN_FREE_DESCRIPTORS;
}

// A rank with a shorter replay resumes first. Its next fault ends this rank's replay, which says
// nothing about that replay's kernels.
static CUresult attempt_until_uninterrupted(struct recovery *recovery, bool is_single_stepping,
                                            struct instance **candidate) {
  for (unsigned count = 0;; count++) {
    CUresult result = attempt_recovery(recovery, is_single_stepping, candidate);
    bool is_interrupted = is_sticky_error(result) && *candidate && (*candidate)->is_fault_forced;
    if (!is_interrupted || count == MAX_REPLAY_INTERRUPTIONS) return result;
    if (has_enough_descriptors()) continue;
    recovery->replay_result.refusal_reason =
        "a peer's fault interrupted the replay, and too few file descriptors are left to repeat "
        "it; raise ulimit -n";
    return refuse_recovery(recovery, recovery->replay_result.refusal_reason, CUDA_SUCCESS);
  }
}

// If the replay faults too, it is repeated with a wait after each entry, to identify the kernel.
static CUresult attempt_with_diagnosis(struct recovery *recovery, struct instance **candidate) {
  CUresult result = attempt_until_uninterrupted(recovery, false, candidate);
  return is_sticky_error(result) ? attempt_until_uninterrupted(recovery, true, candidate) : result;
}

static void discard_memory(struct recovery *recovery) {
  recovery->needs_new_memory = true;
  fence_standby();
  discard_chunk_memory();
}

static void activate_instance(const struct recovery *recovery, struct instance *next) {
  migrate_handle_table(next);
  reset_barriers();
  recovery_count += collective_ops.is_rank() ? recovery->replay_count : 1;
  if (!step_retry_enabled) acknowledged_recovery_count = recovery_count;
  if (step_retry_enabled) delay_standby_rebuild(STANDBY_REBUILD_DELAY_NS);
  active_instance = next;
  release_migration_references(next);
}

static CUresult fail_over(struct recovery *recovery, struct instance *dead_instance) {
  if (!is_protecting()) return refuse_recovery(recovery, state_reason, CUDA_SUCCESS);
  if (has_exposed_capture())
    return refuse_recovery(recovery, "the program holds parts of an open capture", CUDA_SUCCESS);
  const char *failure_reason = collective_ops.report_rank_fault();
  if (failure_reason) return refuse_recovery(recovery, failure_reason, CUDA_SUCCESS);
  abandon_barrier();
  failure_reason = pause_standby_thread();  // it may still be creating the standby
  if (failure_reason) return refuse_recovery(recovery, failure_reason, CUDA_SUCCESS);
  end_phase(recovery, DRIVER);
  fence_instance(dead_instance);
  if (recovery->needs_new_memory && !collective_ops.request_spare_device(recovery->has_gpu_failed))
    select_spare_device();
  if (recovery->needs_new_memory) discard_memory(recovery);
  end_phase(recovery, FENCE);

  struct instance *next;
  CUresult result = attempt_with_diagnosis(recovery, &next);
  bool has_replay_failed =
      recovery->replay_result.refusal_reason || recovery->replay_result.failed_entry;
  bool needs_spare = result && !has_replay_failed && is_journal_complete();
  if (needs_spare && (failure_reason = collective_ops.request_spare_device(true))) {
    refuse_recovery(recovery, failure_reason, CUDA_SUCCESS);
  } else if (needs_spare && select_spare_device()) {
    discard_memory(recovery);
    result = attempt_with_diagnosis(recovery, &next);
  }
  if (!result) {
    activate_instance(recovery, next);
    retire_instance(dead_instance);
  } else {
    set_state(FINISHED, "a recovery was refused");
  }
  resume_standby_thread();
  return result;
}

// The fault is not journaled, so the replay does not repeat it.
void cause_fault(const char *call) {
  struct instance *instance = enter();
  CUresult result = launch_fault(instance, instance->stream)
                        ?: instance->driver.cuStreamSynchronize(instance->stream);
  leave(instance, result, call);
}

// Under the big lock.
void report_refusal(const char *reason, const char *kernel_name) {
  struct message message = {.kind = REFUSED};
  COPY_TEXT(message.refused.reason, reason);
  COPY_TEXT(message.refused.kernel, kernel_name);
  send_notification(message, -1);
  set_state(FINISHED, "a recovery was refused");
  // The program may exit on this error at once, so this waits until the supervisor has the
  // diagnosis.
  send_request(&(struct message){.kind = SYNC_ENGINE}, NULL);
}

void handle_fault(struct instance *dead_instance, CUresult error, const char *call) {
  struct recovery recovery = {.phase_start_ns = get_time_ns()};
  recovery.has_gpu_failed = dead_instance->has_lost_memory || error == CUDA_ERROR_ECC_UNCORRECTABLE;
  recovery.needs_new_memory = recovery.has_gpu_failed || error == CUDA_ERROR_CONTAINED;
  dead_instance->is_dead = true;
  struct message message = {.kind = FAULT, .fault.is_injected = dead_instance->is_fault_injected};
  COPY_TEXT(message.fault.error, get_error_name(error));
  COPY_TEXT(message.fault.call, call);
  send_notification(message, -1);
  if (fail_over(&recovery, dead_instance))
    return report_refusal(recovery.reason, get_entry_symbol(recovery.replay_result.failed_entry));
  recovery.report.replayed_count = recovery.replay_result.replayed_count;
  send_notification((struct message){.kind = RECOVERED, .recovered = recovery.report}, -1);
  if (!has_enough_descriptors())
    disable_protection("another recovery would use up the process's file descriptors");
}

// A suspension is the first half of a recovery onto fresh memory, with nothing to replay. The
// caller keeps the big lock until the second half has succeeded.
const char *suspend_to_log(void) {
  if (collective_ops.is_rank()) return "it is a rank of an NCCL job";
  if (!is_checkpoint_current()) return "its last checkpoint is not current";
  const char *failure_reason = retain_log();
  if (failure_reason) return failure_reason;
  if ((failure_reason = pause_standby_thread())) return release_retained_log(), failure_reason;
  struct instance *previous = active_instance;
  previous->is_dead = true;
  suspended_instance.slot = previous->slot;
  active_instance = &suspended_instance;
  set_state(SUSPENDED, "");
  wait_until_unused(previous);
  fence_instance(previous);
  fence_standby();
  discard_chunk_memory();
  retire_instance(previous);
  resume_standby_thread();
  wait_for_standby_thread();
  return NULL;
}

static const char *attempt_resume(bool uses_retained_log) {
  static struct recovery recovery;
  recovery =
      (struct recovery){.phase_start_ns = get_time_ns(), .uses_retained_log = uses_retained_log};
  struct instance *next;
  const char *failure_reason = pause_standby_thread();
  if (failure_reason) return failure_reason;
  discard_memory(&recovery);
  CUresult result = attempt_recovery(&recovery, false, &next);
  if (result) {
    discard_chunk_memory();
  } else {
    release_retained_log();
    activate_instance(&recovery, next);
    send_notification((struct message){.kind = RESUMED, .resumed = recovery.report}, -1);
    set_state(PROTECTED, "");
  }
  resume_standby_thread();
  return result ? recovery.reason : NULL;
}

const char *resume_from_log(CUdevice device) {
  return (device == NO_DEVICE ? NULL : select_device(device)) ?: attempt_resume(false);
}

// Nothing else can resume the program. Each failed attempt leaves an instance behind, so the
// interval between attempts doubles.
void resume_without_supervisor(void) {
  const char *failure_reason;
  for (unsigned seconds = 1; !is_exiting && (failure_reason = attempt_resume(true)); seconds *= 2) {
    dprintf(STDERR_FILENO,
            "concordia: process %d has lost its supervisor, and cannot resume: %s; the next "
            "attempt is in %u s\n",
            getpid(), failure_reason, seconds);
    sleep_ns(seconds * SECOND);
  }
}
