// Batched copies. Each is recorded like a single copy with attributes. The copies of a batch must
// not depend on each other, so replay may run them in any order.
#pragma once

#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/stream.h"

// The arguments of cuMemcpyBatchAsync, or `operations` for cuMemcpy3DBatchAsync.
struct copy_batch {
  size_t count;
  const CUDA_MEMCPY3D_BATCH_OP *operations;
  const CUdeviceptr *destinations, *sources;
  const size_t *sizes;
  const CUmemcpyAttributes *attributes;
  const size_t *first_indices;  // of the copies that each element of `attributes` applies to
  size_t attribute_count;
};

bool batch_needs_synchronization(const struct copy_batch *batch);
CUresult record_batch(struct instance *instance, struct stream *stream,
                      const struct copy_batch *batch);
