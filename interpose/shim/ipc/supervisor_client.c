#include "ipc/supervisor_client.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/unix_socket.h"
#include "ipc/message.h"
#include "ipc/process_state.h"

// Timeouts are counted in polls, because a frozen container stops both processes. MAX_STOPPED_POLLS
// is for a stopped supervisor, as in liveness.py. MAX_POLLS is for one that is deadlocked.
enum { POLL_INTERVAL_MS = 100, MAX_STOPPED_POLLS = 50, MAX_POLLS = 6000 };

struct shared_page *shared_page;

static struct shim_config received_config = {.spare_device = NO_DEVICE};
const struct shim_config *const shim_config = &received_config;
static char supervisor_socket_name[sizeof (struct sockaddr_un){0}.sun_path - 1];
static _Atomic int request_socket = -1;
static int command_socket = -1;
static bool has_tried_connecting;
static pthread_mutex_t connect_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t request_lock = PTHREAD_MUTEX_INITIALIZER;

// Read at load, since programs edit their environment.
__attribute__((constructor)) static void read_supervisor_socket_name(void) {
  snprintf(supervisor_socket_name, sizeof supervisor_socket_name, "%s",
           getenv("CONCORDIA_SUPERVISOR") ?: "");
}

static int get_connection(void) {
  if (request_socket >= 0) return request_socket;
  pthread_mutex_lock(&connect_lock);
  if (!has_tried_connecting && *supervisor_socket_name)
    request_socket = connect_to_socket(supervisor_socket_name);
  has_tried_connecting = true;
  pthread_mutex_unlock(&connect_lock);
  return request_socket;
}

// After a lost message the two sides' states would differ, so both sockets are shut down. The
// watchdog detects that.
static void disconnect(void) {
  shutdown(request_socket, SHUT_RDWR);
  shutdown(command_socket, SHUT_RDWR);
}

// Returns -1 unless the supervisor is stopped, by a signal or a debugger. Otherwise it returns a
// count of context switches, which changes if the supervisor runs at all between two calls.
static long get_stop_id(void) {
  static const char field[] = "\nvoluntary_ctxt_switches:";
  struct ucred peer;
  char path[32], status[4096] = {0};
  if (!get_peer_credentials(request_socket, &peer)) return -1;
  snprintf(path, sizeof path, "/proc/%d/status", peer.pid);
  int fd = open(path, O_RDONLY | O_CLOEXEC);
  if (fd < 0) return -1;
  bool is_stopped = read(fd, status, sizeof status - 1) > 0 && strcasestr(status, "\nState:\tT");
  close(fd);
  const char *switches = strstr(status, field);
  return !is_stopped ? -1 : switches ? atol(switches + strlen(field)) : 0;
}

// Sends DISCONNECTING first, so that the supervisor does not treat the closed socket as this
// process's death.
static void abandon_supervisor(void) {
  struct message message = {.kind = DISCONNECTING,
                            .disconnecting.reason = "the supervisor did not answer in time"};
  // The send buffer may be full.
  setsockopt(request_socket, SOL_SOCKET, SO_SNDBUF, &(int){1 << 20}, sizeof(int));
  send_with_flags(request_socket, &message, -1, MSG_DONTWAIT);
  disconnect();
}

// Call repeatedly during a wait that depends on the supervisor. It disconnects after
// MAX_STOPPED_POLLS polls of a stopped supervisor, unless this process is suspended: only the
// supervisor has its memory then.
bool has_supervisor_timed_out(struct stop_timer *timer) {
  if (get_time_ns() < timer->next_poll_ns || state == SUSPENDED) return false;
  timer->next_poll_ns = get_time_ns() + POLL_INTERVAL_MS * MILLISECOND;
  long stop_id = get_stop_id();
  bool is_same_stop = stop_id >= 0 && stop_id == timer->stop_id;
  timer->stopped_poll_count = is_same_stop ? timer->stopped_poll_count + 1 : 0;
  timer->stop_id = stop_id;
  if (timer->stopped_poll_count < MAX_STOPPED_POLLS) return false;
  abandon_supervisor();
  return true;
}

