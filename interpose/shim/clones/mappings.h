// The address ranges that a clone has mapped, outside the arena. A dead driver would otherwise keep
// 12 GiB of the low addresses that each later one needs.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

struct clone_mappings {
  _Atomic bool keeps_mappings;  // its `munmap` does nothing
};

void release_clone_mappings(struct clone_mappings *mappings);
void exclude_from_clone_mappings(void *start, size_t size);

void *map_clone_memory(struct clone_mappings *mappings, void *address, size_t size, int protection,
                       int flags, int fd, off_t offset);
void *remap_clone_memory(struct clone_mappings *mappings, void *start, size_t size, size_t new_size,
                         int flags, void *new_start);
int unmap_clone_memory(struct clone_mappings *mappings, void *start, size_t size);
