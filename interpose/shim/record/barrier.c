#include "record/barrier.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "core/collective_ops.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/budget.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "objects/linkers.h"
#include "objects/modules.h"
#include "objects/streams.h"
#include "objects/variables.h"
#include "record/abort_kernels.h"
#include "record/backpressure.h"
#include "record/hang_detection.h"
#include "record/host_waits.h"
#include "record/pointer_tables.h"

#define PROGRESS_TIMEOUT_NS (2 * SECOND)
#define RESUME_TIMEOUT_NS (2 * SECOND)
#define INITIAL_TIMEOUT_NS (500 * MILLISECOND)
#define MAX_TIMEOUT_NS (8 * SECOND)
#define MAX_SKIPPED_BACKOFF_NS (10 * SECOND)
enum { BACKOFF_FACTOR = 10 };

static _Atomic uint64_t requested_barrier_id;  // from the last INSERT_BARRIER command
static _Atomic uint64_t watched_barrier_id;    // `last_barrier_id`, readable without the big lock
static uint64_t enqueued_barrier_id;           // the last barrier in the active instance

// A barrier makes each stream wait for all the others, which can deadlock if one is waiting for
// another's later work. So it must arrive within `timeout_ns` of `cross_stream_wait_ns`, the time
// at which a stream other than `sole_joined_stream` first waited for it.
static const struct stream *sole_joined_stream;
static _Atomic uint64_t cross_stream_wait_ns, timeout_ns = INITIAL_TIMEOUT_NS;
_Atomic uint64_t host_wait_start_ns;       // when a thread began to wait for the engine, or 0
static _Atomic uint64_t backoff_until_ns;  // see `is_backing_off`
static _Atomic bool has_timed_out;         // since the last commit
static _Atomic bool is_overdue;            // the last barrier timed out, and has not arrived yet
static bool has_new_work, has_joined_destroyed_stream;  // since the last barrier

static struct barrier_slot *get_barrier_slot(uint64_t barrier_id) {
  return &shared_page->slots[barrier_id % BARRIER_SLOTS];
}

static CUresult enqueue_release_wait(struct instance *instance, CUstream stream,
                                     uint64_t barrier_id) {
  return instance->driver.cuStreamWaitValue32_v2(
      stream, (CUdeviceptr)&get_barrier_slot(barrier_id)->released, barrier_id,
      CU_STREAM_WAIT_VALUE_GEQ);
}

static bool is_barrier_allowed(void) {
  return !open_capture_count && !untracked_linker_count && !has_pending_host_wait();
}

// While submissions wait for a checkpoint, no stream gets new work, so a barrier cannot time out.
// Otherwise one that closes a gap may be inserted up to MAX_SKIPPED_BACKOFF_NS early. Backoffs add
// up, so over a long run timeouts still take only 1/BACKOFF_FACTOR of the time.
static bool is_backing_off(void) {
  uint64_t skipped_ns = state == GAP && !shim_config->strict_overhead ? MAX_SKIPPED_BACKOFF_NS : 0;
  return get_time_ns() + skipped_ns < backoff_until_ns && !is_checkpoint_awaited();
}

static void extend_backoff(void) {
  uint64_t now_ns = get_time_ns();
  if (backoff_until_ns < now_ns) backoff_until_ns = now_ns;
  backoff_until_ns += BACKOFF_FACTOR * timeout_ns;
}

static bool can_insert_barrier(void) {
  return !is_overdue && !is_backing_off() && is_barrier_allowed();
}

// The first step of a call that submits work, since it may release the big lock. If a recovery
// happens meanwhile, the error makes FORWARD repeat the call.
CUresult prepare_stream(struct instance *instance, CUstream virtual_handle, struct stream **found) {
  if (__builtin_expect(has_uncommitted_hole | is_journal_nearly_full, 0) && is_protecting()) {
    wait_for_checkpoint(instance, is_barrier_allowed, &is_overdue);
    if (instance != active_instance) return CUDA_ERROR_ILLEGAL_STATE;
  }
  struct stream *stream = *found = find_stream(virtual_handle);
  if (!is_protecting()) return CUDA_SUCCESS;
  if (!stream) return disable_protection("the program uses an untracked stream");
  if (stream->recording) return CUDA_SUCCESS;
  if (stream->awaited_barrier_id < enqueued_barrier_id) {
    if (stream != sole_joined_stream && !cross_stream_wait_ns) cross_stream_wait_ns = get_time_ns();
    if (get_barrier_slot(enqueued_barrier_id)->released != (uint32_t)enqueued_barrier_id)
      TRY(enqueue_release_wait(instance, stream->object.driver_handles[instance->slot],
                               enqueued_barrier_id));
    stream->awaited_barrier_id = enqueued_barrier_id;
  }
  if (!stream->is_busy) stream->next_busy = busy_streams, busy_streams = stream;
  stream->is_busy = has_new_work = true;
  submission_count++;
  return arm_abort_kernels(instance, stream);
}

