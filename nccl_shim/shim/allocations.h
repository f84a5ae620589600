// The VMM handles, mappings and kernel libraries that one copy of NCCL holds. They belong to no
// context, and in a dead one ncclCommAbort returns at its first error, so the shim releases them.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "library.h"

void record_handle_reference(struct nccl *nccl, CUmemGenericAllocationHandle handle);
void record_nccl_mapping(struct nccl *nccl, CUdeviceptr address, size_t size);
void record_nccl_library(struct nccl *nccl, CUlibrary library);

// Each returns false after `release_nccl_allocations`. The caller must then not call the driver,
// since releasing a handle twice is undefined.
bool forget_handle_reference(struct nccl *nccl, CUmemGenericAllocationHandle handle);
bool forget_nccl_mappings(struct nccl *nccl, CUdeviceptr address, size_t size);
bool forget_nccl_library(struct nccl *nccl, CUlibrary library);

void release_nccl_allocations(struct nccl *nccl);
void unload_nccl_libraries(struct instance *instance);
