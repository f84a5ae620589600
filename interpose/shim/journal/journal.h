// Allocates entries and snapshots, and opens a gap when work cannot be recorded.
//
// A hole is work that the journal lacks. Recording resumes at the next barrier, and the gap closes
// when that barrier commits.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "base/macros.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/snapshot_memory.h"
#include "journal/stream.h"

#define PINNED_USE_REASON                                                                          \
  "a kernel may use pinned host memory that has no snapshot: raise CONCORDIA_LOG_BUDGET, or copy " \
  "with cuMemcpyAsync"
#define JOURNAL_FULL_REASON "the journal is full: raise CONCORDIA_LOG_BUDGET"
#define MAX_ENTRY_BYTES (1024 * MIB)  // of data; a larger transfer takes several entries

extern uint64_t journal_start_ns;  // busy time at or before the first entry
extern bool has_new_hole;          // since the last barrier; nothing is recorded meanwhile
extern bool has_uncommitted_hole;  // since the last checkpoint

bool init_journal(void);
struct entry *append_entry(struct stream *stream, enum entry_kind kind, size_t data_size);
void cancel_entry(struct stream *stream, struct entry *entry);
struct snapshot *allocate_snapshot(size_t size);
CUresult report_unrecordable_work(struct stream *stream, const char *reason);
void open_gap(const char *reason);
void flag_possible_pinned_use(void);
bool is_journal_complete(void);
void mark_journal_barrier(void);
void commit_journal(void);
void trim_journal(void);
