#include "record/backpressure.h"

#include "base/clock.h"
#include "core/collective_ops.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/instance.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/budget.h"
#include "journal/journal.h"

// Queued work may be waiting for the delayed submission, so a wait ends if nothing progresses.
#define PROGRESS_TIMEOUT_NS (2 * SECOND)
#define ENGINE_START_TIMEOUT_NS (10 * SECOND)
#define BACKOFF_NS (60 * SECOND)
#define POLL_INTERVAL_NS (MILLISECOND / 5)

// All under the big lock.
static uint64_t backoff_until_ns;
static uint64_t timed_out_barrier_id;  // `last_barrier_id` when a wait last timed out
static bool does_commit_end_backoff;
static uint64_t counted_until_ns;  // so that concurrent waits count once

// A barrier behind a kernel that never ends causes one wait, and not one after each backoff.
static bool is_backing_off(void) {
  if (does_commit_end_backoff && committed_barrier_id >= timed_out_barrier_id) return false;
  return get_time_ns() < backoff_until_ns ||
         (last_barrier_id == timed_out_barrier_id && last_barrier_id != committed_barrier_id);
}

// An overdue barrier does not imply a slow engine, so the next commit ends the backoff. A second
// timeout within BACKOFF_NS starts a full backoff, so at most two waits time out in that period.
static void start_backoff(bool is_barrier_overdue) {
  uint64_t now_ns = get_time_ns();
  does_commit_end_backoff = is_barrier_overdue && now_ns >= backoff_until_ns;
  backoff_until_ns = now_ns + BACKOFF_NS;
  timed_out_barrier_id = last_barrier_id;
}

// Under the big lock. Whether a submission would wait now, if the program allows a barrier.
// A rank that is behind its peers must continue before their checkpoint can be taken.
bool is_checkpoint_awaited(void) {
  if (!shared_page) return false;
  bool is_needed = (has_uncommitted_hole && shared_page->journal.waits_in_gap) ||
                   (is_journal_nearly_full && shared_page->journal.waits_for_space);
  return is_needed && is_protecting() && !is_exiting && !step_retry_enabled &&
         !collective_ops.is_rank() && !is_backing_off();
}

// The supervisor bounds the number of barriers that do not commit.
static uint64_t get_engine_progress(void) {
  return last_barrier_id << 32 | shared_page->slots[last_barrier_id % BARRIER_SLOTS].progress;
}

static void sleep_without_lock(struct instance *instance) {
  uint64_t start_ns = get_time_ns();
  thread.entered_instance = NULL;
  unlock();
  sleep_ns(POLL_INTERVAL_NS);
  uint64_t end_ns = get_time_ns();
  lock();
  thread.entered_instance = instance;
  if (end_ns <= counted_until_ns) return;
  shared_page->costs.wait_ns +=
      end_ns - (start_ns > counted_until_ns ? start_ns : counted_until_ns);
  counted_until_ns = end_ns;
}

// Under the big lock, which it releases meanwhile. `instance` may then no longer be active.
void wait_for_checkpoint(struct instance *instance, bool (*is_barrier_allowed)(void),
                         const _Atomic bool *is_barrier_overdue) {
  uint64_t last_progress = 0, last_progress_ns = 0;
  struct stop_timer timer = {0};
  while (thread.lock_depth == 1 && !instance->is_dead && is_checkpoint_awaited() &&
         is_barrier_allowed()) {
    if (!last_progress_ns) send_notification((struct message){.kind = WAITING}, -1);
    uint64_t progress = get_engine_progress();
    if (!last_progress_ns || progress != last_progress) last_progress_ns = get_time_ns();
    last_progress = progress;
    uint64_t timeout_ns = last_barrier_id ? PROGRESS_TIMEOUT_NS : ENGINE_START_TIMEOUT_NS;
    if (get_time_ns() - last_progress_ns > timeout_ns || has_supervisor_timed_out(&timer))
      return start_backoff(*is_barrier_overdue);
    sleep_without_lock(instance);
  }
}
