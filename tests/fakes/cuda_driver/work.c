// The calls that use a stream. Compiled twice, once for each meaning of the null stream.
#include "driver.h"

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
#define NULL_STREAM CU_STREAM_PER_THREAD
#else
#define NULL_STREAM CU_STREAM_LEGACY
#endif

// Takes the lock, checks the context's health, and declares `stream`.
#define ON_STREAM(handle) \
  ENTER(HEALTHY);         \
  Stream *stream;         \
  TRY(find_stream((handle) ? (handle) : NULL_STREAM, &stream))

static CUresult synchronize_stream(Stream *stream) {
  TRY(allow_stream_wait(stream));
  return wait_for_sync_point(get_stream_sync_point(stream));
}

API(cuStreamSynchronize, CUstream handle) {
  ON_STREAM(handle);
  return synchronize_stream(stream);
}

API(cuStreamQuery, CUstream handle) {
  ON_STREAM(handle);
  TRY(allow_stream_wait(stream));
  return query_sync_point(get_stream_sync_point(stream));
}

API(cuStreamGetFlags, CUstream handle, unsigned *flags) {
  ON_STREAM(handle);
  *flags = stream->blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
  return CUDA_SUCCESS;
}

API(cuStreamGetPriority, CUstream handle, int *priority) {
  ON_STREAM(handle);
  *priority = stream->priority;
  return CUDA_SUCCESS;
}

API(cuStreamGetId, CUstream handle, unsigned long long *id) {
  ON_STREAM(handle);
  *id = stream->id;
  return CUDA_SUCCESS;
}

API(cuStreamGetAttribute, CUstream handle, CUstreamAttrID id, CUstreamAttrValue *value) {
  ON_STREAM(handle);
  REQUIRE(id < COUNT(stream->attributes));
  *value = stream->attributes[id];
  return CUDA_SUCCESS;
}

API(cuStreamSetAttribute, CUstream handle, CUstreamAttrID id, const CUstreamAttrValue *value) {
  ON_STREAM(handle);
  REQUIRE(id < COUNT(stream->attributes));
  stream->attributes[id] = *value;
  return CUDA_SUCCESS;
}

API(cuStreamCopyAttributes, CUstream handle, CUstream source_handle) {
  ON_STREAM(handle);
  Stream *source;
  TRY(find_stream(source_handle ? source_handle : NULL_STREAM, &source));
  memmove(stream->attributes, source->attributes, sizeof stream->attributes);
  return CUDA_SUCCESS;
}

API(cuStreamGetCtx, CUstream handle, CUcontext *context) {
  ON_STREAM(handle);
  *context = stream->context;
  return CUDA_SUCCESS;
}

API(cuEventRecord, CUevent event, CUstream handle) {
  ON_STREAM(handle);
  return record_event(stream, event);
}

API(cuEventRecordWithFlags, CUevent event, CUstream handle, unsigned flags) {
  ON_STREAM(handle);
  return flags ? capture_external_event(stream, RECORD, event) : record_event(stream, event);
}

API(cuStreamWaitEvent, CUstream handle, CUevent event, unsigned flags) {
  ON_STREAM(handle);
  return flags ? capture_external_event(stream, WAIT, event) : wait_event(stream, event);
}

static CUresult submit_word_op(CUstream handle, OpKind kind, CUdeviceptr address, uint64_t value,
                               size_t size, unsigned flags) {
  ON_STREAM(handle);
  REQUIRE(address % size == 0 && resolve_address(address, size));
  if (flags > CU_STREAM_WAIT_VALUE_NOR) return CUDA_ERROR_NOT_SUPPORTED;
  return submit(stream, (Op){.kind = kind, .word = {address, value, size, flags}});
}

#define WORD_OP(name, kind, Value)                                               \
  API(name, CUstream handle, CUdeviceptr address, Value value, unsigned flags) { \
    return submit_word_op(handle, kind, address, value, sizeof value, flags);    \
  }

WORD_OP(cuStreamWaitValue32, WAIT_VALUE, cuuint32_t)
WORD_OP(cuStreamWaitValue64, WAIT_VALUE, cuuint64_t)
WORD_OP(cuStreamWriteValue32, WRITE_VALUE, cuuint32_t)
WORD_OP(cuStreamWriteValue64, WRITE_VALUE, cuuint64_t)

