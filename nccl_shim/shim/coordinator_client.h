// The rank's socket to its coordinator. It is separate from the supervisor's sockets, because a
// recovery holds the big lock while it waits for messages.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/clock.h"
#include "messages.h"

#define RANK_POLL_NS (MILLISECOND / 5)  // the interval of every WAIT_UNTIL in this directory

union rank_message_buffer {
  struct rank_message message;
  char storage[sizeof(struct rank_message) + MAX_COUNTS * sizeof(struct channel_count)];
};

extern _Atomic bool is_job_recovery_disabled;

bool connect_to_coordinator(void);
void reset_coordinator_client_after_fork(void);
void send_rank_message(struct rank_message message);
void send_rank_counts(const struct rank_message *message, size_t count);
void disable_job_protection(const char *reason);
bool poll_for_rank_message(int timeout_ms);
bool receive_rank_message(union rank_message_buffer *buffer, size_t *count);
