// Copies of the images that a program loads. A load call has no size parameter, so the size is
// computed from the image's headers.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"

struct jit_options {
  unsigned count;
  const CUjit_option *keys;
  void *const *values;
};

struct library_options {
  unsigned count;
  const CUlibraryOption *keys;
};

// The arguments of a call that loads a module or a library.
struct load_request {
  bool is_library;
  void **virtual_handle;  // output
  const void *image;
  const char *path;  // used instead of `image`, if not NULL
  struct jit_options jit;
  struct library_options options;
};

struct image {
  int fd;  // negative if there is none
  size_t size;
};

struct fatbin_wrapper {
  uint32_t magic, version;
  const void *fatbin, *linked_fatbins;
};

const struct fatbin_wrapper *get_fatbin_wrapper(const void *image);
struct image copy_image(const struct load_request *load);
void *map_image(struct image image);
void close_image(struct image image);
