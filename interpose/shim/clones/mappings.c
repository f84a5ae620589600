#include "clones/mappings.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/macros.h"
#include "core/address_space.h"

// No two overlap. If the host is out of memory, a range is not recorded, and so is only leaked.
static struct range {
  struct clone_mappings *owner;
  uintptr_t start, end;
  struct range *next;
} *ranges;

// Also held during each system call, so that `ranges` changes in the kernel's order.
static pthread_mutex_t range_lock = PTHREAD_MUTEX_INITIALIZER;

static void reset_ranges_after_fork(void) {
  range_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  ranges = NULL;
}

__attribute__((constructor)) static void register_fork_handler(void) {
  pthread_atfork(NULL, NULL, reset_ranges_after_fork);
}

static void add_range(struct clone_mappings *owner, uintptr_t start, uintptr_t end) {
  struct range *range = start < end ? malloc(sizeof *range) : NULL;
  if (range) *range = (struct range){owner, start, end, ranges}, ranges = range;
}

// Gives the pages to `owner`, or to no clone if it is NULL.
static void set_range_owner(struct clone_mappings *owner, void *address, size_t size) {
  uintptr_t start = (uintptr_t)address, end = start + round_up(size, get_page_size());
  struct range *overlapping = NULL;
  for (struct range **link = &ranges, *range; (range = *link);) {
    if (range->start < end && start < range->end)
      *link = range->next, range->next = overlapping, overlapping = range;
    else
      link = &range->next;
  }
  for (struct range *range; (range = overlapping); free(range)) {
    add_range(range->owner, range->start, start);
    add_range(range->owner, end, range->end);
    overlapping = range->next;
  }
  if (owner && (end <= ARENA || start >= ARENA + ARENA_BYTES)) add_range(owner, start, end);
}

void *map_clone_memory(struct clone_mappings *mappings, void *address, size_t size, int protection,
                       int flags, int fd, off_t offset) {
  pthread_mutex_lock(&range_lock);
  void *start = mmap(address, size, protection, flags, fd, offset);
  if (start != MAP_FAILED) set_range_owner(mappings, start, size);
  return pthread_mutex_unlock(&range_lock), start;
}

void *remap_clone_memory(struct clone_mappings *mappings, void *start, size_t size, size_t new_size,
                         int flags, void *new_start) {
  pthread_mutex_lock(&range_lock);
  new_start = mremap(start, size, new_size, flags, new_start);
  if (new_start != MAP_FAILED)
    set_range_owner(NULL, start, size), set_range_owner(mappings, new_start, new_size);
  return pthread_mutex_unlock(&range_lock), new_start;
}

int unmap_clone_memory(struct clone_mappings *mappings, void *start, size_t size) {
  if (mappings->keeps_mappings) return 0;
  pthread_mutex_lock(&range_lock);
  int result = munmap(start, size);
  if (!result) set_range_owner(NULL, start, size);
  return pthread_mutex_unlock(&range_lock), result;
}

// These pages stay mapped when their clone is unloaded.
void exclude_from_clone_mappings(void *start, size_t size) {
  pthread_mutex_lock(&range_lock);
  set_range_owner(NULL, start, size);
  pthread_mutex_unlock(&range_lock);
}

// Unmapping a device file can be slow, so the lock is free meanwhile.
void release_clone_mappings(struct clone_mappings *mappings) {
  struct range *released = NULL;
  pthread_mutex_lock(&range_lock);
  for (struct range **link = &ranges, *range; (range = *link);) {
    if (range->owner == mappings)
      *link = range->next, range->next = released, released = range;
    else
      link = &range->next;
  }
  pthread_mutex_unlock(&range_lock);
  for (struct range *range; (range = released); free(range)) {
    munmap((void *)range->start, range->end - range->start);
    released = range->next;
  }
}
