#include "api/copy_waits.h"

#include "core/address_space.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "journal/callback_order.h"
#include "journal/recording.h"
#include "memory/pinned.h"
#include "objects/pass.gen.h"
#include "record/strided.h"
#include "record/transfer.h"

static CUresult synchronize_stream(CUstream stream) {
  TRY(FORWARD_AS("cuStreamSynchronize", pass_cuStreamSynchronize(instance, stream)));
  record_finished_work();
  return CUDA_SUCCESS;
}

// If the copy would block, synchronizes the stream first. Otherwise the copy would hold the big
// lock until the earlier work had finished.
CUresult wait_before_copy(CUstream virtual_handle, CUdeviceptr destination, CUdeviceptr source,
                          bool is_async) {
  if (open_capture_count || (is_in_arena(destination) && (is_async || is_in_arena(source))))
    return CUDA_SUCCESS;
  lock();
  bool would_block = is_device_address(destination) ? !is_async && !is_device_address(source)
                                                    : !is_async || !find_pinned_buffer(destination);
  unlock();
  return would_block ? synchronize_stream(virtual_handle) : CUDA_SUCCESS;
}

#define WAIT_BEFORE_STRIDED_COPY(stream, copy, is_async)                    \
  (copy ? wait_before_copy(stream, COPY_OPERAND(copy, dst, 0, 0).address,   \
                           COPY_OPERAND(copy, src, 0, 0).address, is_async) \
        : CUDA_SUCCESS)

CUresult wait_before_copy_2d(CUstream stream, const CUDA_MEMCPY2D *copy, bool is_async) {
  return WAIT_BEFORE_STRIDED_COPY(stream, copy, is_async);
}

CUresult wait_before_copy_3d(CUstream stream, const CUDA_MEMCPY3D *copy, bool is_async) {
  return WAIT_BEFORE_STRIDED_COPY(stream, copy, is_async);
}

// Waits for earlier work outside the big lock, as `wait_before_copy` does.
CUresult wait_before_attributed_copy_3d(CUstream stream, const CUDA_MEMCPY3D_BATCH_OP *copy) {
  if (open_capture_count || !copy || !has_pointer_operands(copy)) return CUDA_SUCCESS;
  lock();
  bool would_block = needs_synchronization(copy);
  unlock();
  return would_block ? synchronize_stream(stream) : CUDA_SUCCESS;
}

CUresult wait_before_attributed_copy(CUstream stream, CUdeviceptr destination, CUdeviceptr source,
                                     size_t size, const CUmemcpyAttributes *attributes) {
  CUDA_MEMCPY3D_BATCH_OP copy = describe_copy(destination, source, size, attributes);
  return wait_before_attributed_copy_3d(stream, &copy);
}

CUresult wait_before_batch(CUstream stream, const struct copy_batch *batch) {
  if (open_capture_count) return CUDA_SUCCESS;
  lock();
  bool would_block = batch_needs_synchronization(batch);
  unlock();
  return would_block ? synchronize_stream(stream) : CUDA_SUCCESS;
}
