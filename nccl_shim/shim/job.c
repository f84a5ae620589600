#include "job.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/driver.gen.h"
#include "base/thread.h"
#include "comms.h"
#include "coordinator_client.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "counters.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "library.h"
#include "messages.h"
#include "record/abort_kernels.h"
#include "standby_communicators.h"

enum { POLL_INTERVAL_MS = 100 };
#define RENDEZVOUS_TIMEOUT_NS (150 * SECOND)  // longer than the coordinator's timeout
#define DRAIN_TIMEOUT_NS (100 * MILLISECOND)
#define ABORT_TIMEOUT_NS (500 * MILLISECOND)
#define FAULT_TIMEOUT_NS (5 * SECOND)

static char disable_reason[256] = "the supervisor is gone";
static _Atomic uint64_t proceed_count;
static _Atomic enum { UNDECIDED, GRANTED, DENIED } spare_decision;
static struct instance *_Atomic candidate_instance;
static struct instance *_Atomic replaying_instance;  // peers may be waiting for its kernels
static struct instance *_Atomic faulted_instance;

// A rank whose peer has failed may be waiting in a kernel. ncclCommAbort would end that kernel as
// if it had succeeded, so the rank is given a fault instead, and recovers normally.
static void *force_rank_fault(void *argument) {
  struct instance *instance = argument;
  instance->is_fault_forced = true;
  instance->direct_call_count++;
  CUresult error = instance->is_dead ? CUDA_SUCCESS : force_fault(instance);
  instance->direct_call_count--;
  faulted_instance = instance;
  if (!is_sticky_error(error)) return NULL;
  lock();
  if (instance == active_instance) leave(enter(), error, "a fault forced for the job's recovery");
  unlock();
  return NULL;
}

static void *disable_rank_protection(void *unused) {
  struct instance *replaying = replaying_instance;
  if (replaying && replaying != active_instance) {
    // The fault comes first: an aborted kernel would send invalid data to a peer that has resumed.
    start_thread(force_rank_fault, replaying);
    WAIT_UNTIL(faulted_instance == replaying, FAULT_TIMEOUT_NS, RANK_POLL_NS);
    abort_comms(get_or_load_nccl(replaying));
  }
  disable_protection(disable_reason);
  return unused;
}

static void disable_job_recovery(const char *reason) {
  if (is_job_recovery_disabled) return;
  if (reason) snprintf(disable_reason, sizeof disable_reason, "%s", reason);
  is_job_recovery_disabled = true;
  end_quiesce();
  if (!is_exiting) start_thread(disable_rank_protection, NULL);
}

static void *synchronize_context(void *is_done) {
  struct instance *instance = active_instance;
  instance->direct_call_count++;
  instance->driver.cuCtxPushCurrent_v2(instance->context);
  if (!open_capture_count) instance->driver.cuCtxSynchronize();
  instance->direct_call_count--;
  *(_Atomic bool *)is_done = true;
  return NULL;
}

// If work is waiting for a failed member, ncclCommGetAsyncError first returns NCCL_REMOTE_ERROR. If
// the program does not abort within ABORT_TIMEOUT_NS, the rank is given a fault.
static void *unblock_comm(void *argument) {
  struct comm *comm = argument;
  if (comm->needed_until <= committed_barrier_id ||
      !start_thread(synchronize_context, &comm->is_drained))
    return NULL;
  if (WAIT_UNTIL(comm->is_drained, DRAIN_TIMEOUT_NS, RANK_POLL_NS)) return NULL;
  comm->is_stuck = true;
  if (!WAIT_UNTIL(comm->is_drained || comm->has_left || is_exiting, ABORT_TIMEOUT_NS, RANK_POLL_NS))
    return force_rank_fault(active_instance);
  comm->is_stuck = !comm->is_drained;  // if it drained, the work was only slow
  return NULL;
}

static void handle_rank_message(const struct rank_message *message, size_t count) {
  struct comm *comm = find_comm_by_key(message->comm_key);
  switch (message->kind) {
    case QUIESCE: return start_quiesce(message, count);
    case ALL_JOINED: return (void)(comm && (comm->has_all_members = true));
    case END_ROUND: return end_quiesce();
    case FORCE_FAULT:
      return (void)start_thread(force_rank_fault, replaying_instance ?: active_instance);
    case PROCEED:
      if (candidate_instance) replaying_instance = candidate_instance;
      return (void)proceed_count++;
    case SPARE_DECIDED:
      return (void)(spare_decision = message->spare_decided.is_granted ? GRANTED : DENIED);
    case BUILD_STANDBY:
    case CONNECT_PEERS:
    case ABORT_STANDBY:
    case REBUILD_STANDBY: return enqueue_builder_task(message);
    case DISABLE_RECOVERY: return disable_job_recovery(message->disable_recovery.reason);
    case MEMBER_FAILED:
      if (!comm || comm->has_left || !has_member(comm, message->member_failed.rank)) return;
      comm->is_member_failed[message->member_failed.rank] = true;
      if (!atomic_exchange(&comm->has_failed_member, true)) start_thread(unblock_comm, comm);
  }
}

