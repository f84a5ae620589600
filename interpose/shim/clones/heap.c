#include "clones/heap.h"

#include <errno.h>
#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "base/macros.h"

#define HEAP_BYTES ((size_t)16 << 30)
#define MAX_BLOCK_BYTES ((size_t)1 << 30)  // the C library allocates larger blocks
#define GROWTH_BYTES (4 * MIB)
#define MIN_DISCARDED_BYTES MIB  // a free block of this size has its pages discarded
#define RESERVATION_FLAGS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

// One precedes each allocation, and one starts each block. They differ only in aligned blocks.
// A block's index counts headers from the start of the heap, plus 1.
struct header {
  _Atomic uint32_t next_free_index;
  uint32_t size_class;
  uint64_t offset;  // from the start of the block to the allocation
};

// The classes are the multiples of 16 up to 128 bytes, and then four for each power of two.
static size_t get_class_bytes(unsigned size_class) {
  return size_class < 4 ? 16 * size_class : (size_t)(4 + size_class % 4) << (size_class / 4 + 3);
}

static unsigned get_size_class(size_t size) {
  if (size <= 64) return (size + 15) / 16;
  unsigned shift = 61 - __builtin_clzl(size - 1);
  return 4 * (shift - 4) + ((size - 1) >> shift) + 1;
}

static bool is_in_heap(const struct clone_heap *heap, const void *pointer) {
  return (uintptr_t)pointer - (uintptr_t)heap->start < HEAP_BYTES;
}

// The version in the upper half of a list's head detects a block that was taken and returned.
static bool replace_list_head(_Atomic uint64_t *list, uint64_t *head, uint32_t index) {
  return atomic_compare_exchange_weak(list, head, ((*head >> 32) + 1) << 32 | index);
}

static struct header *take_free_block(struct clone_heap *heap, unsigned size_class) {
  _Atomic uint64_t *list = &heap->free_lists[size_class];
  for (uint64_t head = *list; (uint32_t)head;) {
    struct header *block = (struct header *)heap->start + ((uint32_t)head - 1);
    if (replace_list_head(list, &head, block->next_free_index)) return block;
  }
  return NULL;
}

static struct header *take_new_block(struct clone_heap *heap, size_t size) {
  size_t end = heap->used_bytes += size;
  if (end > HEAP_BYTES) return NULL;
  if (end > heap->writable_bytes) {
    size_t writable_bytes = round_up(end, GROWTH_BYTES);
    if (mprotect(heap->start, writable_bytes, PROT_READ | PROT_WRITE)) return NULL;
    heap->writable_bytes = writable_bytes;  // a lower value only repeats the call
  }
  return (struct header *)(heap->start + end - size);
}

// Returns NULL if the C library must allocate. `alignment` is a power of two.
static void *allocate(struct clone_heap *heap, size_t alignment, size_t size, bool is_zeroed) {
  if (size > MAX_BLOCK_BYTES || alignment > MAX_BLOCK_BYTES) return NULL;
  alignment = MAX(alignment, sizeof(struct header));
  unsigned size_class = get_size_class(alignment + MAX(size, 1));
  struct header *reused = take_free_block(heap, size_class);
  struct header *block = reused ?: take_new_block(heap, get_class_bytes(size_class));
  if (!block) return NULL;
  char *pointer = (char *)(((uintptr_t)block + alignment) & -alignment);
  struct header *header = (struct header *)pointer - 1;
  header->size_class = size_class;
  header->offset = pointer - (char *)block;
  return reused && is_zeroed ? memset(pointer, 0, size) : pointer;
}

void *allocate_heap_block(struct clone_heap *heap, size_t size) {
  return allocate(heap, 1, size, false) ?: malloc(size);
}

static size_t multiply_saturating(size_t count, size_t item_size) {
  size_t size;
  return __builtin_mul_overflow(count, item_size, &size) ? SIZE_MAX : size;
}

void *allocate_zeroed_heap_block(struct clone_heap *heap, size_t count, size_t item_size) {
  return allocate(heap, 1, multiply_saturating(count, item_size), true) ?: calloc(count, item_size);
}

void *allocate_aligned_heap_block(struct clone_heap *heap, size_t alignment, size_t size) {
  void *pointer = powerof2(alignment) ? allocate(heap, alignment, size, false) : NULL;
  return pointer ?: memalign(alignment, size);
}

int store_aligned_heap_block(struct clone_heap *heap, void **pointer, size_t alignment,
                             size_t size) {
  void *block = allocate_aligned_heap_block(heap, alignment, size);
  return block ? (*pointer = block, 0) : ENOMEM;
}