// Returns false after one interval without `events`. A signal does not restart the interval.
static bool poll_supervisor(short events) {
  uint64_t deadline_ns = get_time_ns() + POLL_INTERVAL_MS * MILLISECOND;
  int ready_count;
  do {
    ready_count =
        poll(&(struct pollfd){.fd = request_socket, .events = events}, 1, POLL_INTERVAL_MS);
  } while (ready_count < 0 && get_time_ns() < deadline_ns);
  return ready_count > 0;
}

// Waits for `events` on `request_socket`, and returns false after a timeout.
static bool wait_for_supervisor(short events) {
  struct stop_timer timer = {0};
  for (int poll_count = 1; !poll_supervisor(events); poll_count++) {
    if (has_supervisor_timed_out(&timer)) return false;
    if (poll_count >= MAX_POLLS && state != SUSPENDED) return abandon_supervisor(), false;
  }
  return true;
}

static bool send_to_supervisor(const struct message *message, int fd) {
  while (!send_with_flags(get_connection(), message, fd, MSG_DONTWAIT))
    if (errno != EAGAIN || !wait_for_supervisor(POLLOUT)) return false;
  return true;
}

void send_notification(struct message message, int fd) {
  if (!send_to_supervisor(&message, fd)) disconnect();
}

bool send_request_with_fd(struct message *message, int sent_fd, int *received_fd) {
  pthread_mutex_lock(&request_lock);
  bool has_reply = send_to_supervisor(message, sent_fd) && wait_for_supervisor(POLLIN) &&
                   receive_message(request_socket, message, received_fd);
  if (!has_reply) disconnect();  // under the lock, so that no other request gets a late reply
  pthread_mutex_unlock(&request_lock);
  if (!has_reply)
    *message = (struct message){.kind = REJECTION, .rejection = {"the supervisor is gone"}};
  return message->kind != REJECTION;
}

// The reply overwrites `*message`. On failure it is a REJECTION.
bool send_request(struct message *message, int *fd) {
  return send_request_with_fd(message, -1, fd);
}

bool perform_handshake(const CUuuid *device, int architecture) {
  struct message message = {.kind = HELLO,
                            .hello = {.version = PROTOCOL_VERSION, .architecture = architecture}};
  memcpy(message.hello.gpu_uuid, device, sizeof *device);
  int socket_pair[2], page_fd = -1;
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, socket_pair)) return false;
  command_socket = socket_pair[0];
  bool is_accepted =
      send_request_with_fd(&message, socket_pair[1], &page_fd) && message.kind == CONFIG;
  close(socket_pair[1]);
  if (!is_accepted) return false;
  void *mapped = mmap(NULL, get_page_size(), PROT_READ | PROT_WRITE, MAP_SHARED, page_fd, 0);
  close(page_fd);
  received_config = message.config;
  if (mapped != MAP_FAILED) shared_page = mapped;
  return shared_page;
}

bool poll_for_command(int timeout_ms) {
  return poll(&(struct pollfd){.fd = command_socket, .events = POLLIN}, 1, timeout_ms) > 0;
}

bool receive_command(struct message *command, int *fd) {
  return receive_message(command_socket, command, fd);
}

bool poll_for_disconnect(int timeout_ms) {
  return poll(&(struct pollfd){.fd = command_socket, .events = POLLRDHUP}, 1, timeout_ms) > 0;
}

// If the parent had not completed the handshake, the child may open its own connection.
void reset_client_after_fork(void) {
  connect_lock = request_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  if (request_socket >= 0) close(request_socket);
  if (command_socket >= 0) close(command_socket);
  request_socket = command_socket = -1;
  has_tried_connecting = shared_page;
  shared_page = NULL;
}
