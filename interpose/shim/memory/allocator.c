#include "memory/allocator.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "core/address_space.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "memory/chunks.h"

#define ALIGNMENT ((size_t)512)
#define MAX_SLAB_ALLOCATION (GRANULE / 2)
#define MAX_SPARE_BYTES (256 * MIB)

static struct chunk *slabs;   // oldest first, to minimize fragmentation
static struct chunk *spares;  // empty chunks that a replay may still access
static size_t spare_bytes, allocated_bytes;

static CUresult acquire_chunk(struct instance *instance, size_t size, bool is_fabric,
                              struct chunk **acquired) {
  for (struct chunk **link = &spares, *chunk; (chunk = *link); link = &chunk->next) {
    if (chunk->size != size || chunk->is_fabric != is_fabric) continue;
    *link = chunk->next;
    spare_bytes -= size;
    *acquired = chunk;
    return CUDA_SUCCESS;
  }
  return create_chunk(instance, size, is_fabric, acquired);
}

static void add_spare(struct chunk *chunk) {
  struct chunk **link = &slabs;
  while (*link && *link != chunk) link = &(*link)->next;
  if (*link) *link = chunk->next;
  chunk->next = spares;
  spares = chunk;
  spare_bytes += chunk->size;
}

// The number of bytes that an allocation of `size` occupies.
size_t get_slot_size(size_t size) {
  return round_up(size, size > MAX_SLAB_ALLOCATION ? GRANULE : ALIGNMENT);
}

// The slab is the smallest in which slots of `slot_size` leave at most a sixteenth unused, or one
// granule if memory is short.
static CUresult add_slab(struct instance *instance, size_t slot_size, struct chunk **slab) {
  size_t size = GRANULE;
  while (size % slot_size > size / 16) size += GRANULE;
  CUresult result = acquire_chunk(instance, size, false, slab);
  if (result == CUDA_ERROR_OUT_OF_MEMORY && size > GRANULE)
    result = acquire_chunk(instance, GRANULE, false, slab);
  TRY(result);
  (*slab)->max_free_range = (*slab)->size;
  (*slab)->next = NULL;
  struct chunk **link = &slabs;
  while (*link) link = &(*link)->next;
  *link = *slab;
  return CUDA_SUCCESS;
}

// The start of the free range that precedes the allocation at `index`, or that ends the chunk.
static CUdeviceptr get_free_range_start(const struct chunk *chunk, size_t index) {
  if (!index) return chunk->address;
  const struct allocation *previous = &chunk->allocations[index - 1];
  return previous->address + get_slot_size(previous->size);
}

// Sets `*index` only if the slab has a free range of at least `slot_size` bytes.
static bool find_free_range(struct chunk *slab, size_t slot_size, size_t *index) {
  if (slab->max_free_range < slot_size) return false;
  for (size_t i = 0; i <= slab->allocation_count; i++) {
    CUdeviceptr end =
        i < slab->allocation_count ? slab->allocations[i].address : slab->address + slab->size;
    if (end - get_free_range_start(slab, i) >= slot_size) return *index = i, true;
  }
  slab->max_free_range = slot_size - 1;
  return false;
}

static bool insert_allocation(struct chunk *chunk, size_t index, size_t size) {
  if (chunk->allocation_count == chunk->allocation_capacity) {
    size_t capacity = 2 * chunk->allocation_capacity + 1;
    struct allocation *grown = reallocarray(chunk->allocations, capacity, sizeof *grown);
    if (!grown) return false;
    chunk->allocations = grown;
    chunk->allocation_capacity = capacity;
  }
  struct allocation *allocation = &chunk->allocations[index];
  memmove(allocation + 1, allocation, (chunk->allocation_count++ - index) * sizeof *allocation);
  *allocation = (struct allocation){.address = get_free_range_start(chunk, index), .size = size};
  return true;
}

static CUresult allocate_slot(struct instance *instance, CUdeviceptr *address, size_t size,
                              bool is_fabric) {
  if (size > CHUNK_SPACE_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t slot_size = get_slot_size(size), index = 0;
  struct chunk *chunk = slabs;
  if (size > MAX_SLAB_ALLOCATION) {
    TRY(acquire_chunk(instance, slot_size, is_fabric, &chunk));
  } else {
    while (chunk && !find_free_range(chunk, slot_size, &index)) chunk = chunk->next;
    if (!chunk) TRY(add_slab(instance, slot_size, &chunk));
  }
  if (!insert_allocation(chunk, index, size)) {
    if (!chunk->allocation_count) add_spare(chunk);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  allocated_bytes += slot_size;
  *address = chunk->allocations[index].address;
  return CUDA_SUCCESS;
}

CUresult allocate_from_arena(struct instance *instance, CUdeviceptr *address, size_t size) {
  return allocate_slot(instance, address, size, false);
}

// `size` is a multiple of GRANULE, so the allocation is a chunk of its own.
CUresult allocate_fabric_from_arena(struct instance *instance, CUdeviceptr *address, size_t size) {
  return allocate_slot(instance, address, size, true);
}

// The allocation that holds the address, or NULL. It is valid until the next allocation or free.
struct allocation *find_allocation(CUdeviceptr address) {
  struct chunk *chunk = find_chunk(address);
  for (size_t low = 0, high = chunk ? chunk->allocation_count : 0; low < high;) {
    size_t middle = (low + high) / 2;
    struct allocation *allocation = &chunk->allocations[middle];
    if (address < allocation->address) {
      high = middle;
    } else if (address - allocation->address < allocation->size) {
      return allocation;
    } else {
      low = middle + 1;
    }
  }
  return NULL;
}

// Removes the spare chunks that no replay can access.
void collect_spare_chunks(struct instance *instance) {
  for (struct chunk **link = &spares, *chunk; (chunk = *link);) {
    if (journal.size && committed_barrier_id <= chunk->last_used_barrier_id) {
      link = &chunk->next;
    } else {
      *link = chunk->next;
      spare_bytes -= chunk->size;
      remove_chunk(instance, chunk);
    }
  }
}

size_t get_spare_bytes(void) { return spare_bytes; }

// The sum of the slots in use.
size_t get_allocated_bytes(void) { return allocated_bytes; }

// `address` must start an allocation that no queued work uses. `last_used_barrier_id` is the last
// barrier before the program freed it.
void free_to_arena(struct instance *instance, CUdeviceptr address, uint64_t last_used_barrier_id) {
  struct chunk *chunk = find_chunk(address);
  struct allocation *allocation = find_allocation(address);
  allocated_bytes -= get_slot_size(allocation->size);
  size_t later_count = chunk->allocations + --chunk->allocation_count - allocation;
  memmove(allocation, allocation + 1, later_count * sizeof *allocation);
  chunk->max_free_range = chunk->size;
  if (last_used_barrier_id > chunk->last_used_barrier_id)
    chunk->last_used_barrier_id = last_used_barrier_id;
  if (chunk->allocation_count) return;

  add_spare(chunk);
  collect_spare_chunks(instance);
  if (spare_bytes <= MAX_SPARE_BYTES) return;
  open_gap("more than 256 MiB were freed");
  collect_spare_chunks(instance);
}

void remove_all_chunks(struct instance *instance) {
  for (struct chunk *chunk; (chunk = find_next_chunk(ARENA));) remove_chunk(instance, chunk);
  slabs = spares = NULL;
  spare_bytes = allocated_bytes = 0;
}
