#include "record/memory_operations.h"

#include <string.h>

#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/process_state.h"
#include "journal/callback_order.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"
#include "memory/pinned.h"
#include "objects/variables.h"
#include "record/host_waits.h"
#include "record/transfer.h"

#define UNTRACKED_WRITE_REASON "a stream's write to pinned memory cannot be tracked"

enum { MAX_OPERATIONS = 255 };  // the driver's limit for one call

// Returns 0 if `operation` is neither a wait nor a write.
size_t get_operand_size(const memory_operation *operation) {
  switch (operation->operation) {
    case CU_STREAM_MEM_OP_WAIT_VALUE_32:
    case CU_STREAM_MEM_OP_WRITE_VALUE_32: return sizeof(uint32_t);
    case CU_STREAM_MEM_OP_WAIT_VALUE_64:
    case CU_STREAM_MEM_OP_WRITE_VALUE_64: return sizeof(uint64_t);
    default: return 0;
  }
}

bool is_wait_operation(const memory_operation *operation) {
  return operation->operation == CU_STREAM_MEM_OP_WAIT_VALUE_32 ||
         operation->operation == CU_STREAM_MEM_OP_WAIT_VALUE_64;
}

// Under the big lock. Only for an operation that is supported.
bool is_host_write(const memory_operation *operation) {
  return get_operand_size(operation) && !is_wait_operation(operation) &&
         !is_device_address(operation->waitValue.address);
}

static bool has_host_wait(const memory_operation *operations, unsigned count) {
  for (const memory_operation *each = operations; each && each < operations + count; each++)
    if (is_wait_operation(each) && !is_device_address(each->waitValue.address)) return true;
  return false;
}

// `word` has the operand in its low bytes.
bool is_wait_satisfied(const memory_operation *operation, uint64_t word) {
  unsigned shift = 64 - 8 * get_operand_size(operation);
  uint64_t actual = word << shift, expected = operation->waitValue.value64 << shift;
  switch (operation->waitValue.flags) {
    case CU_STREAM_WAIT_VALUE_GEQ: return (int64_t)(actual - expected) >= 0;
    case CU_STREAM_WAIT_VALUE_EQ: return actual == expected;
    case CU_STREAM_WAIT_VALUE_AND: return actual & expected;
    default: return ~(actual | expected) >> shift;
  }
}

static const char *get_unsupported_reason(const struct stream *stream,
                                          const memory_operation *operation) {
  if (step_retry_enabled)
    return "step retry cannot repeat stream memory operations; order streams with events";
  if (operation->operation == CU_STREAM_MEM_OP_BARRIER) return NULL;
  bool is_wait = is_wait_operation(operation);
  if (!get_operand_size(operation) ||
      (is_wait && operation->waitValue.flags > CU_STREAM_WAIT_VALUE_NOR))
    return "a stream flushes remote writes or reduces a word; use plain waits and writes";
  if (is_device_address(operation->waitValue.address)) return NULL;
  if (is_wait)
    return stream->recording
               ? "a graph waits for a word in host memory; wait before the graph's launch"
               : NULL;
  const struct pinned_buffer *buffer = find_pinned_buffer(operation->waitValue.address);
  if (!buffer || (!buffer->is_shim_owned && buffer->flags & CU_MEMHOSTREGISTER_IOMEMORY))
    return "a stream writes a word outside device memory and pinned host memory";
  return stream->recording
             ? "a graph writes a word in host memory; write it after the graph's launch"
             : NULL;
}

static CUresult enqueue_flag_write(struct instance *instance, struct stream *stream, void *flag) {
  CUresult result = instance->driver.cuStreamWriteValue32_v2(
      stream->object.driver_handles[instance->slot], (CUdeviceptr)flag, true, 0);
  if (result && !is_sticky_error(result)) open_gap(UNTRACKED_WRITE_REASON);
  return is_sticky_error(result) ? result : CUDA_SUCCESS;
}

// The stream sets the first word of the snapshot's bytes before the operations, and `done` after.
static CUresult track_host_writes(struct instance *instance, struct stream *stream,
                                  struct entry *entry) {
  record_finished_work();  // the write may tell the program that this stream's work has finished
  struct snapshot *progress = entry->memory_operations.host_writes =
      allocate_snapshot(sizeof(uint32_t));
  if (!progress) return open_gap(UNTRACKED_WRITE_REASON), CUDA_SUCCESS;
  memset(progress->bytes, 0, sizeof(uint32_t));
  return enqueue_flag_write(instance, stream, progress->bytes);
}

// Called before the driver's call, since `track_host_writes` must enqueue a write ahead of it.
CUresult record_memory_operations(struct instance *instance, struct stream *stream,
                                  const memory_operation *operations, unsigned count,
                                  struct entry **created_entry) {
  if (!is_protecting() || !operations || !count) return CUDA_SUCCESS;
  if (count > MAX_OPERATIONS)
    return disable_protection("a batch has more than 255 stream memory operations");
  bool has_host_write = false;
  for (const memory_operation *each = operations; each < operations + count; each++) {
    const char *reason = get_unsupported_reason(stream, each);
    if (reason) return disable_protection(reason);
    if (!is_host_write(each)) continue;
    has_host_write = find_pinned_buffer(each->waitValue.address)->is_written_by_device = true;
  }
  if (has_host_wait(operations, count)) return open_gap(HOST_WAIT_REASON), CUDA_SUCCESS;
  struct entry *entry = *created_entry =
      append_entry(stream, MEMORY_OPERATIONS, count * sizeof *operations);
  if (!entry) return CUDA_SUCCESS;
  entry->memory_operations = (__typeof__(entry->memory_operations)){count, NULL};
  memcpy(entry->data, operations, count * sizeof *operations);
  return has_host_write ? track_host_writes(instance, stream, entry) : CUDA_SUCCESS;
}

// `result` is the driver's, and is returned. A later sticky error is left for the next call.
CUresult finish_memory_operations(struct instance *instance, struct stream *stream,
                                  const memory_operation *operations, unsigned count,
                                  struct entry *entry, CUresult result) {
  if (!entry && !result && is_protecting() && has_host_wait(operations, count))
    track_host_wait(stream);
  if (entry && result) cancel_entry(stream, entry);
  if (entry && !result && entry->memory_operations.host_writes)
    enqueue_flag_write(instance, stream, &entry->memory_operations.host_writes->done);
  return result;
}

CUresult submit_memory_operations(struct instance *instance, const memory_operation *operations,
                                  unsigned count, CUstream stream) {
  memory_operation translated[MAX_OPERATIONS];
  memcpy(translated, operations, count * sizeof *operations);
  translate_addresses(instance, translated, count * sizeof *operations);
  return instance->driver.cuStreamBatchMemOp_v2(stream, count, translated, 0);
}

// Call once earlier entries have finished. Returns false if the fault interrupted `entry` and the
// word has another value: the program may have seen the write, and changed the word since.
bool replay_host_write(const struct entry *entry, const memory_operation *operation) {
  const struct snapshot *progress = entry->memory_operations.host_writes;
  void *word = (void *)operation->waitValue.address;
  size_t size = get_operand_size(operation);
  if (progress->done) return true;
  if (*progress->bytes) return !memcmp(word, &operation->waitValue.value64, size);
  if (size == sizeof(uint32_t)) {
    __atomic_store_n((uint32_t *)word, operation->waitValue.value, __ATOMIC_RELEASE);
  } else {
    __atomic_store_n((uint64_t *)word, operation->waitValue.value64, __ATOMIC_RELEASE);
  }
  return true;
}
