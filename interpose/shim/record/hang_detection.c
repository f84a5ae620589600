#include "record/hang_detection.h"

#include <stdatomic.h>

#include "base/clock.h"
#include "base/thread.h"
#include "core/callbacks.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/hook_state.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "core/step_state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "record/abort_kernels.h"

#define STALL_REPORT_TIMEOUT_NS (30 * SECOND)

static _Atomic uint64_t barrier_start_ns, step_start_ns, lock_start_ns;

CUresult init_hang_detection(struct instance *instance) {
  TRY(create_priority_stream(instance, &instance->abort_stream));
  if (!shim_config->hang_timeout_ns && !shim_config->hooks_requested) return CUDA_SUCCESS;
  TRY(create_priority_stream(instance, &instance->priority_stream));
  if (shim_config->hooks_requested && instance == &first_instance)
    core_callbacks.start_hooks(instance);
  return CUDA_SUCCESS;
}

void *abort_hung_work(void *argument) {
  struct instance *instance = argument;
  if (!instance->priority_stream) return NULL;
  instance->direct_call_count++;
  trigger_abort_kernels(instance);
  instance->driver.cuCtxPushCurrent_v2(instance->context);
  if (hooks_enabled)
    instance->driver.cuStreamWriteValue32_v2(instance->priority_stream, CONTROL_WORD, CONTROL_END,
                                             0);
  launch_urgent_fault(instance, instance->priority_stream);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  instance->direct_call_count--;
  return NULL;
}

// The timer starts at the INSERT_BARRIER command, not at insertion: a hung launch can hold the big
// lock.
void set_barrier_timer(bool is_running) { barrier_start_ns = is_running ? get_time_ns() : 0; }

void set_step_timer(bool is_running) { step_start_ns = is_running ? get_time_ns() : 0; }

// For the command thread, which reads no INSERT_BARRIER command while it waits for the big lock.
void lock_with_hang_timer(void) {
  if (!step_retry_enabled) lock_start_ns = get_time_ns();
  lock();
  lock_start_ns = 0;
}

static void restart_timer(_Atomic uint64_t *timer) {
  uint64_t start_ns = *timer;
  if (start_ns) atomic_compare_exchange_strong(timer, &start_ns, get_time_ns());
}

void reset_hang_timers(void) {
  set_barrier_timer(false);
  restart_timer(&step_start_ns);
  restart_timer(&lock_start_ns);
}

// Called by the watchdog, which must not call the driver itself.
void check_for_hang(bool is_barrier_blocking) {
  if (is_barrier_blocking) restart_timer(&lock_start_ns);  // the launch is waiting for the engine
  struct instance *instance = active_instance;
  _Atomic uint64_t *timer = step_start_ns      ? &step_start_ns
                            : barrier_start_ns ? &barrier_start_ns
                                               : &lock_start_ns;
  uint64_t start_ns = *timer;
  if (!start_ns || instance->is_dead || !is_protecting()) return;
  uint64_t resume_ns = last_resume_ns;  // time spent paused does not count
  if (resume_ns == CURRENTLY_PAUSED) return;
  uint64_t elapsed_ns = get_time_ns() - (resume_ns > start_ns ? resume_ns : start_ns);
  if (elapsed_ns < (shim_config->hang_timeout_ns ?: STALL_REPORT_TIMEOUT_NS)) return;
  if (!atomic_compare_exchange_strong(timer, &start_ns, 0)) return;
  lock_start_ns = 0;  // so that one hang is reported once
  send_notification(
      (struct message){.kind = STALLED, .stalled = {elapsed_ns, shim_config->hang_timeout_ns != 0}},
      -1);
  if (shim_config->hang_timeout_ns) start_thread(abort_hung_work, instance);
}