// An error is reported on the second poll that sees it, so that MEMBER_FAILED for a dead peer
// arrives first.
static void poll_for_comm_errors(void) {
  static uint64_t last_poll_ns;
  static bool had_error;
  if (get_time_ns() - last_poll_ns < POLL_INTERVAL_MS * MILLISECOND) return;
  last_poll_ns = get_time_ns();
  bool has_error = has_recoverable_comm_error();
  if (has_error && had_error) send_rank_message((struct rank_message){.kind = ERROR_DETECTED});
  had_error = has_error && !had_error;
}

static void *listen_to_coordinator(void *unused) {
  static union rank_message_buffer received;
  for (struct stop_timer timer = {0};; poll_for_comm_errors()) {
    if (has_supervisor_timed_out(&timer)) return disable_job_recovery(NULL), unused;
    if (!poll_for_rank_message(POLL_INTERVAL_MS)) continue;
    size_t count;
    if (!receive_rank_message(&received, &count)) return disable_job_recovery(NULL), unused;
    handle_rank_message(&received.message, count);
  }
}

static void reset_rank_after_fork(void) {
  reset_coordinator_client_after_fork();
  comms = NULL;
}

static bool is_started;

static void init_rank(void) {
  if (!connect_to_coordinator()) return;
  pthread_atfork(NULL, NULL, reset_rank_after_fork);
  is_started = start_thread(listen_to_coordinator, NULL) && start_comm_builder();
}

bool start_rank(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, init_rank);
  return is_started;
}

// The steps of a recovery follow. Each but `is_rank` returns a failure reason, or NULL.

bool is_rank(void) { return comms || changing_comm_count; }

static const char *get_unrecoverable_reason(void) {
  if (is_job_recovery_disabled) return disable_reason;
  return changing_comm_count ? "a communicator is being created or destroyed" : NULL;
}

static const char *wait_for_all_ranks(enum rank_message_kind kind) {
  uint64_t previous_proceed_count = proceed_count;
  if (get_unrecoverable_reason()) return get_unrecoverable_reason();
  send_rank_message((struct rank_message){.kind = kind});
  bool has_reply = WAIT_UNTIL(proceed_count != previous_proceed_count || is_job_recovery_disabled,
                              RENDEZVOUS_TIMEOUT_NS, RANK_POLL_NS);
  return has_reply ? get_unrecoverable_reason() : "the other ranks do not answer";
}

// Called as early as possible, so that the peers are faulted while this rank fences its instance.
const char *report_rank_fault(void) {
  if (!is_rank()) return NULL;
  if (!get_unrecoverable_reason() && !is_journal_complete()) return state_reason;
  if (!get_unrecoverable_reason()) send_rank_message((struct rank_message){.kind = ERROR_DETECTED});
  return get_unrecoverable_reason();
}

// NCCL rejects two ranks on one GPU, so a rank moves only if its coordinator grants the spare.
const char *request_spare_device(bool has_gpu_failed) {
  CUdevice spare_device = shim_config->spare_device;
  struct rank_message message = {.kind = SPARE_REQUESTED,
                                 .spare_requested.has_gpu_failed = has_gpu_failed};
  if (!is_rank() || spare_device == NO_DEVICE || spare_device == selected_device ||
      first_instance.driver.cuDeviceGetUuid_v2((CUuuid *)message.spare_requested.gpu_uuid,
                                               spare_device))
    return NULL;  // `select_spare_device` decides
  spare_decision = UNDECIDED;
  send_rank_message(message);
  WAIT_UNTIL(spare_decision != UNDECIDED || is_job_recovery_disabled, RENDEZVOUS_TIMEOUT_NS,
             RANK_POLL_NS);
  if (spare_decision == GRANTED) return NULL;
  return spare_decision == DENIED ? "another rank uses the spare GPU"
                                  : get_unrecoverable_reason() ?: "the other ranks do not answer";
}

const char *wait_for_fenced_ranks(void) {
  candidate_instance = NULL;
  return is_rank() ? wait_for_all_ranks(FENCED) : NULL;
}

// No rank waits for another after this: a rank that is ahead needs the others to resume.
const char *wait_for_ready_ranks(struct instance *instance) {
  const char *missing_comm_reason = "a standby communicator is missing";
  candidate_instance = instance;
  if (!is_rank()) {
    claim_standby_comms(instance);
    replaying_instance = NULL;
    return NULL;
  }
  if (!wait_for_built_comms(instance)) return get_unrecoverable_reason() ?: missing_comm_reason;
  const char *failure_reason = wait_for_all_ranks(READY);
  if (failure_reason || (claim_standby_comms(instance) && bind_standby_comms(instance)))
    return failure_reason;
  return get_unrecoverable_reason() ?: missing_comm_reason;
}

// If job recovery was disabled during the replay, its kernels were aborted and their output is
// invalid.
const char *check_job_after_replay(void) {
  return is_rank() && is_job_recovery_disabled ? disable_reason : NULL;
}
