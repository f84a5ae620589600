#include "coordinator_client.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ipc/message.h"
#include "ipc/supervisor_client.h"
#include "messages.h"

_Atomic bool is_job_recovery_disabled;
static _Atomic int rank_socket = -1;

bool connect_to_coordinator(void) {
  int socket_pair[2];
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socket_pair)) return false;
  setsockopt(socket_pair[0], SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){.tv_sec = 5},
             sizeof(struct timeval));
  rank_socket = socket_pair[0];
  send_notification((struct message){.kind = RANK_STARTED}, socket_pair[1]);
  close(socket_pair[1]);
  return true;
}

void reset_coordinator_client_after_fork(void) {
  if (rank_socket >= 0) close(rank_socket);
  rank_socket = -1;
}

void send_rank_counts(const struct rank_message *message, size_t count) {
  size_t size = sizeof *message + count * sizeof *message->counts;
  if (rank_socket >= 0 && TEMP_FAILURE_RETRY(send(rank_socket, message, size, MSG_NOSIGNAL)) < 0)
    shutdown(rank_socket, SHUT_RDWR);
}

void send_rank_message(struct rank_message message) { send_rank_counts(&message, 0); }

// Takes no lock, so NCCL's threads can call it. The coordinator replies with DISABLE_RECOVERY.
void disable_job_protection(const char *reason) {
  struct rank_message message = {.kind = PROTECTION_LOST};
  COPY_TEXT(message.protection_lost.reason, reason);
  send_rank_message(message);
}

bool poll_for_rank_message(int timeout_ms) {
  return poll(&(struct pollfd){.fd = rank_socket, .events = POLLIN}, 1, timeout_ms) > 0;
}

// Sets `*count` to the length of the message's `counts`. Returns false after a disconnection.
bool receive_rank_message(union rank_message_buffer *buffer, size_t *count) {
  ssize_t counts_size = recv(rank_socket, buffer, sizeof *buffer, 0) - sizeof buffer->message;
  *count = counts_size / sizeof(struct channel_count);
  return counts_size >= 0;
}
