#include "clones/descriptors.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOR_EACH_SLOT(slot, descriptors)                     \
  for (struct tracked_descriptor *slot = descriptors->slots; \
       slot < descriptors->slots + MAX_CLONE_DESCRIPTORS; slot++)

static int track_descriptor(struct clone_descriptors *descriptors, int fd) {
  struct stat status;
  if (fd < 0 || !descriptors->is_tracking || fstat(fd, &status)) return fd;
  FOR_EACH_SLOT(slot, descriptors) {
    if (!atomic_compare_exchange_strong(&slot->fd_plus_one, &(int){0}, fd + 1)) continue;
    slot->device = status.st_dev;
    slot->inode = status.st_ino;
    break;
  }
  return fd;
}

int open_file(struct clone_descriptors *descriptors, const char *path, int flags, mode_t mode) {
  return track_descriptor(descriptors, open(path, flags, mode));
}

int open_socket(struct clone_descriptors *descriptors, int domain, int type, int protocol) {
  return track_descriptor(descriptors, socket(domain, type, protocol));
}

int accept_socket(struct clone_descriptors *descriptors, int fd, struct sockaddr *address,
                  socklen_t *address_size) {
  wait_until_readable(descriptors->threads, fd);
  return track_descriptor(descriptors, accept(fd, address, address_size));
}

int open_temporary_file(struct clone_descriptors *descriptors, char *path_template) {
  return track_descriptor(descriptors, mkstemp(path_template));
}

int open_eventfd(struct clone_descriptors *descriptors, unsigned value, int flags) {
  return track_descriptor(descriptors, eventfd(value, flags));
}

int open_pipe_with_flags(struct clone_descriptors *descriptors, int fds[2], int flags) {
  if (pipe2(fds, flags)) return -1;
  track_descriptor(descriptors, fds[0]);
  track_descriptor(descriptors, fds[1]);
  return 0;
}

int open_pipe(struct clone_descriptors *descriptors, int fds[2]) {
  return open_pipe_with_flags(descriptors, fds, 0);
}

int duplicate_descriptor(struct clone_descriptors *descriptors, int fd) {
  return track_descriptor(descriptors, dup(fd));
}

static int untrack_descriptor(struct clone_descriptors *descriptors, int fd) {
  FOR_EACH_SLOT(slot, descriptors)
    if (slot->fd_plus_one == fd + 1) slot->fd_plus_one = 0;
  return fd;
}

int replace_descriptor(struct clone_descriptors *descriptors, int fd, int new_fd) {
  return dup2(fd, untrack_descriptor(descriptors, new_fd));
}

int replace_descriptor_with_flags(struct clone_descriptors *descriptors, int fd, int new_fd,
                                  int flags) {
  return dup3(fd, untrack_descriptor(descriptors, new_fd), flags);
}

int close_descriptor(struct clone_descriptors *descriptors, int fd) {
  return close(untrack_descriptor(descriptors, fd));
}

// Only a program that closes descriptors that it did not open can have reused a number. The inode
// shows that, except among eventfds or descriptors of one device.
void close_tracked_descriptors(struct clone_descriptors *descriptors) {
  FOR_EACH_SLOT(slot, descriptors) {
    int fd = slot->fd_plus_one - 1;
    struct stat status;
    if (fd < 0) continue;
    slot->fd_plus_one = 0;
    if (!fstat(fd, &status) && status.st_dev == slot->device && status.st_ino == slot->inode)
      close(fd);
  }
}
