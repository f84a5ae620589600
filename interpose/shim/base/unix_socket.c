#include "base/unix_socket.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"

// For `connect_to_socket`'s sockets. `wait_for_supervisor` replaces them on the supervisor's
// connection.
static const struct timeval send_timeout = {.tv_sec = 5}, receive_timeout = {.tv_sec = 120};

socklen_t init_abstract_address(struct sockaddr_un *address, const char *name) {
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  size_t length = strnlen(name, sizeof address->sun_path - 1);
  memcpy(address->sun_path + 1, name, length);
  return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

bool get_peer_credentials(int socket, struct ucred *peer) {
  return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, peer, &(socklen_t){sizeof *peer});
}

// Abstract socket names have no permissions, so each end checks its peer's user id.
bool is_same_user(int socket) {
  struct ucred peer;
  return get_peer_credentials(socket, &peer) && (peer.uid == geteuid() || peer.uid == 0);
}

int connect_to_socket(const char *name) {
  struct sockaddr_un address;
  socklen_t size = init_abstract_address(&address, name);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (fd < 0) return -1;
  setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &send_timeout, sizeof send_timeout);
  setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &receive_timeout, sizeof receive_timeout);
  if (!connect(fd, (struct sockaddr *)&address, size) && is_same_user(fd)) return fd;
  close(fd);
  return -1;
}

// Retries after a transient error, such as EMFILE. Returns -1 only if `listener` has been closed.
int accept_connection(int listener) {
  for (;; sleep_ns(100 * MILLISECOND)) {
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (fd >= 0 || errno == EBADF || errno == ENOTSOCK || errno == EINVAL) return fd;
  }
}
