#include "journal/stream.h"

#include "core/instance.h"

uint64_t submission_count;

struct stream *busy_streams;
_Atomic bool has_scratch_stream;

// Under the big lock, with no capture open. After a sticky error, no work is pending.
bool has_pending_work(struct instance *instance) {
  if (instance->driver.cuCtxPushCurrent_v2(instance->context)) return false;
  bool is_pending = instance->driver.cuStreamQuery(instance->stream) == CUDA_ERROR_NOT_READY;
  for (struct stream *stream = busy_streams; stream && !is_pending; stream = stream->next_busy)
    is_pending = instance->driver.cuStreamQuery(stream->object.driver_handles[instance->slot]) ==
                 CUDA_ERROR_NOT_READY;
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return is_pending;
}

void leave_capture(struct stream *stream) {
  if (stream->recording) stream->recording->streams[stream->stream_index] = NULL;
  stream->recording = NULL;
}
