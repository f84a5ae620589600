#include "api/startup.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>
#include <unistd.h>

#include "api/exits.h"
#include "api/step_retry.h"
#include "base/clock.h"
#include "base/thread.h"
#include "control/commands.h"
#include "control/pause.h"
#include "core/collective_ops.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/busy_clock.h"
#include "journal/journal.h"
#include "memory/retained_log.h"
#include "record/barrier.h"
#include "recovery/instance_lifecycle.h"
#include "recovery/standby.h"

static _Atomic pid_t protected_pid;  // the process whose protection began

// The shim's threads must have left the driver before its exit handlers run.
void stop_threads(void) {
  if (!protected_pid || atomic_exchange(&is_exiting, true)) return;
  // Another thread may hold the lock for as long as a kernel runs.
  if (lock_with_timeout(100 * MILLISECOND)) set_state(FINISHED, "the program is exiting"), unlock();
  stop_standby_thread();
  collective_ops.stop_comm_builder();
}

static void handle_main_thread_exit(void *unused) { (void)unused, stop_threads(); }

// A child cannot use its parent's CUDA state, and must not keep the parent's sockets open.
static void reset_after_fork(void) {
  if (!protected_pid) return reset_pause_after_fork(), reset_client_after_fork();
  state = UNPROTECTED;
  is_exiting = true;
  reset_dispatch_after_fork();
  reset_standby_after_fork();
  release_retained_log();
  reset_pause_after_fork();
  reset_client_after_fork();
}

// A thread's destructors run before any exit handler, even one that a new instance is registering
// concurrently.
extern int __cxa_thread_atexit_impl(void (*)(void *), void *, void *);

extern void *__dso_handle;

__attribute__((constructor)) static void register_process_handlers(void) {
  __cxa_thread_atexit_impl(handle_main_thread_exit, NULL, &__dso_handle);
  pthread_atfork(NULL, NULL, reset_after_fork);
}

static const char *init_protection(struct instance *instance) {
  CUuuid device;
  if (instance->driver.cuDeviceGetUuid_v2(&device, primary_context.device))
    return "the driver is too old";
  int architecture =
      10 * get_device_attribute(instance, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
      get_device_attribute(instance, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (get_device_attribute(instance, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) != CU_COMPUTEMODE_DEFAULT)
    return "the GPU is in exclusive mode, and protection needs more contexts";

  primary_context.has_pageable_access =
      get_device_attribute(instance, CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS);
  if (!perform_handshake(&device, architecture)) return "the supervisor does not answer";
  start_exit_reporting();
  send_level_notification();
  if (!init_journal()) return "the host is out of memory";
  if (init_instance_resources(instance))
    return "the driver cannot reserve the shim's address range, pin memory or load PTX";
  if (!is_driver_within_file_size_limit())
    return "libcuda is larger than the file size limit (ulimit -f)";
  protected_pid = getpid();
  stop_threads_at_exit();
  bool is_running = start_thread(run_watchdog, NULL) && start_thread(run_command_thread, NULL) &&
                    start_thread(measure_idle_time, NULL) &&
                    start_standby_thread(shim_config->keep_standby);
  return is_running ? NULL : "no thread can be started";
}

// Called when the program first retains a context. Checkpoint 0 is memory that is all zeros.
void start_protection(struct instance *instance) {
  int device_count = 1;
  instance->driver.cuDeviceGetCount(&device_count);
  if (device_count == 1 || primary_context.device >= MAX_DEVICES)
    claimed_device = primary_context.device;
  if (!is_protecting()) return;
  instance->driver.cuCtxPushCurrent_v2(instance->context);
  const char *failure_reason = init_protection(instance);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  if (failure_reason) disable_protection(failure_reason);
}
