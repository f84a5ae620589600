// Creates and destroys streams and events. The calls that take a stream are in work.c.
#include "driver.h"

Stream *create_stream(Context *context, bool blocking) {
  Stream *stream = create_object(STREAM, sizeof *stream, context);
  static unsigned long long stream_count;
  stream->id = ++stream_count;
  stream->context = context;
  stream->blocking = blocking;
  return stream;
}

CUresult find_stream(CUstream handle, Stream **stream) {
  if (handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    REQUIRE_HANDLE(handle, STREAM);
    *stream = handle;
    return CUDA_SUCCESS;
  }
  TRY(check_precondition(IN_CONTEXT));
  unsigned thread = handle == CU_STREAM_LEGACY ? 0 : get_thread_id();
  Stream **link = &get_current_context()->default_streams;
  while (*link && (*link)->thread != thread) link = &(*link)->next_default;
  if (!*link) {
    *link = create_stream(get_current_context(), true);
    (*link)->legacy = !thread;
    (*link)->thread = thread;
  }
  *stream = *link;
  return CUDA_SUCCESS;
}

API(cuStreamCreateWithPriority, CUstream *stream, unsigned flags, int priority) {
  ENTER(IN_CONTEXT);
  REQUIRE(flags <= CU_STREAM_NON_BLOCKING);
  *stream = create_stream(get_current_context(), !flags);
  (*stream)->priority = priority;
  static size_t priority_stream_count;
  (*stream)->shares_queue =
      priority && priority_stream_count++ < get_setting("FAKE_SHARED_QUEUE_STREAMS", 0);
  return CUDA_SUCCESS;
}

API(cuStreamCreate, CUstream *stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

API(cuStreamDestroy, CUstream stream) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(stream, STREAM);
  if (stream->capture && !stream->stream_index) end_capture(stream, &(Graph *){NULL});
  return destroy_object(stream, STREAM);
}

API(cuEventCreate, CUevent *event, unsigned flags) {
  ENTER(IN_CONTEXT);
  *event = create_object(EVENT, sizeof **event, get_current_context());
  (*event)->flags = flags;
  return CUDA_SUCCESS;
}

API(cuEventDestroy, CUevent event) {
  ENTER(HEALTHY);
  return destroy_object(event, EVENT);
}

API(cuEventQuery, CUevent event) {
  ENTER(HEALTHY);
  TRY(allow_event_wait(event));
  return query_sync_point(event->sync_point);
}

API(cuEventSynchronize, CUevent event) {
  ENTER(HEALTHY);
  TRY(allow_event_wait(event));
  return wait_for_sync_point(event->sync_point);
}

static CUresult check_timestamp(Event *event) {
  REQUIRE_HANDLE(event, EVENT);
  if (!event->sync_point.stream || event->flags & CU_EVENT_DISABLE_TIMING)
    return CUDA_ERROR_INVALID_HANDLE;
  return query_sync_point(event->sync_point);
}

API(cuEventElapsedTime, float *milliseconds, CUevent start, CUevent end) {
  ENTER(HEALTHY);
  TRY(check_timestamp(start));
  TRY(check_timestamp(end));
  *milliseconds = end->milliseconds - start->milliseconds;
  return CUDA_SUCCESS;
}
