// User buffers. NCCL's own allocations are freed with its instance, so the arena serves
// ncclMemAlloc. Registration only lets peers write directly into a buffer, so it is skipped under
// protection.

#include <stdlib.h>
#include <string.h>

#include "base/driver.gen.h"
#include "base/macros.h"
#include "calls.h"
#include "comm_creation.h"
#include "core/address_space.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "ipc/process_state.h"
#include "library.h"
#include "memory/chunks.h"

// Earlier versions of ncclMemAlloc give every peer GPU access.
enum { OWNER_ONLY_ACCESS_VERSION = 23206 };

static char placeholder_registration;

ncclResult ncclCommRegister(void *comm, void *buffer, size_t size, void **handle) {
  RETURN_IF_DIRECT(ncclCommRegister, comm, buffer, size, handle);
  if (comm && handle && is_protecting()) return *handle = &placeholder_registration, NCCL_SUCCESS;
  return NCCL_FORWARD(nccl->ncclCommRegister(TO_DRIVER_HANDLE(comm), buffer, size, handle));
}

ncclResult ncclCommDeregister(void *comm, void *handle) {
  RETURN_IF_DIRECT(ncclCommDeregister, comm, handle);
  if (handle == &placeholder_registration) return NCCL_SUCCESS;
  return NCCL_FORWARD(nccl->ncclCommDeregister(TO_DRIVER_HANDLE(comm), handle));
}

// NCCL requests a FABRIC handle where the GPU has them, since a window across nodes needs one.
static CUresult create_memory(CUmemGenericAllocationHandle *memory, size_t size) {
  CUmemAllocationProp properties = {
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = primary_context.device},
      .allocFlags.gpuDirectRDMACapable = get_device_attribute(
          active_instance, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)};
  if (get_device_attribute(active_instance, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) {
    CUresult result = cuMemCreate(memory, size, &properties, 0);
    if (result != CUDA_ERROR_NOT_PERMITTED && result != CUDA_ERROR_NOT_SUPPORTED) return result;
  }
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  return cuMemCreate(memory, size, &properties, 0);
}

// It does not end protection, since only a second GPU's context can use this access.
static CUresult grant_peer_access(struct instance *instance, CUdeviceptr address, size_t size) {
  int device_count;
  TRY(instance->driver.cuDeviceGetCount(&device_count));
  for (CUdevice peer = 0; peer < device_count; peer++) {
    int can_access = false;
    if (peer != instance->device)
      instance->driver.cuDeviceCanAccessPeer(&can_access, peer, instance->device);
    if (can_access) TRY(set_memory_access(instance, address, size, peer, true));
  }
  return CUDA_SUCCESS;
}

static CUresult map_memory(CUdeviceptr address, size_t size, CUmemGenericAllocationHandle memory) {
  TRY(cuMemMap(address, size, 0, memory, 0));
  CUmemAccessDesc access = {
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = primary_context.device},
      .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUresult result = cuMemSetAccess(address, size, &access, 1);
  if (!result && get_nccl_version() < OWNER_ONLY_ACCESS_VERSION)
    result = LOCKED(grant_peer_access(instance, address, size));
  if (result) cuMemUnmap(address, size);
  return result;
}

// Makes the calls that NCCL would, through the shim, so that the buffer has the same capabilities.
static CUresult allocate_buffer(CUdeviceptr *address, size_t size) {
  if (!strcmp(getenv("NCCL_CUMEM_ENABLE") ?: "", "0")) return cuMemAlloc_v2(address, size);
  CUmemGenericAllocationHandle memory;
  TRY(create_memory(&memory, size));
  CUresult result = cuMemAddressReserve(address, size, GRANULE, 0, 0);
  if (!result && (result = map_memory(*address, size, memory))) cuMemAddressFree(*address, size);
  if (result) cuMemRelease(memory);
  return result;
}

// Like NCCL's, the buffer holds one reference to its handle.
static CUresult free_buffer(CUdeviceptr address) {
  if (is_chunk_address(address)) return cuMemFree_v2(address);
  size_t size;
  CUmemGenericAllocationHandle memory;
  TRY(cuMemGetAddressRange_v2(NULL, &size, address));
  TRY(cuMemRetainAllocationHandle(&memory, (void *)address));
  TRY(cuMemRelease(memory));
  TRY(cuMemUnmap(address, size));
  TRY(cuMemRelease(memory));
  return cuMemAddressFree(address, size);
}

ncclResult ncclMemAlloc(void **address, size_t size) {
  RETURN_IF_DIRECT(ncclMemAlloc, address, size);
  if (is_protecting() && address && size && acquire_primary_context()) {
    CUresult result = allocate_buffer((CUdeviceptr *)address, round_up(size, GRANULE));
    return result ? NCCL_CUDA_ERROR : NCCL_SUCCESS;
  }
  return NCCL_FORWARD(nccl->ncclMemAlloc(address, size));
}

ncclResult ncclMemFree(void *address) {
  RETURN_IF_DIRECT(ncclMemFree, address);
  if (!is_in_arena((CUdeviceptr)address)) return NCCL_FORWARD(nccl->ncclMemFree(address));
  return free_buffer((CUdeviceptr)address) ? NCCL_CUDA_ERROR : NCCL_SUCCESS;
}
