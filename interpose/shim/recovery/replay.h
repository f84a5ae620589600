// Runs the journal again, on one stream, and compares the results with what the program has seen.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"

struct replay_result {
  const char *refusal_reason;        // why the replay cannot be trusted
  const struct entry *failed_entry;  // set only when single-stepping
  uint64_t replayed_count;
  bool has_hung;
  bool has_relocated;  // see recovery/address_tables.h
};

CUresult replay_journal(struct instance *instance, bool is_single_stepping,
                        struct replay_result *replay_result);
const char *get_entry_symbol(const struct entry *entry);
