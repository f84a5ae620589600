// Stream-ordered allocation, served from the arena. A freed block can be reused at once on the same
// stream, and on any other once a checkpoint shows that the work before the free has finished. The
// program's pools exist in the driver, but stay empty.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "memory/chunks.h"

struct allocation *mark_freed(CUdeviceptr address);
CUresult record_pool(struct instance *instance, CUmemoryPool virtual_handle, CUdevice device,
                     const CUmemPoolProps *properties);
CUresult record_pool_attribute(CUmemoryPool virtual_handle, CUmemPool_attribute attribute,
                               void *value);
CUresult record_pool_access(struct instance *instance, const CUmemAccessDesc *access, size_t count);
bool has_pool_access(CUdevice peer);
CUresult add_pool_usage(CUmemPool_attribute attribute, void *value);
void record_pool_free(const struct allocation *allocation);
void collect_pool_blocks(struct instance *instance, uint64_t finished_free_count);
CUresult drain_pools(void);
size_t get_pooled_bytes(void);
CUresult allocate_from_pool(struct instance *instance, CUdeviceptr *address, size_t size,
                            CUmemoryPool pool, CUstream virtual_handle);
bool return_to_pool(CUdeviceptr address, CUstream virtual_handle);