static CUresult join_stream(struct instance *instance, struct stream *stream) {
  TRY(instance->driver.cuEventRecord(instance->join_event,
                                     stream->object.driver_handles[instance->slot]));
  return instance->driver.cuStreamWaitEvent(instance->stream, instance->join_event, 0);
}

// A stream's work continues after it is destroyed, so the next barrier must still wait for it.
CUresult join_destroyed_stream(struct instance *instance, CUstream virtual_handle) {
  struct stream *stream = is_protecting() ? find_stream(virtual_handle) : NULL;
  if (!stream || !stream->is_busy) return CUDA_SUCCESS;
  if (stream->recording)
    return disable_protection("a stream is destroyed in the middle of a capture");
  TRY(join_stream(instance, stream));
  has_joined_destroyed_stream = true;
  struct stream **link = &busy_streams;
  while (*link != stream) link = &(*link)->next_busy;
  *link = stream->next_busy;
  stream->is_busy = false;
  return CUDA_SUCCESS;
}

static void clear_busy_streams(void) {
  for (; busy_streams; busy_streams = busy_streams->next_busy) busy_streams->is_busy = false;
}

static CUresult enqueue_barrier(struct instance *instance, uint64_t barrier_id) {
  struct barrier_slot *slot = get_barrier_slot(barrier_id);
  for (struct stream *stream = busy_streams; stream; stream = stream->next_busy)
    TRY(join_stream(instance, stream));
  TRY(instance->driver.cuEventRecord(instance->pause_event, instance->stream));
  TRY(save_variables(instance));
  TRY(instance->driver.cuStreamWriteValue32_v2(instance->stream, (CUdeviceptr)&slot->arrived,
                                               barrier_id, 0));
  TRY(enqueue_release_wait(instance, instance->stream, barrier_id));
  return instance->driver.cuEventRecord(instance->resume_event, instance->stream);
}

// Called before the big lock is taken, since a hung launch may hold that.
void record_barrier_request(uint64_t barrier_id) {
  requested_barrier_id = barrier_id;
  if (!is_overdue) set_barrier_timer(true);
}

void decline_barrier(uint64_t barrier_id, bool is_current) {
  if (!is_overdue) set_barrier_timer(false);
  send_notification(
      (struct message){.kind = BARRIER_DECLINED, .barrier_declined = {barrier_id, is_current}}, -1);
}

bool is_checkpoint_current(void) {
  return !step_retry_enabled && !has_new_work && !journal.size &&
         last_barrier_id == committed_barrier_id && state == PROTECTED;
}

// Under the big lock. In an NCCL job, every rank inserts a barrier for the same `round_id`.
void insert_barrier(uint64_t barrier_id, uint64_t round_id) {
  if (!collective_ops.is_barrier_allowed(round_id)) return decline_barrier(barrier_id, false);
  // The program is known to be between two steps only while `baseline_requested` is set.
  if (step_retry_enabled && !baseline_requested) return decline_barrier(barrier_id, true);
  if (is_overdue &&
      active_instance->driver.cuEventQuery(active_instance->resume_event) != CUDA_ERROR_NOT_READY) {
    is_overdue = false;
    set_barrier_timer(true);
  }
  bool is_current = is_checkpoint_current();
  if (!is_protecting() || !can_insert_barrier() || uninspected_image_count || is_current)
    return decline_barrier(barrier_id, is_current);

  // BARRIER_INSERTED is sent first: with a full queue, `enqueue_barrier` can block until the engine
  // releases.
  struct instance *instance = enter();
  cross_stream_wait_ns = 0;
  sole_joined_stream = busy_streams && !busy_streams->next_busy && !has_joined_destroyed_stream
                           ? busy_streams
                           : NULL;
  watched_barrier_id = last_barrier_id = barrier_id;
  mark_journal_barrier();
  send_notification((struct message){.kind = BARRIER_INSERTED, .barrier_inserted = {barrier_id}},
                    -1);
  CUresult result = enqueue_barrier(instance, barrier_id);
  if (result) {
    abandon_barrier();
  } else {
    enqueued_barrier_id = barrier_id;
    has_new_work = has_joined_destroyed_stream = false;
    clear_busy_streams();
  }
  if (!leave(instance, result, "a checkpoint") && result)
    disable_protection("the driver cannot make a stream wait for the engine");
}