char *copy_string_to_heap(struct clone_heap *heap, const char *string) {
  char *copy = allocate_heap_block(heap, strlen(string) + 1);
  return copy ? strcpy(copy, string) : NULL;
}

size_t get_heap_block_size(struct clone_heap *heap, void *pointer) {
  if (!is_in_heap(heap, pointer)) return malloc_usable_size(pointer);
  const struct header *header = (struct header *)pointer - 1;
  return get_class_bytes(header->size_class) - header->offset;
}

void free_heap_block(struct clone_heap *heap, void *pointer) {
  if (!is_in_heap(heap, pointer)) return free(pointer);
  const struct header *header = (struct header *)pointer - 1;
  struct header *block = (struct header *)((char *)pointer - header->offset);
  _Atomic uint64_t *list = &heap->free_lists[header->size_class];
  size_t size = get_class_bytes(header->size_class);
  if (size >= MIN_DISCARDED_BYTES) {
    uintptr_t page_size = get_page_size(), start = round_up((uintptr_t)(block + 1), page_size);
    madvise((void *)start, ((uintptr_t)block + size - start) & -page_size, MADV_DONTNEED);
  }
  uint64_t head = *list;
  do block->next_free_index = head;
  while (!replace_list_head(list, &head, block - (struct header *)heap->start + 1));
}

void *resize_heap_block(struct clone_heap *heap, void *pointer, size_t size) {
  if (!pointer) return allocate_heap_block(heap, size);
  if (!is_in_heap(heap, pointer)) return realloc(pointer, size);
  if (!size) return free_heap_block(heap, pointer), NULL;
  size_t old_size = get_heap_block_size(heap, pointer);
  if (size <= old_size && size >= old_size / 2) return pointer;
  void *resized = allocate_heap_block(heap, size);
  if (resized) memcpy(resized, pointer, MIN(size, old_size)), free_heap_block(heap, pointer);
  return resized;
}

void *resize_heap_array(struct clone_heap *heap, void *pointer, size_t count, size_t item_size) {
  return resize_heap_block(heap, pointer, multiply_saturating(count, item_size));
}

// The C library may reallocate `*line`, so it must be that library's block.
ssize_t read_delimited_line(struct clone_heap *heap, char **line, size_t *size, int delimiter,
                            FILE *file) {
  if (is_in_heap(heap, *line)) free_heap_block(heap, *line), *line = NULL;
  return getdelim(line, size, delimiter, file);
}

ssize_t read_line(struct clone_heap *heap, char **line, size_t *size, FILE *file) {
  return read_delimited_line(heap, line, size, '\n', file);
}

bool reserve_heap(struct clone_heap *heap) {
  void *start = mmap(NULL, HEAP_BYTES, PROT_NONE, RESERVATION_FLAGS, -1, 0);
  if (start != MAP_FAILED) heap->start = start;
  return heap->start;
}

// Frees each page that only free blocks cover. No block that was free is used again.
void discard_free_blocks(struct clone_heap *heap) {
  size_t page_size = get_page_size(), page_count = MIN(heap->used_bytes, HEAP_BYTES) / page_size;
  uint32_t *free_bytes = calloc(page_count + 1, sizeof *free_bytes);  // by page
  if (!free_bytes) return;
  for (unsigned size_class = 0; size_class < SIZE_CLASS_COUNT; size_class++) {
    for (struct header *block; (block = take_free_block(heap, size_class));) {
      size_t offset = (char *)block - heap->start, end = offset + get_class_bytes(size_class);
      for (size_t page = offset / page_size; page < page_count && page * page_size < end; page++)
        free_bytes[page] += MIN(end, (page + 1) * page_size) - MAX(offset, page * page_size);
    }
  }
  for (size_t first = 0, page = 0; page <= page_count; page++) {
    if (free_bytes[page] == page_size) continue;
    if (first < page)
      madvise(heap->start + first * page_size, (page - first) * page_size, MADV_DONTNEED);
    first = page + 1;
  }
  free(free_bytes);
}

// The addresses that were used stay reserved, so a stale pointer cannot reach other data.
void release_heap(struct clone_heap *heap) {
  if (!heap->start) return;
  size_t size = MIN(round_up(heap->used_bytes, GROWTH_BYTES), HEAP_BYTES);
  mmap(heap->start, size, PROT_NONE, RESERVATION_FLAGS | MAP_FIXED, -1, 0);
  munmap(heap->start + size, HEAP_BYTES - size);
}
