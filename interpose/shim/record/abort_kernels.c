#include "record/abort_kernels.h"

#include "base/clock.h"
#include "core/collective_ops.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/stream.h"

#define MARKER_TIMEOUT_NS (10 * SECOND)
#define FAULT_TIMEOUT_NS (250 * MILLISECOND)  // the driver reports a fault after about 100 ms
enum { MAX_HARDWARE_QUEUES = 32 };            // the limit of CUDA_DEVICE_MAX_CONNECTIONS
enum { ENTRIES_PER_MARKER = 128, BYTES_PER_ENTRY = 2048 };  // large parameters fill a queue sooner

static _Atomic uint32_t last_marker;
static _Atomic uint32_t expected_markers[MARKER_SLOTS];
static _Atomic uint64_t marker_times_ns[MARKER_SLOTS];

static bool is_marker_reached(uint32_t marker) {
  return (int32_t)(shared_page->markers[marker % MARKER_SLOTS] - marker) >= 0;
}

static CUresult enqueue_abort_kernel(struct instance *instance, CUdeviceptr marker_address,
                                     uint32_t marker) {
  if (shared_page->aborted_instance != (uintptr_t)instance)
    TRY(instance->driver.cuStreamWaitValue32_v2(instance->abort_stream, marker_address, marker,
                                                CU_STREAM_WAIT_VALUE_GEQ));
  return launch_abort_kernel(instance);
}

void count_parameter_entries(struct stream *stream, size_t parameter_bytes) {
  stream->entries_since_marker += parameter_bytes / BYTES_PER_ENTRY;
}

// Under the big lock, before each submission. A queue cannot be full while it holds fewer than two
// markers, and the second gets an abort kernel.
CUresult arm_abort_kernels(struct instance *instance, struct stream *stream) {
  if (++stream->entries_since_marker < ENTRIES_PER_MARKER ||
      !(shim_config->hang_timeout_ns || collective_ops.is_rank()))
    return CUDA_SUCCESS;
  uint32_t marker = last_marker + 1, slot = marker % MARKER_SLOTS;
  if (shared_page->markers[slot] != expected_markers[slot])
    return CUDA_SUCCESS;  // the slot's previous marker is still pending
  bool is_queue_deep = stream->marker && !is_marker_reached(stream->marker);
  CUdeviceptr marker_address = (CUdeviceptr)&shared_page->markers[slot];
  TRY(instance->driver.cuStreamWriteValue32_v2(stream->object.driver_handles[instance->slot],
                                               marker_address, marker, 0));
  marker_times_ns[slot] = get_time_ns();
  expected_markers[slot] = last_marker = stream->marker = marker;
  stream->entries_since_marker = 0;
  return is_queue_deep ? enqueue_abort_kernel(instance, marker_address, marker) : CUDA_SUCCESS;
}

void release_abort_kernels(void) {
  for (unsigned slot = 0; slot < MARKER_SLOTS; slot++)
    shared_page->markers[slot] = expected_markers[slot];
}

// Takes no lock.
void trigger_abort_kernels(struct instance *instance) {
  shared_page->aborted_instance = (uintptr_t)instance;
  release_abort_kernels();
}

// Called by the watchdog. Streams can share a hardware queue, so an abort kernel's wait might block
// the work that writes its marker. With `hang_timeout_ns` set, hang detection handles that instead.
void expire_abort_kernels(void) {
  if (shim_config->hang_timeout_ns && is_protecting()) return;
  for (unsigned slot = 0; slot < MARKER_SLOTS; slot++) {
    uint32_t marker = expected_markers[slot];
    if (shared_page->markers[slot] != marker &&
        marker_times_ns[slot] + MARKER_TIMEOUT_NS < get_time_ns())
      shared_page->markers[slot] = marker;
  }
}

// Streams share hardware queues, so the kernel in `stream` may be behind work that never ends. It
// is then launched in enough new streams to reach every queue.
CUresult launch_urgent_fault(struct instance *instance, CUstream stream) {
  TRY(launch_fault(instance, stream));
  if (WAIT_UNTIL(instance->driver.cuStreamQuery(stream) != CUDA_ERROR_NOT_READY, FAULT_TIMEOUT_NS,
                 MILLISECOND / 4))
    return CUDA_SUCCESS;
  for (unsigned i = 0; i < MAX_HARDWARE_QUEUES; i++)
    if (create_priority_stream(instance, &stream) || launch_fault(instance, stream)) break;
  return CUDA_SUCCESS;
}

// Faults the instance, ahead of whatever its streams are waiting for, and returns the error.
CUresult force_fault(struct instance *instance) {
  CUstream stream;
  trigger_abort_kernels(instance);
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  instance->driver.cuThreadExchangeStreamCaptureMode(
      &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
  CUresult result = create_priority_stream(instance, &stream) ?: launch_urgent_fault(instance, stream)
      ?: instance->driver.cuStreamSynchronize(stream);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return result;
}
