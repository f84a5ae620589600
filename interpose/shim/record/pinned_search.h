// Finds the pinned buffers that a launch or a graph may use: through a parameter, or through a
// pointer table that a parameter points to.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "journal/entry.h"
#include "journal/recording.h"

struct pinned_search {
  uint64_t generation;         // `get_pinned_generation` at the time of the search
  bool is_unsupported;         // the buffers in `found` are incomplete, or get no snapshots
  bool has_untracked_address;  // a large struct points into a buffer that is not in `found`
  struct pinned_arguments found;
};

uint64_t get_pinned_generation(void);
void search_launch(const struct entry *launch, struct pinned_search *search);
void search_recording(const struct recording *recording, struct pinned_search *search);
bool can_snapshot(const struct pinned_search *search);
size_t count_large_buffer_bytes(const struct pinned_arguments *pinned_arguments);
