#include "api/per_thread_stream.h"

#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "ipc/process_state.h"
#include "objects/context.h"
#include "objects/pass.gen.h"
#include "objects/streams.h"

static CUresult create_blocking_stream(struct instance *instance, CUstream *stream) {
  TRY(pass_cuStreamCreate(instance, stream, CU_STREAM_DEFAULT));
  return RECORD(record_stream(instance, *stream, CU_STREAM_DEFAULT, 0));
}

// Returns a stream to substitute for CU_STREAM_PER_THREAD. Like that stream, a blocking stream
// synchronizes only with the legacy stream. In other contexts, and before a GPU is claimed, there
// is no substitute.
CUstream get_per_thread_stream(void) {
  if (claimed_device == NO_DEVICE || is_on_other_device()) return CU_STREAM_PER_THREAD;
  if (thread.stream_context_generation != primary_context.generation)
    thread.per_thread_stream = NULL;
  if (!thread.per_thread_stream && is_protecting() &&
      !FORWARD_AS("cuStreamCreate", create_blocking_stream(instance, &thread.per_thread_stream)))
    thread.stream_context_generation = primary_context.generation;
  if (thread.per_thread_stream && (is_protecting() || is_in_primary_context()))
    return thread.per_thread_stream;
  return CU_STREAM_PER_THREAD;
}
