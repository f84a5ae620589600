// Pinned buffers that a launch or a graph may read or write. The stream takes a snapshot of each
// before the launch and after it. Replay runs the launch on a staged copy of `before` and compares
// the result with `after`.
#pragma once

#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/stream.h"
#include "record/pinned_search.h"

CUresult snapshot_arguments_before_launch(struct instance *instance, struct stream *stream,
                                          const struct pinned_search *search,
                                          struct pinned_arguments **created);
void snapshot_arguments_after_launch(struct instance *instance, struct stream *stream,
                                     const struct pinned_arguments *pinned_arguments);
CUresult enqueue_host_snapshot(struct instance *instance, CUstream stream, const char *start,
                               size_t size, struct snapshot *snapshot);
