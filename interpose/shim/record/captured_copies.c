#include "record/captured_copies.h"

#include <string.h>

#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "memory/pinned.h"
#include "objects/variables.h"
#include "record/pinned_arguments.h"
#include "record/staging.h"
#include "record/transfer.h"

#define SNAPSHOT_FAILURE_REASON "a graph's copies of pinned memory cannot be snapshotted"

enum { MAX_TRANSFERS = 64 };  // each adds a kernel to every launch

static CUdeviceptr get_host_address(const struct entry *transfer) {
  return transfer->kind == UPLOAD ? transfer->copy.source : transfer->copy.destination;
}

// Returns whether the range is in one pinned buffer. A DOWNLOAD marks that as written.
static bool use_pinned_range(enum entry_kind kind, CUdeviceptr address, size_t size) {
  struct pinned_buffer *buffer = find_pinned_buffer(address);
  if (buffer && kind == DOWNLOAD) buffer->is_written_by_device = true;
  return buffer && size <= (uintptr_t)buffer->start + buffer->size - address;
}

CUresult capture_copy(struct instance *instance, struct stream *stream, CUdeviceptr destination,
                      CUdeviceptr source, size_t size, bool is_async) {
  bool is_to_device = is_device_address(destination), is_from_device = is_device_address(source);
  if (!size || (is_to_device && is_from_device))
    return record_copy(instance, stream, destination, source, size, is_async);
  enum entry_kind kind = is_to_device ? UPLOAD : DOWNLOAD;
  if (!is_async || is_to_device == is_from_device ||
      !use_pinned_range(kind, is_to_device ? source : destination, size))
    return disable_protection(
        "a graph copies pageable memory, or within host memory; copy between pinned and device "
        "memory");
  struct entry *entry = append_entry(stream, kind, 0);
  if (entry) entry->copy = (__typeof__(entry->copy)){destination, source, size, NULL};
  return CUDA_SUCCESS;
}

// For a new capture. Pinned memory must be registered in `instance`.
CUresult submit_captured_transfer(struct instance *instance, const struct entry *entry,
                                  CUstream stream) {
  return instance->driver.cuMemcpyAsync(translate_address(instance, entry->copy.destination),
                                        translate_address(instance, entry->copy.source),
                                        entry->copy.size, stream);
}

static bool share_host_bytes(const struct entry *first, const struct entry *second) {
  return get_host_address(first) < get_host_address(second) + second->copy.size &&
         get_host_address(second) < get_host_address(first) + first->copy.size;
}

// Whether work outside the graph can be ordered against a point inside it.
bool has_external_order(const struct recording *recording) {
  FOR_EACH_ENTRY(entry, &recording->entries)
    if (entry->kind == EXTERNAL_RECORD || entry->kind == EXTERNAL_WAIT ||
        entry->kind == MEMORY_OPERATIONS)
      return true;
  return false;
}

// Returns why snapshots before and after the graph would not hold the copied bytes, or NULL.
const char *check_captured_transfers(const struct recording *recording) {
  const struct entry *transfers[MAX_TRANSFERS];
  size_t count = 0;
  FOR_EACH_ENTRY(entry, &recording->entries) {
    if (!is_transfer(entry)) continue;
    if (count == MAX_TRANSFERS)
      return "a graph has more than 64 copies, or rows, of pinned memory; merge them";
    for (size_t i = 0; i < count; i++)
      if (transfers[i]->kind == DOWNLOAD && share_host_bytes(transfers[i], entry))
        return "a graph reuses pinned bytes that it has downloaded; give each download its own "
               "range";
    transfers[count++] = entry;
  }
  return count && has_external_order(recording)
             ? "a graph has both copies of pinned memory and external "
               "events or memory operations; move the copies out of it"
             : NULL;
}

bool has_transfer_in(const struct recording *recording,
                     const struct pinned_arguments *pinned_arguments) {
  FOR_EACH_ENTRY(entry, &recording->entries)
    if (is_transfer(entry) && is_in_pinned_arguments(pinned_arguments, get_host_address(entry)))
      return true;
  return false;
}

static CUresult enqueue_snapshots(struct instance *instance, struct stream *stream,
                                  const struct entry *launch, enum entry_kind kind) {
  struct snapshot *const *snapshot = (struct snapshot *const *)launch->data;
  FOR_EACH_ENTRY(entry, &launch->graph.recording->entries) {
    if (entry->kind == kind)
      TRY(enqueue_host_snapshot(instance, stream->object.driver_handles[instance->slot],
                                (const char *)get_host_address(entry), entry->copy.size,
                                *snapshot));
    snapshot += is_transfer(entry);
  }
  return CUDA_SUCCESS;
}

// Allocates all of the launch's snapshots. Any error that is not sticky has opened a gap.
CUresult snapshot_graph_sources(struct instance *instance, struct stream *stream,
                                struct entry *launch) {
  struct snapshot **snapshot = (struct snapshot **)launch->data;
  FOR_EACH_ENTRY(entry, &launch->graph.recording->entries) {
    if (!is_transfer(entry)) continue;
    if (!use_pinned_range(entry->kind, get_host_address(entry), entry->copy.size) ||
        !(*snapshot++ = allocate_snapshot(entry->copy.size)))
      return open_gap(SNAPSHOT_FAILURE_REASON), CUDA_ERROR_OUT_OF_MEMORY;
  }
  CUresult result = enqueue_snapshots(instance, stream, launch, UPLOAD);
  if (result && !is_sticky_error(result)) open_gap(SNAPSHOT_FAILURE_REASON);
  return result;
}

// The graph has been launched, so a sticky error is left for the program's next call.
void snapshot_graph_destinations(struct instance *instance, struct stream *stream,
                                 const struct entry *launch) {
  CUresult result = enqueue_snapshots(instance, stream, launch, DOWNLOAD);
  if (result && !is_sticky_error(result)) open_gap(SNAPSHOT_FAILURE_REASON);
}