API(cuStreamBatchMemOp, CUstream handle, unsigned count, CUstreamBatchMemOpParams *steps,
    unsigned flags) {
  REQUIRE(!flags && count < 256);
  for (CUstreamBatchMemOpParams *step = steps; step < steps + count; step++) {
#define CASE(name, call, field)                                                               \
  case CU_STREAM_MEM_OP_##name:                                                               \
    TRY(call(handle, step->waitValue.address, step->waitValue.field, step->waitValue.flags)); \
    break
    switch (step->operation) {
      CASE(WAIT_VALUE_32, cuStreamWaitValue32, value);
      CASE(WAIT_VALUE_64, cuStreamWaitValue64, value64);
      CASE(WRITE_VALUE_32, cuStreamWriteValue32, value);
      CASE(WRITE_VALUE_64, cuStreamWriteValue64, value64);
      case CU_STREAM_MEM_OP_BARRIER: break;
      default: return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}

API(cuLaunchHostFunc, CUstream handle, CUhostFn function, void *data) {
  ON_STREAM(handle);
  return submit(stream, (Op){.kind = HOST_CALL, .host = {.function = function, .data = data}});
}

API(cuStreamAddCallback, CUstream handle, CUstreamCallback callback, void *data, unsigned flags) {
  ON_STREAM(handle);
  REQUIRE(!flags);
  if (stream->capture) return allow_stream_wait(stream);
  return submit(stream, (Op){.kind = HOST_CALL, .host = {NULL, callback, handle, data}});
}

API(cuLaunchKernel, CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
    unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared, CUstream handle,
    void **params, void **extra) {
  ON_STREAM(handle);
  uint64_t threads = (uint64_t)block_x * block_y * block_z;
  REQUIRE(grid_x && grid_y && grid_z && threads && threads <= 1024);
  Op op;
  TRY(prepare_launch(function, shared, params, extra, &op));
  Object *owner = ((Object *)op.launch.module)->parent;
  if (owner->kind == CONTEXT && owner != &stream->context->object)
    return free(op.owned), CUDA_ERROR_INVALID_HANDLE;
  return submit(stream, op);
}

API(cuLaunchKernelEx, const CUlaunchConfig *config, CUfunction function, void **params,
    void **extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ,
                        config->blockDimX, config->blockDimY, config->blockDimZ,
                        config->sharedMemBytes, config->hStream, params, extra);
}

API(cuStreamBeginCapture, CUstream handle, CUstreamCaptureMode mode) {
  ON_STREAM(handle);
  return begin_capture(stream, mode);
}

API(cuStreamEndCapture, CUstream handle, CUgraph *graph) {
  ON_STREAM(handle);
  return end_capture(stream, graph);
}

API(cuStreamIsCapturing, CUstream handle, CUstreamCaptureStatus *status) {
  ON_STREAM(handle);
  return get_capture_info(stream, status, NULL, NULL);
}

API(cuStreamGetCaptureInfo, CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
    CUgraph *graph, const CUgraphNode **dependencies, const CUgraphEdgeData **edges,
    size_t *count) {
  ON_STREAM(handle);
  if (dependencies) *dependencies = NULL;  // graphs here have no edges
  if (edges) *edges = NULL;
  if (count) *count = 0;
  return get_capture_info(stream, status, id, graph);
}

API(cuGraphLaunch, CUgraphExec exec, CUstream handle) {
  ON_STREAM(handle);
  return launch_graph(exec, stream);
}

API(cuGraphUpload, CUgraphExec exec, CUstream handle) {
  ON_STREAM(handle);
  REQUIRE_HANDLE(exec, GRAPH_EXEC);
  return CUDA_SUCCESS;
}

// Copies and memsets block as the "API synchronization behavior" page of the driver's manual says.

typedef enum { ASYNC, SYNC } SyncMode;

static bool is_host_memory(CUdeviceptr address) {
  MemoryKind memory = get_memory_kind(address);
  return memory == PAGEABLE || memory == PINNED || memory == REGISTERED;
}

static CUresult classify_operand(CopyOperand *operand, CUmemorytype type, size_t width,
                                 size_t height) {
  operand->pageable = get_memory_kind(operand->address) == PAGEABLE &&
                      type != CU_MEMORYTYPE_DEVICE && !is_reserved(operand->address, 1);
  REQUIRE(operand->address && type != CU_MEMORYTYPE_ARRAY &&
          (height == 1 || operand->pitch >= width));
  REQUIRE(operand->pageable ||
          resolve_address(operand->address, (height - 1) * operand->pitch + width));
  return CUDA_SUCCESS;
}

static CopyOperand create_operand(CUmemorytype type, const void *host, CUdeviceptr device, size_t x,
                                  size_t y, size_t pitch) {
  CUdeviceptr base = type == CU_MEMORYTYPE_HOST ? (CUdeviceptr)host : device;
  return (CopyOperand){.address = base + y * pitch + x, .pitch = pitch};
}

static CUresult copy_rows(const CUDA_MEMCPY2D *c, CUstream handle, SyncMode mode) {
  ON_STREAM(handle);
  size_t width = c->WidthInBytes, height = c->Height;
  if (!width || !height) return CUDA_SUCCESS;
  CopyOperand to = create_operand(c->dstMemoryType, c->dstHost, c->dstDevice, c->dstXInBytes,
                                  c->dstY, c->dstPitch);
  CopyOperand from = create_operand(c->srcMemoryType, c->srcHost, c->srcDevice, c->srcXInBytes,
                                    c->srcY, c->srcPitch);
  TRY(classify_operand(&to, c->dstMemoryType, width, height));
  TRY(classify_operand(&from, c->srcMemoryType, width, height));
  Op op = {.kind = COPY, .copy = {to, from, width, height}};
  if (stream->capture) return mode == SYNC ? allow_stream_wait(stream) : submit(stream, op);

  bool to_host = is_host_memory(to.address), from_host = is_host_memory(from.address);
  bool staged = from.pageable && !to_host;
  if (staged) {
    if (mode == SYNC) TRY(synchronize_stream(stream));
    size_t size = (height - 1) * from.pitch + width;
    op.owned = memcpy(malloc(size), (void *)from.address, size);
    op.copy.from.address = (CUdeviceptr)op.owned;
  }
  TRY(submit(stream, op));
  bool is_blocking = mode == SYNC ? to_host || from_host : to.pageable || (to_host && from_host);
  return is_blocking && !staged ? wait_for_sync_point(get_stream_sync_point(stream)) : CUDA_SUCCESS;
}

#define TO(type, field, value) .dstMemoryType = CU_MEMORYTYPE_##type, .dst##field = value
#define FROM(type, field, value) .srcMemoryType = CU_MEMORYTYPE_##type, .src##field = value
#define COPIES(name, To, From, ...)                                                              \
  API(name, To to, From from, size_t size) {                                                     \
    return copy_rows(&(CUDA_MEMCPY2D){__VA_ARGS__, .WidthInBytes = size, .Height = 1}, 0, SYNC); \
  }
#define COPIES_ASYNC(name, To, From, ...)                                                      \
  API(name, To to, From from, size_t size, CUstream handle) {                                  \
    return copy_rows(&(CUDA_MEMCPY2D){__VA_ARGS__, .WidthInBytes = size, .Height = 1}, handle, \
                     ASYNC);                                                                   \
  }
#define COPY_PAIR(sync, async, ...) COPIES(sync, __VA_ARGS__) COPIES_ASYNC(async, __VA_ARGS__)

// clang-format off
COPY_PAIR(cuMemcpy, cuMemcpyAsync, CUdeviceptr, CUdeviceptr,
          TO(UNIFIED, Device, to), FROM(UNIFIED, Device, from))
COPY_PAIR(cuMemcpyHtoD, cuMemcpyHtoDAsync, CUdeviceptr, const void *,
          TO(DEVICE, Device, to), FROM(HOST, Host, from))
COPY_PAIR(cuMemcpyDtoH, cuMemcpyDtoHAsync, void *, CUdeviceptr,
          TO(HOST, Host, to), FROM(DEVICE, Device, from))
COPY_PAIR(cuMemcpyDtoD, cuMemcpyDtoDAsync, CUdeviceptr, CUdeviceptr,
          TO(DEVICE, Device, to), FROM(DEVICE, Device, from))
// clang-format on

API(cuMemcpy2D, const CUDA_MEMCPY2D *copy) { return copy_rows(copy, NULL, SYNC); }

API(cuMemcpy2DAsync, const CUDA_MEMCPY2D *copy, CUstream handle) {
  return copy_rows(copy, handle, ASYNC);
}

#if CUDA_VERSION >= 13050
API(cuLaunchHostFunc_v2, CUstream handle, CUhostFn function, void *data, unsigned sync_mode) {
  REQUIRE(sync_mode <= CU_HOST_TASK_SPINWAIT);
  return cuLaunchHostFunc(handle, function, data);
}
#endif

static CopyOperand get_layer(const CUmemcpy3DOperand *operand, CUextent3D extent, size_t z) {
  size_t pitch = operand->op.ptr.rowLength ?: extent.width;
  size_t height = operand->op.ptr.layerHeight ?: extent.height;
  return (CopyOperand){.address = operand->op.ptr.ptr + z * height * pitch, .pitch = pitch};
}

// Never blocks, even for pageable memory, and reads the source as late as `srcAccessOrder` allows.
static CUresult submit_attributed_copy(const CUDA_MEMCPY3D_BATCH_OP *copy, CUstream handle) {
  ON_STREAM(handle);
  REQUIRE(copy && copy->srcAccessOrder);
  size_t width = copy->extent.width, height = copy->extent.height;
  for (size_t z = 0; z < copy->extent.depth; z++) {
    CopyOperand to = get_layer(&copy->dst, copy->extent, z),
                from = get_layer(&copy->src, copy->extent, z);
    TRY(classify_operand(&to, CU_MEMORYTYPE_UNIFIED, width, height));
    TRY(classify_operand(&from, CU_MEMORYTYPE_UNIFIED, width, height));
    Op op = {.kind = COPY, .copy = {to, from, width, height}};
    if (copy->srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL &&
        is_host_memory(from.address)) {
      size_t size = (height - 1) * from.pitch + width;
      op.owned = memcpy(malloc(size), (void *)from.address, size);
      op.copy.from = (CopyOperand){(CUdeviceptr)op.owned, from.pitch, true};
    }
    TRY(submit(stream, op));
  }
  return CUDA_SUCCESS;
}

static CUresult submit_linear_copy(CUdeviceptr to, CUdeviceptr from, size_t size,
                                   const CUmemcpyAttributes *attributes, CUstream handle) {
  REQUIRE(attributes);
  CUDA_MEMCPY3D_BATCH_OP copy = {.src.op.ptr.ptr = from,
                                 .dst.op.ptr.ptr = to,
                                 .extent = {size, 1, 1},
                                 .srcAccessOrder = attributes->srcAccessOrder};
  return submit_attributed_copy(&copy, handle);
}

// A batch has no order of its own, so these run it backwards.

API(cuMemcpyBatchAsync, CUdeviceptr *to, CUdeviceptr *from, size_t *sizes, size_t count,
    CUmemcpyAttributes *attributes, size_t *first_indices, size_t attribute_count,
    CUstream handle) {
  REQUIRE((handle ?: NULL_STREAM) != CU_STREAM_LEGACY && to && from && sizes);
  REQUIRE(attributes && first_indices && attribute_count && !first_indices[0]);
  while (count--) {
    while (first_indices[attribute_count - 1] > count) attribute_count--;
    TRY(submit_linear_copy(to[count], from[count], sizes[count], &attributes[attribute_count - 1],
                           handle));
  }
  return CUDA_SUCCESS;
}

API(cuMemcpy3DBatchAsync, size_t count, CUDA_MEMCPY3D_BATCH_OP *copies, unsigned long long flags,
    CUstream handle) {
  REQUIRE((handle ?: NULL_STREAM) != CU_STREAM_LEGACY && copies && !flags);
  while (count--) TRY(submit_attributed_copy(&copies[count], handle));
  return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 13050
API(cuMemcpy3DWithAttributesAsync, CUDA_MEMCPY3D_BATCH_OP *copy, unsigned long long flags,
    CUstream handle) {
  REQUIRE(!flags);
  return submit_attributed_copy(copy, handle);
}

API(cuMemcpyWithAttributesAsync, CUdeviceptr to, CUdeviceptr from, size_t size,
    CUmemcpyAttributes *attributes, CUstream handle) {
  return submit_linear_copy(to, from, size, attributes, handle);
}
#endif

static CUresult submit_memset(CUdeviceptr address, uint32_t value, size_t width, size_t count,
                              CUstream handle, SyncMode mode) {
  ON_STREAM(handle);
  if (!count) return CUDA_SUCCESS;
  REQUIRE(address % width == 0 && resolve_address(address, width * count));
  TRY(submit(stream, (Op){.kind = MEMSET, .set = {address, value, width, count}}));
  return mode == SYNC && is_host_memory(address) ? synchronize_stream(stream) : CUDA_SUCCESS;
}

#define MEMSET_PAIR(sync, async, Value)                                    \
  API(sync, CUdeviceptr to, Value value, size_t count) {                   \
    return submit_memset(to, value, sizeof value, count, NULL, SYNC);      \
  }                                                                        \
  API(async, CUdeviceptr to, Value value, size_t count, CUstream handle) { \
    return submit_memset(to, value, sizeof value, count, handle, ASYNC);   \
  }

MEMSET_PAIR(cuMemsetD8, cuMemsetD8Async, unsigned char)
MEMSET_PAIR(cuMemsetD16, cuMemsetD16Async, unsigned short)
MEMSET_PAIR(cuMemsetD32, cuMemsetD32Async, unsigned)
