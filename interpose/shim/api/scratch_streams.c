// Scratch streams, for work whose results their owner can compute again, such as the scans of a
// `Session`. Such work is not journaled. After a recovery it is dropped, because its memory is
// stale, so the owner compares `concordia_get_recovery_count` and starts again on a new stream.
#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "base/macros.h"
#include "core/dispatch.h"
#include "core/handle_table.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/process_state.h"
#include "journal/stream.h"
#include "objects/modules.h"
#include "objects/streams.h"

EXPORT uint64_t concordia_get_recovery_count(void) { return recovery_count; }

// Returns false if the process is not protected. `expected_recovery_count` is the owner's count.
EXPORT bool concordia_mark_scratch_stream(CUstream virtual_handle,
                                          uint64_t expected_recovery_count) {
  lock();
  // The owner would read memory that a recovery has rolled back to the baseline.
  if (step_retry_enabled)
    disable_protection("a Session has a GPU region under step retry; use host regions");
  struct stream *stream = is_protecting() ? find_stream(virtual_handle) : NULL;
  if (stream) {
    has_scratch_stream = stream->is_scratch = true;
    stream->expected_recovery_count = expected_recovery_count;
  }
  unlock();
  return stream;
}

// For a module that only scratch streams use. Its variables are neither saved nor restored.
EXPORT CUresult concordia_load_scratch_module(CUmodule *virtual_handle, const void *image) {
  is_loading_scratch_module = true;
  CUresult result = cuModuleLoadData(virtual_handle, image);
  is_loading_scratch_module = false;
  return result;
}

// No journaled work has used the module, so no gap opens.
EXPORT CUresult concordia_unload_scratch_module(CUmodule virtual_handle) {
  lock();
  struct object *module = find_module(virtual_handle);
  FOR_EACH_OBJECT(object)
    if (get_root_object(object) == module) object->needed_until = 0;
  unlock();
  return cuModuleUnload(virtual_handle);
}
