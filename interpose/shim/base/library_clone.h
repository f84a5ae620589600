// Loads a copy of a library's file, which the loader treats as another library with its own state.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

struct library_clone {
  void *library;  // NULL if it could not be loaded
  int original_fd, clone_fd;
};

struct descriptor_path {
  char text[32];
};

struct descriptor_path get_descriptor_path(int fd);
bool check_file_size_limit(size_t size);
off_t copy_file_contents(int destination_fd, int source_fd);
int create_clone_file(int original_fd, const char *name);
struct library_clone load_library_clone(int original_fd, const char *name);
void share_clone_segments(struct library_clone clone);
