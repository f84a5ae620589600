// The program's own virtual memory management. Its reservations lie in the arena, its physical
// allocations are chunks, and an allocation handle is a chunk's base address. So a checkpoint
// covers the memory wherever the program maps it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/address_space.h"
#include "core/instance.h"
#include "ipc/message.h"

struct physical_allocation;

bool is_default_access(const CUmemAccessDesc *access, size_t count);
CUresult recreate_mapping(struct instance *instance, struct mapped_range range);
bool write_chunk_ranges(int fd, struct address_range range);
CUresult reserve_address_range(CUdeviceptr *address, size_t size, size_t alignment,
                               CUdeviceptr hint, unsigned long long flags);
CUresult free_address_range(CUdeviceptr address, size_t size);
struct physical_allocation *find_physical(CUmemGenericAllocationHandle handle);
void unreference_physical(struct instance *instance, struct physical_allocation *physical);
CUresult create_physical(struct instance *instance, CUmemGenericAllocationHandle *handle,
                         size_t size, const CUmemAllocationProp *properties,
                         unsigned long long flags);
CUresult get_physical_properties(CUmemAllocationProp *properties,
                                 CUmemGenericAllocationHandle handle);
CUresult export_fabric_handle(struct instance *instance, void *shareable, CUdeviceptr base_address,
                              unsigned long long flags);
CUresult map_physical(struct instance *instance, struct mapped_range range, size_t offset,
                      unsigned long long flags);
CUresult unmap_physical(struct instance *instance, CUdeviceptr address, size_t size);
CUresult retain_physical(struct instance *instance, CUmemGenericAllocationHandle *handle,
                         void *address);
