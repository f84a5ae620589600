#include "ipc/message.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union descriptor_control_message {
  struct cmsghdr header;
  char space[CMSG_SPACE(sizeof(int))];
};

void copy_text(char *destination, size_t size, const char *text) {
  snprintf(destination, size, "%s", text);
}

// `failure_reason` is NULL if the command succeeded.
struct message create_command_result(const char *failure_reason) {
  struct message result = {.kind = COMMAND_RESULT, .command_result.has_succeeded = !failure_reason};
  COPY_TEXT(result.command_result.reason, failure_reason ?: "");
  return result;
}

bool send_with_flags(int socket, const struct message *message, int fd, int flags) {
  union descriptor_control_message control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
  memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
  struct msghdr header = {.msg_iov = &(struct iovec){(void *)message, sizeof *message},
                          .msg_iovlen = 1,
                          .msg_control = fd < 0 ? NULL : &control,
                          .msg_controllen = fd < 0 ? 0 : sizeof control};
  return TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL | flags)) == sizeof *message;
}

bool send_message(int socket, const struct message *message, int fd) {
  return send_with_flags(socket, message, fd, 0);
}

bool receive_message(int socket, struct message *message, int *fd) {
  union descriptor_control_message control = {0};
  struct msghdr header = {.msg_iov = &(struct iovec){message, sizeof *message},
                          .msg_iovlen = 1,
                          .msg_control = &control,
                          .msg_controllen = fd ? sizeof control : 0};
  if (TEMP_FAILURE_RETRY(recvmsg(socket, &header, MSG_CMSG_CLOEXEC)) != sizeof *message)
    return false;
  if (fd) *fd = -1;
  if (fd && header.msg_controllen) memcpy(fd, CMSG_DATA(&control.header), sizeof *fd);
  return true;
}
