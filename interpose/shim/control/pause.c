#include "control/pause.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/thread.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/hook_state.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "objects/context.h"

enum { LOCK_RETRY_INTERVAL_MS = 5 };

static int pause_socket = -1;

static CUresult enqueue_pause(struct instance *instance, uint32_t pause_id) {
  CUstreamBatchMemOpParams steps[] = {
      {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, CONTROL_WORD, .value = CONTROL_PAUSE}},
      {.waitValue = {CU_STREAM_MEM_OP_WAIT_VALUE_32, (CUdeviceptr)&shared_page->ended_pause_count,
                     .value = pause_id, .flags = CU_STREAM_WAIT_VALUE_GEQ}},
      {.writeValue = {CU_STREAM_MEM_OP_WRITE_VALUE_32, CONTROL_WORD, .value = CONTROL_RUN}}};
  return instance->driver.cuStreamBatchMemOp_v2(instance->priority_stream, ARRAY_LENGTH(steps),
                                                steps, 0);
}

static const char *begin_pause(uint32_t pause_id) {
  if (state == SUSPENDED) return "it is suspended";
  if (!is_protecting() || is_exiting) return state_reason;
  struct instance *instance = enter();
  const char *failure_reason = instance->is_dead ? "it is recovering from a fault"
                               : enqueue_pause(instance, pause_id)
                                   ? "the driver cannot write the control word"
                                   : NULL;
  thread.entered_instance = NULL;  // the program's threads handle any fault
  return failure_reason;
}

static void send_pause_result(const char *failure_reason) {
  struct message result = create_command_result(failure_reason);
  send_message(pause_socket, &result, -1);
}

// Returns when RESUME arrives or the supervisor disconnects. It polls for the big lock, because its
// holder may be waiting for a paused kernel.
static void wait_for_resume(bool *has_lock) {
  struct pollfd command = {.fd = pause_socket, .events = POLLIN};
  while (poll(&command, 1, LOCK_RETRY_INTERVAL_MS) <= 0 && !is_exiting)
    *has_lock = *has_lock || lock_with_timeout(0);
}

static void pause_until_resumed(void) {
  uint32_t pause_id = shared_page->ended_pause_count + 1;
  bool has_lock = lock_with_timeout(0);  // the pause must not wait for the lock
  const char *failure_reason = begin_pause(pause_id);
  if (!failure_reason) last_resume_ns = CURRENTLY_PAUSED;
  send_pause_result(failure_reason);
  if (!failure_reason) wait_for_resume(&has_lock), last_resume_ns = get_time_ns();
  __atomic_store_n(&shared_page->ended_pause_count, pause_id, __ATOMIC_RELEASE);
  if (has_lock) unlock();
}

static void *run_pause_thread(void *unused) {
  exchange_capture_mode(&(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
  set_current_context(primary_context.virtual_handle);
  for (struct message command; receive_message(pause_socket, &command, NULL);)
    command.kind == PAUSE ? pause_until_resumed() : send_pause_result(NULL);
  return unused;
}

bool start_pause_thread(void) {
  int socket_pair[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socket_pair)) return false;
  pause_socket = socket_pair[0];
  bool is_running = start_thread(run_pause_thread, NULL);
  if (is_running) send_notification((struct message){.kind = HOOKS_READY}, socket_pair[1]);
  close(socket_pair[1]);
  return is_running;
}

void reset_pause_after_fork(void) {
  if (pause_socket >= 0) close(pause_socket);
  pause_socket = -1;
  hooks_enabled = false;
}
