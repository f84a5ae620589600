// The sockets to the supervisor; see protocol.h. After a disconnection, every function here fails.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "ipc/message.h"

struct stop_timer {
  uint64_t next_poll_ns;
  long stop_id;
  int stopped_poll_count;
};

extern struct shared_page *shared_page;
extern const struct shim_config *const shim_config;  // from the handshake

bool perform_handshake(const CUuuid *device, int architecture);
void reset_client_after_fork(void);
void send_notification(struct message message, int fd);
bool send_request(struct message *message, int *fd);
bool poll_for_command(int timeout_ms);
bool receive_command(struct message *command, int *fd);
bool poll_for_disconnect(int timeout_ms);
bool has_supervisor_timed_out(struct stop_timer *timer);
bool send_request_with_fd(struct message *message, int sent_fd, int *received_fd);
