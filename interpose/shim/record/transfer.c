#include "record/transfer.h"

#include <string.h>

#include "base/clock.h"
#include "base/macros.h"
#include "core/address_space.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/callback_order.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/parallel_copy.h"
#include "journal/stream.h"
#include "memory/pinned.h"
#include "objects/variables.h"
#include "record/pinned_arguments.h"
#include "record/pointer_tables.h"

#define MIN_TIMED_COPY_BYTES MIB

bool is_device_address(CUdeviceptr address) {
  return is_in_arena(address) || mark_variable_used(address);
}

CUresult record_fill(struct stream *stream, CUdeviceptr destination, unsigned value, unsigned width,
                     size_t count) {
  if (!count) return CUDA_SUCCESS;
  if (is_step_work(stream)) return record_step_write(destination);
  if (!is_device_address(destination))
    return report_unrecordable_work(stream, "the GPU fills host memory");
  struct entry *entry = append_entry(stream, FILL, 0);
  if (entry) entry->fill = (__typeof__(entry->fill)){destination, count, value, width};
  return CUDA_SUCCESS;
}

// The program may reuse its buffer as soon as the copy has run, and the shim cannot tell when that
// is. So the stream copies `source` a second time, into the snapshot, and then sets `done`.
static CUresult enqueue_transfer_snapshot(struct instance *instance, struct stream *stream,
                                          enum entry_kind kind, CUdeviceptr source, size_t size,
                                          struct snapshot **created) {
  CUstream driver_handle = stream->object.driver_handles[instance->slot];
  struct snapshot *snapshot = *created = allocate_snapshot(size);
  if (!snapshot) return CUDA_SUCCESS;
  if (kind == UPLOAD)
    return enqueue_host_snapshot(instance, driver_handle, (const char *)source, size, snapshot);
  TRY(instance->driver.cuMemcpyDtoHAsync_v2(snapshot->bytes, translate_address(instance, source),
                                            size, driver_handle));
  return instance->driver.cuStreamWriteValue32_v2(driver_handle, (CUdeviceptr)&snapshot->done, true,
                                                  0);
}

// For an upload or a download whose bytes in host memory are final.
static void append_transfer(struct stream *stream, enum entry_kind kind, CUdeviceptr destination,
                            CUdeviceptr source, size_t size) {
  uint64_t start_ns = size >= MIN_TIMED_COPY_BYTES ? get_time_ns() : 0;
  for (size_t offset = 0; offset < size; offset += MAX_ENTRY_BYTES) {
    size_t part_size = size - offset < MAX_ENTRY_BYTES ? size - offset : MAX_ENTRY_BYTES;
    struct entry *entry = append_entry(stream, kind, part_size);
    if (!entry) break;
    entry->copy = (__typeof__(entry->copy)){destination + offset, source + offset, part_size, NULL};
    copy_in_parallel(entry->data, (char *)(kind == UPLOAD ? source : destination) + offset,
                     part_size);
  }
  if (start_ns) shared_page->costs.copy_ns += get_time_ns() - start_ns;
}

CUresult record_copy(struct instance *instance, struct stream *stream, CUdeviceptr destination,
                     CUdeviceptr source, size_t size, bool is_async) {
  if (!size) return CUDA_SUCCESS;
  enum entry_kind kind = !is_device_address(destination) ? DOWNLOAD
                         : is_device_address(source)     ? COPY
                                                         : UPLOAD;
  CUdeviceptr host = kind == UPLOAD ? source : destination,
              device = kind == UPLOAD ? destination : source;
  struct pinned_buffer *buffer = is_async && kind != COPY ? find_pinned_buffer(host) : NULL;
  if (buffer && kind == DOWNLOAD) buffer->is_written_by_device = true;
  if (is_step_work(stream)) return record_step_write(destination);
  if (kind != COPY && stream->recording) return disable_protection("a graph copies host memory");
  if (!is_device_address(device))
    return report_unrecordable_work(stream, "the GPU copies within host memory");
  if (kind == UPLOAD) track_uploaded_table(destination, (const void *)source, size);

  // A pinned source is final when the call is made, unless queued work can still write to it. In a
  // gap, the queued work is unknown.
  struct snapshot *snapshot = NULL;
  if (buffer && !has_new_hole &&
      (buffer->is_written_by_device || pending_callback_count || state == GAP)) {
    CUresult result = enqueue_transfer_snapshot(instance, stream, kind, source, size, &snapshot);
    if (is_sticky_error(result)) return result;
    if (result) return report_unrecordable_work(stream, "a transfer cannot be snapshotted");
    if (!snapshot) return report_unrecordable_work(stream, JOURNAL_FULL_REASON);
  }
  if (kind != COPY && !snapshot)
    return append_transfer(stream, kind, destination, source, size), CUDA_SUCCESS;
  struct entry *entry = append_entry(stream, kind, 0);
  if (entry) entry->copy = (__typeof__(entry->copy)){destination, source, size, snapshot};
  return CUDA_SUCCESS;
}

// A recovery would undo a step's write to a module variable, and no retry would repeat it.
CUresult record_step_write(CUdeviceptr destination) {
  if (!is_in_arena(destination) && mark_variable_used(destination))
    open_gap("a step wrote to a module variable");
  return CUDA_SUCCESS;
}

// Host code may use a download as a size or an index, where zeros are safer than stale bytes.
CUresult drop_copy(CUdeviceptr destination, size_t size) {
  if (destination && !is_in_arena(destination) && !mark_variable_used(destination))
    memset((void *)destination, 0, size);
  return CUDA_SUCCESS;
}
