#include "record/host_callbacks.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/callback_order.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"
#include "objects/pass.gen.h"
#include "record/barrier.h"

// Under the big lock, which callbacks must not take themselves.
void check_callback_order(void) {
  if (atomic_exchange(&is_order_uncertain, false))
    open_gap("work may have overtaken a host callback");
}

static void run_replayed_callback(void *callback) { run_host_callback(callback, CUDA_SUCCESS); }

static void handle_host_function(void *callback) {
  run_host_callback(callback, CUDA_SUCCESS);
  ((struct host_callback *)callback)->is_held_by_driver = false;
}

static bool has_recovery_ended(const struct host_callback *callback) {
  return !is_protecting() || active_instance != callback->instance;
}

// A stream callback receives `status`. For a sticky error, this waits for the recovery's outcome,
// so that the program sees the error only if the recovery is refused.
static void handle_stream_callback(CUstream stream, CUresult status, void *argument) {
  (void)stream;
  struct host_callback *callback = argument;
  if (is_sticky_error(status)) {
    // This wait has a timeout, because the thread that would recover may be waiting for this one.
    WAIT_UNTIL(callback->instance->is_dead || has_recovery_ended(callback), 30 * SECOND,
               MILLISECOND);
    WAIT_UNTIL(!callback->instance->is_dead || has_recovery_ended(callback), NO_TIMEOUT,
               MILLISECOND);
  }
  if (!status || active_instance == callback->instance) run_host_callback(callback, status);
  callback->is_held_by_driver = false;
}

static CUresult launch_host_function(struct instance *instance,
                                     const struct host_callback *callback, CUhostFn function,
                                     void *data) {
#ifdef HAS_cuLaunchHostFunc_v2
  if (callback->has_sync_mode)
    return pass_cuLaunchHostFunc_v2(instance, callback->stream, function, data,
                                    callback->sync_mode);
#endif
  return pass_cuLaunchHostFunc(instance, callback->stream, function, data);
}

CUresult enqueue_host_callback(struct instance *instance, struct host_callback requested,
                               unsigned flags) {
  struct stream *stream;
  TRY(prepare_stream(instance, requested.stream, &stream));
  if (is_protecting() && stream->recording) disable_protection("a graph calls back to the host");
  struct host_callback *callback = is_protecting() ? malloc(sizeof *callback) : NULL;
  if (!callback) {
    disable_protection("the host is out of memory");
    return requested.function
               ? launch_host_function(instance, &requested, requested.function, requested.data)
               : pass_cuStreamAddCallback(instance, requested.stream, requested.status_function,
                                          requested.data, flags);
  }
  requested.instance = instance;
  requested.stream_serial = stream->serial;
  requested.is_held_by_driver = true;
  requested.barrier_id = last_barrier_id;
  requested.next = host_callbacks;
  *callback = requested;
  pending_callback_count++;
  CUresult result = requested.function
                        ? launch_host_function(instance, &requested, handle_host_function, callback)
                        : pass_cuStreamAddCallback(instance, requested.stream,
                                                   handle_stream_callback, callback, flags);
  if (result) {
    pending_callback_count--;
    free(callback);
    return result;
  }
  host_callbacks = callback;
  struct entry *entry = append_entry(stream, CALLBACK, 0);
  if (entry) entry->callback = callback;
  return CUDA_SUCCESS;
}

// Runs on the driver's callback thread, like the original. The recovering thread may hold a lock
// that the callback needs, and the replay's deadline then turns the deadlock into a refusal.
CUresult replay_host_callback(struct instance *instance, struct host_callback *callback) {
  return is_callback_done(callback)
             ? CUDA_SUCCESS
             : instance->driver.cuLaunchHostFunc(instance->stream, run_replayed_callback, callback);
}
