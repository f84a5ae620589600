#include "objects/pools.h"

#include <stdlib.h>

#include "core/address_space.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/stream.h"
#include "memory/allocator.h"
#include "memory/chunks.h"
#include "memory/synchronization.h"
#include "objects/pass.gen.h"
#include "objects/streams.h"
#include "objects/vmm.h"

enum { BUCKET_COUNT = 64, RETENTION_CHECKPOINTS = 8 };

static struct block {
  CUdeviceptr address;
  size_t slot_size;
  uint64_t serial, stream;   // serial numbers of the free and of its stream
  uint64_t free_barrier_id;  // the last barrier before the free
  struct block *next;
} *free_blocks[BUCKET_COUNT];

static _Atomic uint64_t free_count;
static size_t used_bytes, pooled_bytes, max_used_bytes, max_reserved_bytes;

static struct block **get_bucket(size_t slot_size) {
  return &free_blocks[slot_size * 0x9E3779B97F4A7C15 >> 58];
}

static CUdeviceptr take_free_block(size_t slot_size, const struct stream *stream) {
  for (struct block **link = get_bucket(slot_size), *block; (block = *link); link = &block->next) {
    bool is_reusable =
        block->stream == stream->serial || block->free_barrier_id < committed_barrier_id;
    if (block->slot_size != slot_size || !is_reusable) continue;
    CUdeviceptr address = block->address;
    *link = block->next;
    pooled_bytes -= slot_size;
    free(block);
    return address;
  }
  return 0;
}

// Frees the blocks that have been unused for RETENTION_CHECKPOINTS checkpoints, and those whose
// `serial` is at most `finished_free_count`.
void collect_pool_blocks(struct instance *instance, uint64_t finished_free_count) {
  for (size_t i = 0; pooled_bytes && i < BUCKET_COUNT; i++) {
    for (struct block **link = &free_blocks[i], *block; (block = *link);) {
      if (block->serial > finished_free_count &&
          block->free_barrier_id + RETENTION_CHECKPOINTS > committed_barrier_id) {
        link = &block->next;
        continue;
      }
      *link = block->next;
      pooled_bytes -= block->slot_size;
      if (find_allocation(block->address))
        free_to_arena(instance, block->address, block->free_barrier_id);
      free(block);
    }
  }
}

size_t get_pooled_bytes(void) { return pooled_bytes; }

CUresult allocate_from_pool(struct instance *instance, CUdeviceptr *address, size_t size,
                            CUmemoryPool pool, CUstream virtual_handle) {
  struct stream *stream = find_stream(virtual_handle);
  if (!stream || stream->recording) disable_protection("a graph allocates memory");
  if (!is_protecting() || !shared_page || !address || !size || size > CHUNK_SPACE_BYTES)
    return pool ? pass_cuMemAllocFromPoolAsync(instance, address, size, pool, virtual_handle)
                : pass_cuMemAllocAsync(instance, address, size, virtual_handle);
  if (!(*address = take_free_block(get_slot_size(size), stream)))
    TRY(allocate_from_arena(instance, address, size));
  *find_allocation(*address) =
      (struct allocation){.address = *address, .size = size, .is_from_pool = true};
  used_bytes += size;
  if (used_bytes > max_used_bytes) max_used_bytes = used_bytes;
  if (used_bytes + pooled_bytes > max_reserved_bytes)
    max_reserved_bytes = used_bytes + pooled_bytes;
  return CUDA_SUCCESS;
}

void record_pool_free(const struct allocation *allocation) {
  if (allocation->is_from_pool) used_bytes -= allocation->size;
}

bool return_to_pool(CUdeviceptr address, CUstream virtual_handle) {
  struct stream *stream = is_protecting() ? find_stream(virtual_handle) : NULL;
  struct block *block = stream && !stream->recording ? malloc(sizeof *block) : NULL;
  const struct allocation *allocation = block ? mark_freed(address) : NULL;
  if (!allocation) return free(block), false;
  size_t slot_size = get_slot_size(allocation->size);
  *block = (struct block){address,        slot_size,       ++free_count,
                          stream->serial, last_barrier_id, *get_bucket(slot_size)};
  *get_bucket(slot_size) = block;
  pooled_bytes += slot_size;
  return true;
}

