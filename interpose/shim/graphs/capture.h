// Records stream captures, so that another instance can repeat them. Entries refer to a capture's
// streams by `stream_index`, and to its event records by `event_index`.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "objects/streams.h"

CUresult record_event_record(struct instance *instance, CUevent virtual_handle,
                             struct stream *stream, unsigned flags);
CUresult record_event_wait(struct instance *instance, CUevent virtual_handle, struct stream *stream,
                           unsigned flags);
CUresult record_capture(CUstream virtual_handle);
CUresult record_capture_info(CUstream virtual_handle, cuuint64_t *id, const CUgraph *graph,
                             bool exposes_nodes);
struct recording *find_open_recording(CUgraph graph);
CUresult capture_event_record(struct stream *stream, struct event *event);
CUresult capture_event_wait(struct stream *stream, struct event *event);
void abort_capture(CUstream virtual_handle);
CUresult recreate_captured_graph(struct instance *instance, const struct recording *recording,
                                 CUgraph *graph);
bool has_exposed_capture(void);
CUresult migrate_captures(struct instance *instance);
void close_recording(struct recording *recording);
bool remove_capture_origin(CUstream virtual_handle);
