#include "record/strided.h"

#include "core/address_space.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "memory/pinned.h"
#include "objects/variables.h"
#include "record/captured_copies.h"
#include "record/transfer.h"

enum { MAX_ROWS = 16384 };

// Returns `result`. After an error the whole call is repeated, so the entries that it has appended
// since the journal had `previous_size` are dropped.
CUresult drop_entries_on_error(CUresult result, size_t previous_size) {
  if (result && journal.size > previous_size) journal.size = previous_size;
  return result;
}

static CUresult record_rows(struct instance *instance, struct stream *stream,
                            struct copy_operand destination, struct copy_operand source,
                            size_t width, size_t height, size_t depth, bool is_async) {
  if (destination.pitch == width && source.pitch == width) width *= height, height = 1;
  if (height * depth > MAX_ROWS)
    return report_unrecordable_work(stream, "a copy has more than 16384 rows");
  size_t previous_size = journal.size;
  for (size_t z = 0; z < depth; z++) {
    for (size_t y = 0; y < height && is_protecting(); y++) {
      CUresult result = record_or_capture_copy(
          instance, stream, destination.address + (z * destination.height + y) * destination.pitch,
          source.address + (z * source.height + y) * source.pitch, width, is_async);
      TRY(drop_entries_on_error(result, previous_size));
    }
  }
  return CUDA_SUCCESS;
}

CUresult record_copy_2d(struct instance *instance, struct stream *stream, const CUDA_MEMCPY2D *copy,
                        bool is_async) {
  return record_rows(instance, stream, COPY_OPERAND(copy, dst, 0, 0), COPY_OPERAND(copy, src, 0, 0),
                     copy->WidthInBytes, copy->Height, 1, is_async);
}

CUresult record_copy_3d(struct instance *instance, struct stream *stream, const CUDA_MEMCPY3D *copy,
                        bool is_async) {
  return record_rows(instance, stream, COPY_OPERAND(copy, dst, copy->dstZ, copy->dstHeight),
                     COPY_OPERAND(copy, src, copy->srcZ, copy->srcHeight), copy->WidthInBytes,
                     copy->Height, copy->Depth, is_async);
}

CUresult record_fill_2d(struct stream *stream, CUdeviceptr destination, size_t pitch,
                        unsigned value, unsigned width, size_t count, size_t height) {
  if (pitch == count * width) count *= height, height = 1;
  if (height > MAX_ROWS) return report_unrecordable_work(stream, "a fill has more than 16384 rows");
  for (size_t y = 0; y < height; y++)
    TRY(record_fill(stream, destination + y * pitch, value, width, count));
  return CUDA_SUCCESS;
}

// cuMemcpy*WithAttributesAsync. Unlike cuMemcpyAsync, these may access pageable memory after they
// return, and may read a pinned source before they return.

static bool is_pageable(CUdeviceptr address) {
  return !is_in_arena(address) && !mark_variable_used(address) && !find_pinned_buffer(address);
}

// Whether the bytes to journal are final only once the stream has run the copy.
bool needs_synchronization(const CUDA_MEMCPY3D_BATCH_OP *copy) {
  return is_pageable(copy->dst.op.ptr.ptr) ||
         (copy->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM &&
          is_pageable(copy->src.op.ptr.ptr));
}

bool has_pointer_operands(const CUDA_MEMCPY3D_BATCH_OP *copy) {
  return copy->src.type == CU_MEMCPY_OPERAND_TYPE_POINTER &&
         copy->dst.type == CU_MEMCPY_OPERAND_TYPE_POINTER;
}

static struct copy_operand get_copy_operand(const CUmemcpy3DOperand *operand, CUextent3D extent) {
  return (struct copy_operand){operand->op.ptr.ptr, operand->op.ptr.rowLength ?: extent.width,
                               operand->op.ptr.layerHeight ?: extent.height};
}

CUresult record_attributed_copy_3d(struct instance *instance, struct stream *stream,
                                   const CUDA_MEMCPY3D_BATCH_OP *copy) {
  if (!has_pointer_operands(copy)) return disable_protection("the program copies an array");
  struct copy_operand destination = get_copy_operand(&copy->dst, copy->extent),
                      source = get_copy_operand(&copy->src, copy->extent);
  if (needs_synchronization(copy)) {
    // Synchronizing would invalidate an open capture.
    CUresult result =
        open_capture_count
            ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
            : instance->driver.cuStreamSynchronize(stream->object.driver_handles[instance->slot]);
    if (is_sticky_error(result)) return result;
    if (result)
      return report_unrecordable_work(stream, "a copy of pageable memory cannot be awaited");
  }
  // Only a stream-ordered read of the source may be repeated later by a snapshot.
  bool is_async = copy->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_STREAM ||
                  !find_pinned_buffer(source.address);
  return record_rows(instance, stream, destination, source, copy->extent.width, copy->extent.height,
                     copy->extent.depth, is_async);
}

CUDA_MEMCPY3D_BATCH_OP describe_copy(CUdeviceptr destination, CUdeviceptr source, size_t size,
                                     const CUmemcpyAttributes *attributes) {
  return (CUDA_MEMCPY3D_BATCH_OP){
      .src = {.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = source},
      .dst = {.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = destination},
      .extent = {size, 1, 1},
      .srcAccessOrder =
          attributes ? attributes->srcAccessOrder : CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
}

CUresult record_attributed_copy(struct instance *instance, struct stream *stream,
                                CUdeviceptr destination, CUdeviceptr source, size_t size,
                                const CUmemcpyAttributes *attributes) {
  CUDA_MEMCPY3D_BATCH_OP copy = describe_copy(destination, source, size, attributes);
  return record_attributed_copy_3d(instance, stream, &copy);
}