// Under the big lock. A recovery may have committed `barrier_id` before the COMMIT_BARRIER command
// arrives.
void commit_barrier(uint64_t barrier_id) {
  if (barrier_id != last_barrier_id || barrier_id == committed_barrier_id || !is_protecting())
    return;
  committed_barrier_id = barrier_id;
  has_timed_out = false;
  refresh_pointer_tables();
  commit_journal();
}

// Returns false while the GPU has yet to resume. The events use the GPU's clock, so the time
// includes its context switches.
static bool try_measure_pause(uint64_t barrier_id, float *milliseconds) {
  lock_with_hang_timer();
  struct instance *instance = active_instance;
  // A recovery resets `enqueued_barrier_id`.
  bool is_current = barrier_id == enqueued_barrier_id && is_protecting() && !is_exiting;
  bool is_pending =
      is_current && instance->driver.cuEventQuery(instance->resume_event) == CUDA_ERROR_NOT_READY;
  if (is_current && !is_pending)
    instance->driver.cuEventElapsedTime_v2(milliseconds, instance->pause_event,
                                           instance->resume_event);
  unlock();
  return !is_pending;
}

// Under the big lock, which it releases meanwhile.
void report_barrier_pause(uint64_t barrier_id) {
  float milliseconds = 0;
  unlock();
  WAIT_UNTIL(try_measure_pause(barrier_id, &milliseconds), RESUME_TIMEOUT_NS, MILLISECOND / 10);
  lock_with_hang_timer();
  send_notification((struct message){.kind = BARRIER_TIMED,
                                     .barrier_timed = {barrier_id, milliseconds * MILLISECOND}},
                    -1);
}

// Takes no lock. Setting `arrived` wakes an engine that is waiting for this barrier.
void abandon_barrier(void) {
  uint32_t barrier_id = watched_barrier_id;
  if (!shared_page || get_barrier_slot(barrier_id)->released == barrier_id) return;
  get_barrier_slot(barrier_id)->abandoned = barrier_id;
  get_barrier_slot(barrier_id)->arrived = get_barrier_slot(barrier_id)->released = barrier_id;
}

// A new instance has finished all work, and has no barrier to wait for.
void reset_barriers(void) {
  is_overdue = false;
  reset_hang_timers();
  clear_busy_streams();
  release_abort_kernels();
  enqueued_barrier_id = 0;
  has_new_work = true;
}

// Never calls the driver or takes the big lock while a barrier blocks the streams: other threads
// may hold either while they wait for `abandon_barrier`.
void *run_watchdog(void *unused) {
  uint64_t last_progress = 0, last_progress_ns = 0;
  while (!poll_for_disconnect(100)) {
    uint32_t barrier_id = watched_barrier_id;
    struct barrier_slot *slot = get_barrier_slot(barrier_id);
    uint64_t wait_start_ns = cross_stream_wait_ns ?: host_wait_start_ns;
    if (barrier_id == requested_barrier_id && slot->arrived == barrier_id && !is_overdue)
      set_barrier_timer(false);
    if (slot->arrived != barrier_id && wait_start_ns &&
        get_time_ns() - wait_start_ns > timeout_ns) {
      is_overdue = true;
      extend_backoff();
      // After two timeouts without a commit, double `timeout_ns`, up to MAX_TIMEOUT_NS.
      if (atomic_exchange(&has_timed_out, true) && timeout_ns < MAX_TIMEOUT_NS)
        timeout_ns = 2 * timeout_ns;
      abandon_barrier();
    }
    bool is_blocking = slot->arrived == barrier_id && slot->released != barrier_id;
    check_for_hang(is_blocking);
    expire_abort_kernels();
    uint64_t progress = is_blocking ? (uint64_t)barrier_id << 32 | slot->progress : 0;
    if (progress != last_progress) last_progress = progress, last_progress_ns = get_time_ns();
    if (is_blocking && get_time_ns() - last_progress_ns > PROGRESS_TIMEOUT_NS) abandon_barrier();
  }
  // An INSERT_BARRIER command that was already sent may still insert one more barrier.
  while (is_protecting()) abandon_barrier(), release_abort_kernels(), sleep_ns(MILLISECOND);
  release_abort_kernels();
  return unused;
}
