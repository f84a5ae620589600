#include "record/batch.h"

#include "core/errors.h"
#include "core/instance.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "record/strided.h"

// Call with ascending `index`. `*attribute_index` must start at 0.
static CUDA_MEMCPY3D_BATCH_OP get_batch_copy(const struct copy_batch *batch, size_t index,
                                             size_t *attribute_index) {
  if (batch->operations) return batch->operations[index];
  while (*attribute_index + 1 < batch->attribute_count &&
         batch->first_indices[*attribute_index + 1] <= index)
    ++*attribute_index;
  return describe_copy(batch->destinations[index], batch->sources[index], batch->sizes[index],
                       batch->attribute_count ? &batch->attributes[*attribute_index] : NULL);
}

static bool has_arrays(const struct copy_batch *batch) {
  return batch->operations ||
         (batch->destinations && batch->sources && batch->sizes &&
          (!batch->attribute_count || (batch->attributes && batch->first_indices)));
}

// Under the big lock. The driver has not validated `batch` yet.
bool batch_needs_synchronization(const struct copy_batch *batch) {
  for (size_t i = 0, attribute_index = 0; has_arrays(batch) && i < batch->count; i++) {
    CUDA_MEMCPY3D_BATCH_OP copy = get_batch_copy(batch, i, &attribute_index);
    if (has_pointer_operands(&copy) && needs_synchronization(&copy)) return true;
  }
  return false;
}

CUresult record_batch(struct instance *instance, struct stream *stream,
                      const struct copy_batch *batch) {
  size_t previous_size = journal.size;
  for (size_t i = 0, attribute_index = 0; i < batch->count && is_protecting(); i++) {
    CUDA_MEMCPY3D_BATCH_OP copy = get_batch_copy(batch, i, &attribute_index);
    TRY(drop_entries_on_error(record_attributed_copy_3d(instance, stream, &copy), previous_size));
  }
  return CUDA_SUCCESS;
}
