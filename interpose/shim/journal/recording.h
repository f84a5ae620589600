// The entries of a graph, reference-counted by its graph and executables.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/list.h"
#include "journal/entry.h"

struct stream;
struct operation_totals;

struct recording {
  struct entries entries;
  size_t capacity;
  uint64_t id;            // preserved by copies
  bool is_built_by_node;  // not captured
  uint32_t node_count, stream_count, event_count;
  struct stream **streams;  // valid while the capture is open
  bool is_exposed;          // the program has seen the graph or the nodes of the open capture
  bool uses_pinned_memory;
  struct operation_totals *totals;  // of its NCCL operations, if it has any
  unsigned reference_count;
  uint64_t needed_until;       // the journal launches it until this barrier commits
  LIST_ENTRY(recording) link;  // while its capture is open, or once it is unreferenced
};

extern _Atomic unsigned open_capture_count;

struct recording *create_recording(void);
void release_recording(struct recording *recording);
void collect_recordings(void);
