#include "journal/journal.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/macros.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/budget.h"
#include "journal/busy_clock.h"
#include "journal/callback_order.h"
#include "journal/entry.h"
#include "journal/parallel_copy.h"
#include "journal/recording.h"
#include "journal/snapshot_memory.h"
#include "journal/stream.h"

#define GROWTH_STEP_BYTES (2 * MIB)
#define PREFETCH_BYTES (4 * KIB)

uint64_t journal_start_ns;
bool has_new_hole, has_uncommitted_hole;
static bool may_use_pinned;  // since the last barrier
static size_t mapped_bytes;  // of `journal.bytes`

// The offset in the journal at the last barrier, and the busy time then.
static struct {
  size_t entries;
  uint64_t time_ns;
} barrier_position;

// A gap can open before the handshake, when `shared_page` is NULL.
static void publish_gap(void) {
  if (!shared_page) return;
  shared_page->journal.has_hole = has_uncommitted_hole;
  shared_page->journal.gap_time_ns = get_time_ns();
}

static bool map_entries(size_t size) {
  mapped_bytes = round_up(size, GROWTH_STEP_BYTES);
  journal.bytes = mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return journal.bytes != MAP_FAILED;
}

// The large mapping fails if the system does not overcommit memory.
bool init_journal(void) {
  size_t max_limit = shim_config->budget_bytes / 2;
  if (!(max_limit > MIN_JOURNAL_BYTES && map_entries(max_limit)) && !map_entries(MIN_JOURNAL_BYTES))
    return false;
  madvise(journal.bytes, mapped_bytes, MADV_HUGEPAGE);
  madvise(journal.bytes, mapped_bytes, MADV_DONTFORK);
  madvise(journal.bytes, mapped_bytes, MADV_DONTDUMP);
  publish_gap();
  return init_snapshot_ring();
}

void open_gap(const char *reason) {
  bool is_first_hole = !has_uncommitted_hole;
  has_new_hole = has_uncommitted_hole = true;
  journal.size = barrier_position.entries = journal_usage.entry_bytes = 0;
  publish_gap();
  if (is_first_hole) set_state(GAP, reason);
}

// For pinned buffers that get no snapshots. A pinned address among a
// kernel's parameters is often stale padding. Replay tests that: pinned memory is not registered
// yet, so a kernel that uses it faults. Replay cannot show what an interrupted launch wrote, so the
// caller also tracks the launch's progress.
void flag_possible_pinned_use(void) {
  if (thread.in_step) return;
  // That test fails if the GPU can access any host memory, or if the standby has registered it.
  if (primary_context.has_pageable_access || step_retry_enabled) return open_gap(PINNED_USE_REASON);
  may_use_pinned = true;
  publish_gap();
  if (state == PROTECTED) set_state(GAP, PINNED_USE_REASON);
}

bool is_journal_complete(void) { return !has_uncommitted_hole && is_protecting(); }

// Opens a gap. In a capture it disables protection, since the graph could be launched at any time.
CUresult report_unrecordable_work(struct stream *stream, const char *reason) {
  if (stream->recording) return disable_protection(reason);
  if (!thread.in_step) open_gap(reason);
  return CUDA_SUCCESS;
}

static bool reserve_recording_space(struct recording *recording, size_t size) {
  if (recording->entries.size + size <= recording->capacity) return true;
  size_t capacity = 2 * (recording->entries.size + size);
  char *bytes = realloc(recording->entries.bytes, capacity);
  if (bytes) recording->entries.bytes = bytes, recording->capacity = capacity;
  return bytes;
}

// The budget is consulted once in GROWTH_STEP_BYTES.
static bool reserve_entry_space(size_t size) {
  if (__builtin_expect(journal.size + size <= journal_usage.entry_bytes, 1)) return true;
  size_t entry_bytes = round_up(journal.size + size, GROWTH_STEP_BYTES);
  if (entry_bytes > mapped_bytes || entry_bytes > get_entry_limit()) return false;
  journal_usage.entry_bytes = entry_bytes;
  if (entry_bytes > journal_usage.resident_entry_bytes)
    journal_usage.resident_entry_bytes = entry_bytes;
  report_journal_usage();
  return true;
}

