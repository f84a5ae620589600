// The descriptors that a clone opens. The driver's are tracked only while it initializes: later
// ones belong to a context, whose reset closes them, or are given to a caller, who closes them.
#pragma once

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/types.h>

#include "clones/threads.h"

enum { MAX_CLONE_DESCRIPTORS = 4096 };

struct clone_descriptors {
  struct clone_threads *threads;
  _Atomic bool is_tracking;

  struct tracked_descriptor {
    _Atomic int fd_plus_one;  // 0 if the slot is free
    dev_t device;
    ino_t inode;
  } slots[MAX_CLONE_DESCRIPTORS];
};

void close_tracked_descriptors(struct clone_descriptors *descriptors);

int open_file(struct clone_descriptors *descriptors, const char *path, int flags, mode_t mode);
int open_socket(struct clone_descriptors *descriptors, int domain, int type, int protocol);
int accept_socket(struct clone_descriptors *descriptors, int fd, struct sockaddr *address,
                  socklen_t *address_size);
int open_temporary_file(struct clone_descriptors *descriptors, char *path_template);
int open_eventfd(struct clone_descriptors *descriptors, unsigned value, int flags);
int open_pipe(struct clone_descriptors *descriptors, int fds[2]);
int open_pipe_with_flags(struct clone_descriptors *descriptors, int fds[2], int flags);
int duplicate_descriptor(struct clone_descriptors *descriptors, int fd);
int replace_descriptor(struct clone_descriptors *descriptors, int fd, int new_fd);
int replace_descriptor_with_flags(struct clone_descriptors *descriptors, int fd, int new_fd,
                                  int flags);
int close_descriptor(struct clone_descriptors *descriptors, int fd);
