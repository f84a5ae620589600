#include "core/state.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/callbacks.h"
#include "core/dispatch.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"

// Under the big lock. UNPROTECTED is final, and keeps its first `reason`.
void set_state(enum state new_state, const char *reason) {
  bool is_unchanged = state == new_state && (new_state != GAP || !strcmp(reason, state_reason));
  if (is_unchanged || state == UNPROTECTED || (state == FINISHED && new_state != UNPROTECTED))
    return;
  COPY_TEXT(state_reason, reason);
  state = new_state;
  struct message message = {.kind = STATE_CHANGED, .state_changed.state = new_state};
  COPY_TEXT(message.state_changed.reason, reason);
  if (!is_exiting) send_notification(message, -1);
  if (is_protecting()) return;
  core_callbacks.on_protection_lost();
}

// Returns CUDA_SUCCESS, so that a `record_*` function can return it: the program's call succeeded.
CUresult disable_protection(const char *reason) {
  if (state == UNPROTECTED) return CUDA_SUCCESS;
  lock();
  set_state(UNPROTECTED, reason);
  core_callbacks.open_gap(reason);
  core_callbacks.collect_memory(active_instance);
  unlock();
  return CUDA_SUCCESS;
}

CUresult disable_protectionf(const char *format, ...) {
  char reason[sizeof state_reason];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(reason, sizeof reason, format, arguments);
  va_end(arguments);
  return disable_protection(reason);
}
