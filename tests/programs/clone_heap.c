// Threads allocate, resize and free blocks of seeded sizes, and pass them to each other.
#include <assert.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "clones/heap.h"

static struct clone_heap heap;
static unsigned char *_Atomic blocks[64];

static void assert_filled(const unsigned char *bytes, size_t size, unsigned char value) {
  assert(!size || (*bytes == value && !memcmp(bytes, bytes + 1, size - 1)));
}

static void *run_thread(void *argument) {
  unsigned seed = (uintptr_t)argument;
  for (int step = 0; step < 20000; step++) {
    size_t size = 1 + rand_r(&seed) % (step % 500 ? 1 << rand_r(&seed) % 13 : 4 << 20);
    size_t alignment = 1 << rand_r(&seed) % 13;
    unsigned char *block = atomic_exchange(&blocks[rand_r(&seed) % 64], NULL);
    size_t old_size = get_heap_block_size(&heap, block);
    unsigned char value = block ? *block : 0;
    assert_filled(block, old_size, value);
    int operation = rand_r(&seed) % 4;
    if (operation) free_heap_block(&heap, block);
    if (operation == 0) block = resize_heap_block(&heap, block, size);
    if (operation == 0) assert_filled(block, size < old_size ? size : old_size, value);
    if (operation == 1) assert_filled(block = allocate_zeroed_heap_block(&heap, size, 1), size, 0);
    if (operation == 2) block = allocate_aligned_heap_block(&heap, alignment, size);
    if (operation == 3) block = malloc(size);  // as realpath's result is
    assert((uintptr_t)block % 16 == 0 && (operation != 2 || (uintptr_t)block % alignment == 0));
    assert(get_heap_block_size(&heap, block) >= size);
    memset(block, step, get_heap_block_size(&heap, block));
    free_heap_block(&heap, atomic_exchange(&blocks[rand_r(&seed) % 64], block));
  }
  return NULL;
}

int main(void) {
  assert(reserve_heap(&heap));
  pthread_t threads[4];
  for (uintptr_t i = 0; i < 4; i++) pthread_create(&threads[i], NULL, run_thread, (void *)i);
  for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  assert(heap.used_bytes < 128 << 20);  // about 300 MiB were allocated
  assert(!allocate_zeroed_heap_block(&heap, (size_t)1 << 63, 2));
  assert(get_heap_block_size(&heap, allocate_heap_block(&heap, 1 << 30)) >= 1 << 30);
  char text[] = "longer than the block of one byte\n", *line = allocate_heap_block(&heap, 1);
  assert(read_line(&heap, &line, &(size_t){1}, fmemopen(text, strlen(text), "r")) > 0);
  assert(!strcmp(line, text));
}
