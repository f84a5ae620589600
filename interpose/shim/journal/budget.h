// The journal's part of the host memory budget, which covers its entries and its snapshots. The
// supervisor sets the limit, and is asked for a checkpoint as the journal approaches it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// All under the big lock.
struct journal_usage {
  size_t entry_bytes;           // rounded up; see `reserve_entry_space`
  size_t resident_entry_bytes;  // the part of the entries' mapping that may have been written
  size_t live_segment_bytes;    // in snapshot segments that a replay may need
  size_t segment_bytes;         // in all snapshot segments
};

extern struct journal_usage journal_usage;
extern bool is_journal_nearly_full;

size_t get_journal_limit(void);
size_t get_entry_limit(void);
void report_journal_usage(void);
void reset_journal_pressure(void);
