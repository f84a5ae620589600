#include "journal/callback_order.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "core/epoch.h"
#include "journal/stream.h"

_Atomic unsigned pending_callback_count;

enum { WAITING, RUNNING, DONE };

struct host_callback *host_callbacks;

// If a callback blocks, work that was submitted later can run first, which replay cannot reproduce.
// That is possible once the program sees work finish while an overtaken callback has not returned.
static _Atomic int overtaken_callback_count;
_Atomic bool is_order_uncertain;

// Under the big lock. `has_effects` is false for an event, which can only delay other work.
void record_work_after_callbacks(const struct stream *stream, bool has_effects) {
  unsigned remaining_count = pending_callback_count;
  for (struct host_callback *callback = host_callbacks; callback && remaining_count;
       callback = callback->next) {
    if (is_callback_done(callback)) continue;
    remaining_count--;
    if (callback->stream_serial == stream->serial) {
      callback->blocks_work = true;
    } else if (has_effects && callback->blocks_work &&
               !atomic_exchange(&callback->is_overtaken, true)) {
      overtaken_callback_count++;
      if (is_callback_done(callback) && atomic_exchange(&callback->is_overtaken, false))
        overtaken_callback_count--;
    }
  }
}

void record_finished_work(void) {
  if (overtaken_callback_count > 0) is_order_uncertain = true;
}

void run_host_callback(struct host_callback *callback, CUresult status) {
  if (!atomic_compare_exchange_strong(&callback->run_state, &(int){WAITING}, RUNNING)) return;
  if (overtaken_callback_count > callback->is_overtaken && !callback->instance->is_dead)
    is_order_uncertain = true;
  if (callback->function) callback->function(callback->data);
  if (callback->status_function)
    callback->status_function(callback->stream, status, callback->data);
  pending_callback_count--;
  callback->run_state = DONE;
  if (atomic_exchange(&callback->is_overtaken, false)) overtaken_callback_count--;
}

bool is_callback_done(const struct host_callback *callback) { return callback->run_state == DONE; }

// Frees the callbacks from before the last checkpoint. One that a dead instance never ran is
// leaked, since the driver may still call it.
void collect_callbacks(void) {
  for (struct host_callback **link = &host_callbacks, *callback; (callback = *link);) {
    if (callback->barrier_id >= committed_barrier_id) {
      link = &callback->next;
    } else {
      *link = callback->next;
      if (!callback->is_held_by_driver) free(callback);
    }
  }
}
