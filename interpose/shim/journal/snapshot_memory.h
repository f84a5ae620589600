// Pinned memory for snapshots. Every instance registers a ring when it starts. What does not fit
// there goes to segments, which are added within the journal's budget and reused after a commit.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"

bool init_snapshot_ring(void);
CUresult register_snapshot_ring(struct instance *instance);
void *allocate_snapshot_memory(size_t size);
void mark_snapshot_barrier(void);
void commit_snapshots(void);
void free_unused_segments(struct instance *instance);
