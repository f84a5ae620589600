// The exports for stream-ordered allocation; see objects/pools.h.
#include <stdbool.h>
#include <stddef.h>

#include "api/device_claim.h"
#include "api/memory_pressure.h"
#include "api/per_thread_stream.h"
#include "base/driver.gen.h"
#include "core/address_space.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "objects/deferred_free.h"
#include "objects/pass.gen.h"
#include "objects/pools.h"

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  claim_current_device();
  if (stream == CU_STREAM_PER_THREAD) stream = get_per_thread_stream();
  return ALLOCATE_WITH_RETRY(size, allocate_from_pool(instance, address, size, pool, stream));
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream) {
  return cuMemAllocFromPoolAsync(address, size, NULL, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  if (stream == CU_STREAM_PER_THREAD) stream = get_per_thread_stream();
  if (!is_chunk_address(address)) return FORWARD(pass_cuMemFreeAsync(instance, address, stream));
  lock();
  bool is_pooled = return_to_pool(address, stream);
  unlock();
  return is_pooled ? CUDA_SUCCESS : free_allocation(address, false);
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t min_bytes_to_keep) {
  if (get_pooled_bytes() > min_bytes_to_keep) TRY(drain_pools());
  return FORWARD(pass_cuMemPoolTrimTo(instance, pool, min_bytes_to_keep));
}
