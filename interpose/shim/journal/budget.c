#include "journal/budget.h"

#include "ipc/message.h"
#include "ipc/supervisor_client.h"

#define REPORT_STEP_BYTES (MIN_JOURNAL_BYTES / 2)

struct journal_usage journal_usage;
bool is_journal_nearly_full;

// From the last JOURNAL_HIGH_WATER since the last commit.
static size_t reported_step_count;
static bool is_urgency_reported;

static size_t subtract_or_zero(size_t total, size_t part) {
  return total > part ? total - part : 0;
}

static size_t raise_to_minimum(size_t limit) {
  return limit > MIN_JOURNAL_BYTES ? limit : MIN_JOURNAL_BYTES;
}

size_t get_journal_limit(void) { return raise_to_minimum(shared_page->journal.limit_bytes); }

// Unused snapshot segments stay pinned while the program is busy, so they count too.
size_t get_entry_limit(void) {
  return raise_to_minimum(subtract_or_zero(get_journal_limit(), journal_usage.segment_bytes));
}

static bool is_usage_above(unsigned percent) {
  return journal_usage.entry_bytes > get_entry_limit() * percent / 100 ||
         journal_usage.entry_bytes + journal_usage.live_segment_bytes >
             get_journal_limit() * percent / 100;
}

// Call after each change to `journal_usage`.
void report_journal_usage(void) {
  shared_page->journal.resident_bytes =
      journal_usage.resident_entry_bytes + journal_usage.segment_bytes;
  size_t used_bytes = journal_usage.entry_bytes + journal_usage.live_segment_bytes;
  size_t step_count = subtract_or_zero(used_bytes, 1) / REPORT_STEP_BYTES;
  is_journal_nearly_full = is_usage_above(75);
  bool is_urgent = is_usage_above(50);
  if (step_count <= reported_step_count && (is_urgency_reported || !is_urgent)) return;
  reported_step_count = step_count;
  is_urgency_reported = is_urgent;
  send_notification((struct message){.kind = JOURNAL_HIGH_WATER, .journal_high_water = {is_urgent}},
                    -1);
}

// After a commit, what remains in the journal is reported again.
void reset_journal_pressure(void) {
  reported_step_count = 0;
  is_urgency_reported = false;
  report_journal_usage();
}
