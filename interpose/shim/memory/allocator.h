// The allocator over chunks. A large allocation is a chunk of its own; small ones are placed first
// fit in shared chunks, the slabs. Replay keeps submission order, so memory can be reused while the
// journal still refers to it, but it cannot be returned to the driver until then.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "memory/chunks.h"

size_t get_slot_size(size_t size);
CUresult allocate_from_arena(struct instance *instance, CUdeviceptr *address, size_t size);
CUresult allocate_fabric_from_arena(struct instance *instance, CUdeviceptr *address, size_t size);
struct allocation *find_allocation(CUdeviceptr address);
void free_to_arena(struct instance *instance, CUdeviceptr address, uint64_t last_used_barrier_id);
void collect_spare_chunks(struct instance *instance);
size_t get_spare_bytes(void);
size_t get_allocated_bytes(void);
void remove_all_chunks(struct instance *instance);
