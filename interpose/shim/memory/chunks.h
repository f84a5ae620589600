// Chunks: device memory that outlives the instance that allocated it, and that the engine can read.
// Each is mapped at a fixed base address, which also identifies it to the supervisor.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/address_space.h"
#include "core/handle_table.h"
#include "core/instance.h"

struct allocation {
  CUdeviceptr address;
  size_t size;        // as requested
  bool is_from_pool;  // it counts in the pools' used bytes
  bool is_freed;      // by the program, but queued work may still use it
};

struct chunk {
  struct object object;
  CUdeviceptr address;
  size_t size;
  bool has_memory;
  bool is_fabric;  // it can also be exported as a FABRIC handle
  // The remaining fields belong to allocator.c.
  struct allocation *allocations;  // sorted by address
  size_t allocation_count, allocation_capacity;
  size_t max_free_range;          // an upper bound on the size of its largest free range
  uint64_t last_used_barrier_id;  // the last barrier before a free in it
  struct chunk *next;             // among slabs, or among spares
};

#define FOR_EACH_CHUNK(chunk)                               \
  for (struct chunk *chunk = find_next_chunk(ARENA); chunk; \
       chunk = find_next_chunk(chunk->address + chunk->size))

CUresult reserve_arena(struct instance *instance);
struct chunk *find_chunk(CUdeviceptr address);
struct chunk *find_next_chunk(CUdeviceptr address);
CUresult create_chunk(struct instance *instance, size_t size, bool is_fabric,
                      struct chunk **created);
CUresult export_chunk(struct instance *instance, const struct chunk *chunk, int *fd);
void remove_chunk(struct instance *instance, struct chunk *chunk);
CUresult set_chunk_peer_access(struct instance *instance, CUdevice peer, bool is_allowed);
void discard_chunk_memory(void);
void fence_instance(struct instance *instance);
CUresult set_memory_access(struct instance *instance, CUdeviceptr address, size_t size,
                           CUdevice device, bool is_allowed);
CUresult import_and_map(struct instance *instance, CUdeviceptr address, size_t size, int fd,
                        CUdevice device);
