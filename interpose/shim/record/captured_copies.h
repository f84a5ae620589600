// Copies to and from pinned memory in a captured graph. At each launch the stream takes a snapshot
// of every source before the graph, and of every destination after it. Replay then runs the graph's
// entries one by one, as it does for copies outside a graph.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "record/transfer.h"

static inline bool is_transfer(const struct entry *entry) {
  return entry->kind == UPLOAD || entry->kind == DOWNLOAD;
}

CUresult capture_copy(struct instance *instance, struct stream *stream, CUdeviceptr destination,
                      CUdeviceptr source, size_t size, bool is_async);
CUresult submit_captured_transfer(struct instance *instance, const struct entry *entry,
                                  CUstream stream);
bool has_external_order(const struct recording *recording);
const char *check_captured_transfers(const struct recording *recording);
bool has_transfer_in(const struct recording *recording,
                     const struct pinned_arguments *pinned_arguments);
CUresult snapshot_graph_sources(struct instance *instance, struct stream *stream,
                                struct entry *launch);
void snapshot_graph_destinations(struct instance *instance, struct stream *stream,
                                 const struct entry *launch);

static inline CUresult record_or_capture_copy(struct instance *instance, struct stream *stream,
                                              CUdeviceptr destination, CUdeviceptr source,
                                              size_t size, bool is_async) {
  return stream->recording ? capture_copy(instance, stream, destination, source, size, is_async)
                           : record_copy(instance, stream, destination, source, size, is_async);
}
