#include "graphs/capture.h"

#include <stdlib.h>

#include "base/list.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/callback_order.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "objects/functions.h"
#include "objects/streams.h"
#include "record/captured_copies.h"
#include "record/memory_operations.h"
#include "record/submit.h"

struct capture_origin {
  CUstream virtual_handle;
  CUgraph graph;  // once the program has asked for it
  LIST_ENTRY(capture_origin) link;
};

static LIST_HEAD(, capture_origin) origins;
static LIST_HEAD(, recording) open_recordings;

static bool add_captured_stream(struct recording *recording, struct stream *stream) {
  struct stream **streams =
      reallocarray(recording->streams, recording->stream_count + 1, sizeof *streams);
  if (streams) recording->streams = streams;
  if (!streams || recording->stream_count == UINT16_MAX) return false;
  stream->recording = recording;
  stream->stream_index = recording->stream_count++;
  streams[stream->stream_index] = stream;
  return true;
}

CUresult record_capture(CUstream virtual_handle) {
  struct capture_origin *origin = malloc(sizeof *origin);
  if (!origin) return disable_protection("the host is out of memory");
  *origin = (struct capture_origin){.virtual_handle = virtual_handle};
  LIST_INSERT_HEAD(&origins, origin, link);
  open_capture_count++;
  if (!is_protecting()) return CUDA_SUCCESS;
  struct stream *stream = find_stream(virtual_handle);
  struct recording *recording = create_recording();
  if (!stream || !recording || !add_captured_stream(recording, stream))
    return free(recording), disable_protection("a capture cannot be tracked");
  LIST_INSERT_HEAD(&open_recordings, recording, link);
  return CUDA_SUCCESS;
}

static struct recording *get_origin_recording(const struct capture_origin *origin) {
  struct stream *stream = find_stream(origin->virtual_handle);
  return stream ? stream->recording : NULL;
}

// Allocators distinguish captures by `*id`, so it must not change with the instance.
CUresult record_capture_info(CUstream virtual_handle, cuuint64_t *id, const CUgraph *graph,
                             bool exposes_nodes) {
  struct stream *stream = find_stream(virtual_handle);
  if (!stream || !stream->recording) return CUDA_SUCCESS;
  if (id) *id = stream->recording->id | (uint64_t)1 << 62;
  stream->recording->is_exposed |= graph || exposes_nodes;
  FOR_EACH_IN_LIST(origin, &origins)
    if (graph && get_origin_recording(origin) == stream->recording) origin->graph = *graph;
  return CUDA_SUCCESS;
}

// Returns the recording of the open capture whose graph is `graph`, or NULL.
struct recording *find_open_recording(CUgraph graph) {
  struct capture_origin *origin = FIND_IN_LIST(each, &origins, each->graph == graph);
  return origin ? get_origin_recording(origin) : NULL;
}

CUresult capture_event_record(struct stream *stream, struct event *event) {
  struct entry *entry = append_entry(stream, EVENT_RECORD, 0);
  if (!entry) return CUDA_SUCCESS;
  event->capture_id = stream->recording->id;
  event->event_index = entry->event_record.event_index = stream->recording->event_count++;
  entry->event_record.event = event->object.virtual_handle;
  return CUDA_SUCCESS;
}

// A stream joins a capture by waiting for an event that was recorded in it.
CUresult capture_event_wait(struct stream *stream, struct event *event) {
  struct recording *recording = FIND_IN_LIST(each, &open_recordings, each->id == event->capture_id);
  if (!recording) return CUDA_SUCCESS;
  if (stream->recording != recording &&
      (stream->recording || !add_captured_stream(recording, stream)))
    return disable_protection("a capture cannot be tracked");
  struct entry *entry = append_entry(stream, EVENT_WAIT, 0);
  if (entry) entry->event_record.event_index = event->event_index;
  return CUDA_SUCCESS;
}

void close_recording(struct recording *recording) {
  for (uint32_t i = 0; i < recording->stream_count; i++)
    if (recording->streams[i]) leave_capture(recording->streams[i]);
  free(recording->streams);
  LIST_REMOVE(recording, link);
}

// Returns whether the stream had begun a capture.
bool remove_capture_origin(CUstream virtual_handle) {
  struct capture_origin *origin =
      FIND_IN_LIST(each, &origins, each->virtual_handle == virtual_handle);
  if (!origin) return false;
  LIST_REMOVE(origin, link);
  free(origin);
  open_capture_count--;
  return true;
}

// Destroying the stream that began a capture ends it.
void abort_capture(CUstream virtual_handle) {
  struct stream *stream =
      remove_capture_origin(virtual_handle) ? find_stream(virtual_handle) : NULL;
  struct recording *recording = stream ? stream->recording : NULL;
  if (recording) close_recording(recording), release_recording(recording);
}

// The program continues an open capture, so if `is_open` its own event is recorded too.
static CUresult recreate_event_record(struct instance *instance, const struct recording *recording,
                                      const struct entry *entry, CUstream stream,
                                      CUevent *created_event, bool is_open) {
  TRY(instance->driver.cuEventCreate(created_event, CU_EVENT_DISABLE_TIMING));
  TRY(instance->driver.cuEventRecord(*created_event, stream));
  struct event *event = is_open ? find_event(entry->event_record.event) : NULL;
  if (!event || event->capture_id != recording->id) return CUDA_SUCCESS;
  return instance->driver.cuEventRecord(event->object.driver_handles[instance->slot], stream);
}

