// The exports for virtual memory management; see objects/vmm.h.
#include <stddef.h>

#include "api/device_claim.h"
#include "api/memory_pressure.h"
#include "base/driver.gen.h"
#include "core/address_space.h"
#include "core/dispatch.h"
#include "core/state.h"
#include "memory/chunks.h"
#include "objects/pass.gen.h"
#include "objects/vmm.h"

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return reserve_address_range(address, size, alignment, hint, flags);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return free_address_range(address, size);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (properties && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE)
    claim_device(properties->location.id);
  return ALLOCATE_WITH_RETRY(size, create_physical(instance, handle, size, properties, flags));
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  if (!is_chunk_address(handle)) return FORWARD(pass_cuMemRelease(instance, handle));
  return LOCKED((unreference_physical(instance, find_physical(handle)), CUDA_SUCCESS));
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties,
                                                CUmemGenericAllocationHandle handle) {
  return LOCKED(is_chunk_address(handle)
                    ? get_physical_properties(properties, handle)
                    : pass_cuMemGetAllocationPropertiesFromHandle(instance, properties, handle));
}

CUresult cuMemExportToShareableHandle(void *shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  disable_protection("the program calls cuMemExportToShareableHandle, which cannot be replayed");
  if (!is_chunk_address(handle))
    return FORWARD(pass_cuMemExportToShareableHandle(instance, shareable, handle, type, flags));
  if (type == CU_MEM_HANDLE_TYPE_FABRIC)
    return LOCKED(export_fabric_handle(instance, shareable, handle, flags));
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_INVALID_VALUE;
  return LOCKED(find_physical(handle) ? export_chunk(instance, find_chunk(handle), shareable)
                                      : CUDA_ERROR_INVALID_VALUE);
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  if (!is_chunk_address(handle))
    return FORWARD(pass_cuMemMap(instance, address, size, offset, handle, flags));
  return LOCKED(
      map_physical(instance, (struct mapped_range){address, handle, size}, offset, flags));
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return LOCKED(unmap_physical(instance, address, size));
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  return LOCKED(retain_physical(instance, handle, address));
}
