#include "control/health_probe.h"

#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"

// At most one write is pending. Behind a hang, more would fill the queue and block this thread.
static CUresult enqueue_probe(struct instance *instance) {
  static struct instance *probed_instance;
  static uint32_t expected_count;
  CUresult result = instance->driver.cuStreamQuery(instance->stream);
  if (result && result != CUDA_ERROR_NOT_READY) return result;
  uint32_t probe_count = __atomic_load_n(&shared_page->probe_count, __ATOMIC_ACQUIRE);
  if (instance == probed_instance && probe_count != expected_count) return CUDA_SUCCESS;
  TRY(instance->driver.cuStreamWriteValue32_v2(
      instance->stream, (CUdeviceptr)&shared_page->probe_count, probe_count + 1, 0));
  probed_instance = instance;
  expected_count = probe_count + 1;
  return CUDA_SUCCESS;
}

// Like FORWARD, with "a health check" as the call that shows a fault.
static CUresult probe_gpu(void) {
  for (int attempt_count = 1;; attempt_count++) {
    struct instance *instance = enter();
    CUresult result = enqueue_probe(instance);
    bool should_retry = leave(instance, result, "a health check");
    if (!should_retry || attempt_count == MAX_FAULTS_PER_CALL) return result;
  }
}

static void send_probe_result(bool is_dead, const char *failure_reason) {
  struct message message = {.kind = PROBE_RESULT, .probe_result.is_dead = is_dead};
  COPY_TEXT(message.probe_result.reason, failure_reason);
  send_notification(message, -1);
}

// Under the big lock. A fault that the probe finds starts a recovery.
void run_health_probe(void) {
  if (state == SUSPENDED) return send_probe_result(false, "it is suspended");
  if (active_instance->is_dead) return send_probe_result(true, "a recovery was refused");
  if (primary_context.generation)
    return send_probe_result(false, "it has destroyed the monitored context");
  if (primary_context.has_second_device)
    return send_probe_result(false, "it uses a second GPU, which is not monitored");
  CUresult result = probe_gpu();
  send_probe_result(is_sticky_error(result), result ? get_error_name(result) : "");
}