// Prefetches the cache lines that the next entries will use, which overlaps with the program's own
// work.
static void prefetch_next_entries(const char *entry_start, size_t size) {
  for (size_t offset = size > PREFETCH_BYTES ? size : PREFETCH_BYTES;
       offset < size + PREFETCH_BYTES; offset += 64)
    __builtin_prefetch(entry_start + offset, 1, 2);
}

// Returns NULL if the work is not recorded. `state_reason` then has the reason, except for step
// work.
struct entry *append_entry(struct stream *stream, enum entry_kind kind, size_t data_size) {
  struct recording *recording = stream->recording;
  if (pending_callback_count && !recording && kind <= DOWNLOAD)
    record_work_after_callbacks(stream, true);
  if (has_new_hole && !recording) return NULL;
  if (is_step_work(stream)) {
    if (kind == CALLBACK) open_gap("a step calls back to the host");
    if ((kind == MAP || kind == UNMAP) && journal.size) open_gap("a step changed a mapping");
    return NULL;
  }
  struct entries *entries = recording ? &recording->entries : &journal;
  size_t size = round_up(sizeof(struct entry) + data_size, _Alignof(struct entry));
  if (data_size > MAX_ENTRY_BYTES ||
      (recording ? !reserve_recording_space(recording, size) : !reserve_entry_space(size)))
    return report_unrecordable_work(stream, JOURNAL_FULL_REASON), NULL;
  if (!recording && !journal.size) journal_start_ns = get_busy_time_ns();
  struct entry *entry = (struct entry *)(entries->bytes + entries->size);
  entries->size += size;
  prefetch_next_entries((char *)entry, size);
  *entry = (struct entry){.size = size, .kind = kind, .stream_index = stream->stream_index};
  return entry;
}

// `entry` must be the newest. Does nothing if a gap has already emptied the journal.
void cancel_entry(struct stream *stream, struct entry *entry) {
  struct entries *entries = stream->recording ? &stream->recording->entries : &journal;
  if (entries->size) entries->size -= entry->size;
}

// Returns NULL if the budget is exhausted, or if the journal has a new hole.
struct snapshot *allocate_snapshot(size_t size) {
  if (has_new_hole) return NULL;
  struct snapshot *snapshot =
      allocate_snapshot_memory(round_up(sizeof(struct snapshot) + size, _Alignof(struct snapshot)));
  if (snapshot) snapshot->done = false;
  return snapshot;
}

void mark_journal_barrier(void) {
  has_new_hole = may_use_pinned = false;
  barrier_position.entries = journal.size;
  barrier_position.time_ns = get_busy_time_ns();
  mark_snapshot_barrier();
}

// Keeps at least MIN_JOURNAL_BYTES resident, since page faults cost more than recording does.
static void release_entry_pages(size_t kept_bytes) {
  if (kept_bytes < MIN_JOURNAL_BYTES) kept_bytes = MIN_JOURNAL_BYTES;
  if (kept_bytes >= journal_usage.resident_entry_bytes) return;
  madvise(journal.bytes + kept_bytes, journal_usage.resident_entry_bytes - kept_bytes,
          MADV_DONTNEED);
  journal_usage.resident_entry_bytes = kept_bytes;
}

// Drops the entries before the last barrier, which has become a checkpoint.
void commit_journal(void) {
  release_entry_pages(2 * journal_usage.entry_bytes);
  journal.size -= barrier_position.entries;
  copy_in_parallel(journal.bytes, journal.bytes + barrier_position.entries, journal.size);
  barrier_position.entries = 0;
  journal_usage.entry_bytes = round_up(journal.size, GROWTH_STEP_BYTES);
  commit_snapshots();
  reset_journal_pressure();
  if (barrier_position.time_ns > journal_start_ns) journal_start_ns = barrier_position.time_ns;
  shared_page->journal.has_hole = has_uncommitted_hole = has_new_hole;
  if (!has_new_hole && !may_use_pinned) set_state(PROTECTED, "");
}

// Under the big lock, between the program's calls. Returns the pages that no entry occupies.
void trim_journal(void) {
  release_entry_pages(journal_usage.entry_bytes);
  report_journal_usage();
}