CUresult drain_pools(void) {
  uint64_t finished_free_count = free_count;
  CUresult result = pooled_bytes ? wait_for_gpu() : CUDA_ERROR_NOT_READY;
  if (result) return result == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : result;
  return LOCKED((collect_pool_blocks(instance, finished_free_count), CUDA_SUCCESS));
}

struct pool {
  struct object object;
  CUmemPoolProps properties;  // zeros for the device's default pool
  cuuint64_t threshold;
};

static CUresult create_pool(struct instance *instance, struct object *object,
                            void **driver_handle) {
  struct pool *pool = (struct pool *)object;
  CUmemPoolProps properties = pool->properties;
  properties.location.id = instance->device;
  TRY(properties.allocType
          ? instance->driver.cuMemPoolCreate((CUmemoryPool *)driver_handle, &properties)
          : instance->driver.cuDeviceGetDefaultMemPool((CUmemoryPool *)driver_handle,
                                                       instance->device));
  return instance->driver.cuMemPoolSetAttribute(*driver_handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                                                &pool->threshold);
}

static const struct object_kind pool_kind = {.create = create_pool};

CUresult record_pool(struct instance *instance, CUmemoryPool virtual_handle, CUdevice device,
                     const CUmemPoolProps *properties) {
  if (!is_protecting() || find_object(virtual_handle, &pool_kind)) return CUDA_SUCCESS;
  bool is_supported = !properties || (properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                                      properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                                      !properties->handleTypes && !properties->maxSize);
  if (!is_supported || (primary_context.virtual_handle && device != primary_context.device))
    return disable_protection("the program has a pool of memory that cannot be saved");
  struct pool *pool = allocate_object(&pool_kind, sizeof *pool);
  if (!pool) return CUDA_SUCCESS;
  if (properties) pool->properties = *properties;
  add_object(instance, &pool->object, virtual_handle);
  return CUDA_SUCCESS;
}

CUresult record_pool_attribute(CUmemoryPool virtual_handle, CUmemPool_attribute attribute,
                               void *value) {
  struct pool *pool = find_object(virtual_handle, &pool_kind);
  if (pool && attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
    pool->threshold = *(cuuint64_t *)value;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) max_used_bytes = used_bytes;
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
    max_reserved_bytes = used_bytes + pooled_bytes;
  return CUDA_SUCCESS;
}

static uint64_t pool_peer_mask;  // bit i is set if a pool has granted device i access to the chunks

bool has_pool_access(CUdevice peer) { return peer < 64 && pool_peer_mask >> peer & 1; }

// After cuMemPoolSetAccess, which does not reach the blocks that the arena has served. They share
// chunks with other allocations, so access is granted to all chunks and never revoked.
CUresult record_pool_access(struct instance *instance, const CUmemAccessDesc *access,
                            size_t count) {
  if (is_default_access(access, count)) return CUDA_SUCCESS;
  disable_protection("the program calls cuMemPoolSetAccess, which cannot be replayed");
  for (size_t i = 0; used_bytes && i < count; i++) {
    CUdevice peer = swap_device(instance, access[i].location.id);
    if (access[i].location.type != CU_MEM_LOCATION_TYPE_DEVICE || peer == instance->device ||
        access[i].flags == CU_MEM_ACCESS_FLAGS_PROT_NONE)
      continue;
    // The pool may be another GPU's, whose peers need not be this one's.
    int can_access = false;
    instance->driver.cuDeviceCanAccessPeer(&can_access, peer, instance->device);
    if (!can_access) continue;
    TRY(set_chunk_peer_access(instance, peer, true));
    if (peer < 64) pool_peer_mask |= (uint64_t)1 << peer;
  }
  return CUDA_SUCCESS;
}

// The figures are for all pools together.
CUresult add_pool_usage(CUmemPool_attribute attribute, void *value) {
  cuuint64_t *bytes = value;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT) *bytes += used_bytes;
  if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) *bytes += max_used_bytes;
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) *bytes += used_bytes + pooled_bytes;
  if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) *bytes += max_reserved_bytes;
  return CUDA_SUCCESS;
}

// Under the big lock. Returns NULL unless `address` starts an allocation that the program holds.
struct allocation *mark_freed(CUdeviceptr address) {
  struct allocation *allocation = find_allocation(address);
  if (!allocation || allocation->address != address || allocation->is_freed) return NULL;
  allocation->is_freed = true;
  record_pool_free(allocation);
  return allocation;
}
