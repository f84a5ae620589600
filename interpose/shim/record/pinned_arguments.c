#include "record/pinned_arguments.h"

#include <string.h>

#include "base/macros.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "ipc/supervisor_client.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"
#include "record/pointer_tables.h"

#define MAX_GATHER_BYTES (1024 * MIB)  // the offsets in `struct copy_range` have 32 bits

static CUresult enqueue_gather(struct instance *instance, CUstream stream, char *destination,
                               const char *source, size_t size) {
  struct copy_range ranges[RANGES_PER_LAUNCH] = {0};
  unsigned count = 0;
  for (size_t offset = 0, step = round_up(size / RANGES_PER_LAUNCH + 1, 128); offset < size;
       offset += step)
    ranges[count++] = (struct copy_range){(CUdeviceptr)source + offset,
                                          size - offset < step ? size - offset : step, offset};
  return launch_gather(instance, stream, (CUdeviceptr)destination, false, ranges, count);
}

// Uses a kernel, because a host-to-host cuMemcpyAsync would block the caller.
CUresult enqueue_host_snapshot(struct instance *instance, CUstream stream, const char *start,
                               size_t size, struct snapshot *snapshot) {
  for (size_t offset = 0; offset < size; offset += MAX_GATHER_BYTES)
    TRY(enqueue_gather(instance, stream, snapshot->bytes + offset, start + offset,
                       size - offset < MAX_GATHER_BYTES ? size - offset : MAX_GATHER_BYTES));
  return instance->driver.cuStreamWriteValue32_v2(stream, (CUdeviceptr)&snapshot->done, true, 0);
}

// Leaves `*created` NULL if the buffers get no snapshots. Otherwise it has the entry's lifetime.
CUresult snapshot_arguments_before_launch(struct instance *instance, struct stream *stream,
                                          const struct pinned_search *search,
                                          struct pinned_arguments **created) {
  const struct pinned_arguments *found = &search->found;
  TRY(download_pointer_tables(instance, stream, found));
  if (!can_snapshot(search)) return CUDA_SUCCESS;
  size_t size = (const char *)(found->items + found->count) - (const char *)found;
  struct snapshot *storage = allocate_snapshot(size);
  if (!storage) return CUDA_SUCCESS;
  struct pinned_arguments *copy = memcpy(storage->bytes, found, size);
  for (struct pinned_argument *argument = copy->items; argument < copy->items + copy->count;
       argument++)
    if (!(argument->before = allocate_snapshot(argument->size)) ||
        !(argument->after = allocate_snapshot(argument->size)))
      return CUDA_SUCCESS;
  for (struct pinned_argument *argument = copy->items; argument < copy->items + copy->count;
       argument++)
    TRY(enqueue_host_snapshot(instance, stream->object.driver_handles[instance->slot],
                              argument->start, argument->size, argument->before));
  shared_page->costs.argument_bytes += 2 * count_large_buffer_bytes(found);
  *created = copy;
  return CUDA_SUCCESS;
}

// The launch has been submitted, so a sticky error is left for the program's next call.
void snapshot_arguments_after_launch(struct instance *instance, struct stream *stream,
                                     const struct pinned_arguments *pinned_arguments) {
  CUresult result = CUDA_SUCCESS;
  for (const struct pinned_argument *argument = pinned_arguments->items;
       !result && argument < pinned_arguments->items + pinned_arguments->count; argument++)
    result = enqueue_host_snapshot(instance, stream->object.driver_handles[instance->slot],
                                   argument->start, argument->size, argument->after);
  if (result && !is_sticky_error(result))
    open_gap("pinned memory that a kernel uses cannot be snapshotted");
}