static CUresult recreate_external_event(struct instance *instance, const struct entry *entry,
                                        CUstream stream) {
  CUevent event;
  TRY(get_external_event(instance, entry->external_event.virtual_handle,
                         entry->external_event.serial, &event));
  return entry->kind == EXTERNAL_RECORD
             ? instance->driver.cuEventRecordWithFlags(event, stream, CU_EVENT_RECORD_EXTERNAL)
             : instance->driver.cuStreamWaitEvent(stream, event, CU_EVENT_WAIT_EXTERNAL);
}

static CUresult recreate_node(struct instance *instance, const struct entry *entry,
                              CUstream stream) {
  switch (entry->kind) {
    case UPLOAD:
    case DOWNLOAD: return submit_captured_transfer(instance, entry, stream);
    case EXTERNAL_RECORD:
    case EXTERNAL_WAIT: return recreate_external_event(instance, entry, stream);
    case MEMORY_OPERATIONS:
      return submit_memory_operations(instance, (const memory_operation *)entry->data,
                                      entry->memory_operations.count, stream);
    default: return submit_entry(instance, entry, stream, true);
  }
}

// Uses relaxed mode, since another thread may end the capture.
static CUresult replay_capture(struct instance *instance, const struct recording *recording,
                               CUstream *streams, bool is_open) {
  CUevent *events = calloc(recording->event_count + 1, sizeof *events);
  if (!events) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result =
      instance->driver.cuStreamBeginCapture_v2(streams[0], CU_STREAM_CAPTURE_MODE_RELAXED);
  FOR_EACH_ENTRY(entry, &recording->entries) {
    CUstream stream = streams[entry->stream_index];
    if (result) break;
    if (entry->kind == EVENT_RECORD) {
      result = recreate_event_record(instance, recording, entry, stream,
                                     &events[entry->event_record.event_index], is_open);
    } else if (entry->kind == EVENT_WAIT) {
      result =
          instance->driver.cuStreamWaitEvent(stream, events[entry->event_record.event_index], 0);
    } else {
      result = recreate_node(instance, entry, stream);
    }
  }
  for (uint32_t i = 0; events[i]; i++) instance->driver.cuEventDestroy_v2(events[i]);
  free(events);
  return result;
}

// A kernel node inherits its stream's priority, which is not recorded: it only affects scheduling.
CUresult recreate_captured_graph(struct instance *instance, const struct recording *recording,
                                 CUgraph *graph) {
  CUstream *streams = calloc(recording->stream_count + 1, sizeof *streams);
  CUresult result = streams ? update_function_configuration(instance) : CUDA_ERROR_OUT_OF_MEMORY;
  for (uint32_t i = 0; !result && i < recording->stream_count; i++)
    result = instance->driver.cuStreamCreate(&streams[i], CU_STREAM_NON_BLOCKING);
  if (!result) {
    result = replay_capture(instance, recording, streams, false);
    CUresult end_result = instance->driver.cuStreamEndCapture(streams[0], graph);
    result = result ?: end_result;
  }
  for (uint32_t i = 0; streams && streams[i]; i++) instance->driver.cuStreamDestroy_v2(streams[i]);
  free(streams);
  return result;
}

// Whether the program holds parts of a capture that would not survive `migrate_captures`.
bool has_exposed_capture(void) {
  FOR_EACH_IN_LIST(recording, &open_recordings) {
    if (recording->is_exposed) return true;
    for (uint32_t i = 0; i < recording->stream_count; i++)
      if (!recording->streams[i]) return true;
  }
  return false;
}

// Recreates each open capture on the program's own streams.
CUresult migrate_captures(struct instance *instance) {
  FOR_EACH_IN_LIST(recording, &open_recordings) {
    CUstream streams[recording->stream_count];
    for (uint32_t i = 0; i < recording->stream_count; i++)
      streams[i] = recording->streams[i]->object.driver_handles[instance->slot];
    TRY(replay_capture(instance, recording, streams, true));
  }
  return CUDA_SUCCESS;
}

static struct event *find_tracked_event(CUevent virtual_handle) {
  struct event *event = find_event(virtual_handle);
  if (!event) disable_protection("the program uses an untracked event");
  return event;
}

// A launch waits for the event's last record before the launch, so submission order keeps the
// dependency, as it does outside graphs.
static CUresult capture_external_event(struct instance *instance, struct stream *stream,
                                       struct event *event, enum entry_kind kind) {
  if (FIND_IN_LIST(each, &open_recordings, each->id == event->capture_id))
    return disable_protection(
        "a capture uses one event both within it and externally; use two events");
  struct entry *entry =
      (event = prebuild_event(instance, event)) ? append_entry(stream, kind, 0) : NULL;
  if (entry)
    entry->external_event =
        (__typeof__(entry->external_event)){event->object.virtual_handle, event->serial};
  return CUDA_SUCCESS;
}

CUresult record_event_record(struct instance *instance, CUevent virtual_handle,
                             struct stream *stream, unsigned flags) {
  struct event *event = find_tracked_event(virtual_handle);
  if (!event) return CUDA_SUCCESS;
  if (flags && stream->recording)
    return capture_external_event(instance, stream, event, EXTERNAL_RECORD);
  if (pending_callback_count && !stream->recording) record_work_after_callbacks(stream, false);
  event->capture_id = 0;
  event->is_recorded = !stream->recording;
  return stream->recording ? capture_event_record(stream, event) : CUDA_SUCCESS;
}

CUresult record_event_wait(struct instance *instance, CUevent virtual_handle, struct stream *stream,
                           unsigned flags) {
  struct event *event = find_tracked_event(virtual_handle);
  if (event && flags && stream->recording)
    return capture_external_event(instance, stream, event, EXTERNAL_WAIT);
  return event && event->capture_id ? capture_event_wait(stream, event) : CUDA_SUCCESS;
}
