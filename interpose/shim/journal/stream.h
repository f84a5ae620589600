// The state of one of the program's streams, and the list of those with new work.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "core/dispatch.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/step_state.h"
#include "journal/recording.h"

struct stream_attribute;

struct stream {
  struct object object;
  uint64_t serial;  // unique, unlike a handle, which can be reused
  unsigned flags;
  int priority;
  bool is_busy;                           // it has work that no barrier has joined
  bool is_scratch;                        // see api/scratch_streams.c
  uint64_t awaited_barrier_id;            // the last barrier that it waits for
  struct recording *recording;            // the capture that it is part of
  uint32_t stream_index;                  // its index in `recording->streams`
  uint32_t marker, entries_since_marker;  // see record/abort_kernels.h
  struct stream_attribute *attributes;    // those that the program has set
  bool has_id;
  unsigned long long id;  // the id that the program first got
  struct stream *next_busy;
  uint64_t expected_recovery_count;  // of a scratch stream
};

extern uint64_t submission_count;  // of calls to `prepare_stream`
extern struct stream *busy_streams;
extern _Atomic bool has_scratch_stream;

bool has_pending_work(struct instance *instance);
void leave_capture(struct stream *stream);

// Captured work is recorded even inside a step, so it is not step work. Work on a scratch stream
// counts as step work.
static inline bool is_step_work(const struct stream *stream) {
  return stream ? (thread.in_step | stream->is_scratch) && !stream->recording : thread.in_step;
}

// Whether the call must not reach the driver.
static inline bool is_dropped_work(const struct stream *stream) {
  if (!is_step_work(stream)) return false;
  return stream && stream->is_scratch ? recovery_count != stream->expected_recovery_count
                                      : is_step_discarded();
}

// Work must be dropped even if protection has ended since the recovery.
static inline bool may_drop_work(void) {
  return thread.in_step || (has_scratch_stream && recovery_count);
}
