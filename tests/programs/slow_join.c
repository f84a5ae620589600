// Preloaded: delays each JOINED message, and wakes threads spuriously, as POSIX allows.
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include "nccl_shim/shim/messages.h"

ssize_t send(int socket, const void *data, size_t size, int flags) {
  const struct rank_message *message = data;
  if (size >= sizeof *message && message->kind == JOINED) usleep(500000);
  return sendto(socket, data, size, flags, 0, 0);
}

int pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock) {
  return pthread_mutex_unlock(lock), usleep(2000), pthread_mutex_lock(lock);
}
