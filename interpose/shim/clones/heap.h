// A clone's own heap, which is released as a whole. It takes no lock, so a forked child can use it.
// Its functions also accept the blocks that the C library allocates for the clone.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/types.h>

enum { SIZE_CLASS_COUNT = 128 };

struct clone_heap {
  char *start;
  _Atomic size_t used_bytes, writable_bytes;
  _Atomic uint64_t free_lists[SIZE_CLASS_COUNT];  // a version, and the first block's index
};

bool reserve_heap(struct clone_heap *heap);
void discard_free_blocks(struct clone_heap *heap);
void release_heap(struct clone_heap *heap);

void *allocate_heap_block(struct clone_heap *heap, size_t size);
void *allocate_zeroed_heap_block(struct clone_heap *heap, size_t count, size_t item_size);
void *allocate_aligned_heap_block(struct clone_heap *heap, size_t alignment, size_t size);
int store_aligned_heap_block(struct clone_heap *heap, void **pointer, size_t alignment,
                             size_t size);
char *copy_string_to_heap(struct clone_heap *heap, const char *string);
void *resize_heap_block(struct clone_heap *heap, void *pointer, size_t size);
void *resize_heap_array(struct clone_heap *heap, void *pointer, size_t count, size_t item_size);
size_t get_heap_block_size(struct clone_heap *heap, void *pointer);
void free_heap_block(struct clone_heap *heap, void *pointer);
ssize_t read_delimited_line(struct clone_heap *heap, char **line, size_t *size, int delimiter,
                            FILE *file);
ssize_t read_line(struct clone_heap *heap, char **line, size_t *size, FILE *file);
