// The driver's allocation calls, served from the arena, and the pointer queries for which the
// driver would describe the chunk instead of the allocation.
#include <stdbool.h>
#include <stddef.h>

#include "api/device_claim.h"
#include "api/memory_pressure.h"
#include "base/driver.gen.h"
#include "base/macros.h"
#include "core/address_space.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "memory/allocator.h"
#include "memory/chunks.h"
#include "objects/deferred_free.h"
#include "objects/pass.gen.h"
#include "objects/pools.h"

static CUresult allocate_device_memory(struct instance *instance, CUdeviceptr *address,
                                       size_t size) {
  if (state == FINISHED)
    disable_protection("the program destroyed its context and created another");
  if (!is_protecting() || !thread.context_depth || !address || !size)
    return pass_cuMemAlloc_v2(instance, address, size);
  CUresult result = allocate_from_arena(instance, address, size);
  if (result == CUDA_SUCCESS || result == CUDA_ERROR_OUT_OF_MEMORY) return result;
  TRY(pass_cuMemAlloc_v2(instance, address, size));
  return disable_protection("the driver cannot allocate exportable memory");
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
  claim_current_device();
  return ALLOCATE_WITH_RETRY(size, allocate_device_memory(instance, address, size));
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
                            unsigned element_size) {
  size_t rounded = round_up(width, 512), size;
  bool is_valid = pitch && (element_size == 4 || element_size == 8 || element_size == 16) &&
                  rounded >= width && !__builtin_mul_overflow(rounded, height, &size);
  if (!is_protecting() || !is_valid)
    return FORWARD(pass_cuMemAllocPitch_v2(instance, address, pitch, width, height, element_size));
  TRY(cuMemAlloc_v2(address, size));
  *pitch = rounded;
  return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  return is_chunk_address(address) ? free_allocation(address, true)
                                   : FORWARD(pass_cuMemFree_v2(instance, address));
}

// Programs size their pools by `*available`, so it must already exclude the memory that the engine
// and the standby will allocate.
CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
  if (is_on_other_device()) return FORWARD(pass_cuMemGetInfo_v2(instance, available, total));
  TRY(run_deferred_frees());
  wait_until_memory_stable();
  TRY(FORWARD(pass_cuMemGetInfo_v2(instance, available, total)));
  lock();
  if (available && is_protecting()) *available += get_spare_bytes() + get_pooled_bytes();
  unlock();
  return CUDA_SUCCESS;
}

static bool get_allocation_range(CUdeviceptr address, CUdeviceptr *base, size_t *size) {
  lock();
  const struct allocation *found = find_allocation(address);
  if (found) *base = found->address, *size = found->size;
  unlock();
  return found;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  if (!is_chunk_address(address))
    return FORWARD(pass_cuMemGetAddressRange_v2(instance, base, size, address));
  return get_allocation_range(address, base ?: &(CUdeviceptr){0}, size ?: &(size_t){0})
             ? CUDA_SUCCESS
             : CUDA_ERROR_NOT_FOUND;
}

static void correct_pointer_attribute(struct instance *instance, CUpointer_attribute attribute,
                                      void *value, CUdeviceptr address) {
  CUdeviceptr base;
  size_t size;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
    CUcontext *context = value;
    *context = get_allocation_range(address, &base, &size) ? primary_context.virtual_handle
                                                           : TO_VIRTUAL_HANDLE(*context);
  } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && instance->translates_handles) {
    *(int *)value = swap_device(instance, *(int *)value);
  } else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR &&
             get_allocation_range(address, &base, &size)) {
    *(CUdeviceptr *)value = base;
  } else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE &&
             get_allocation_range(address, &base, &size)) {
    *(size_t *)value = size;
  }
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  TRY(FORWARD(pass_cuPointerGetAttribute(instance, value, attribute, address)));
  correct_pointer_attribute(active_instance, attribute, value, address);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values,
                                CUdeviceptr address) {
  TRY(FORWARD(pass_cuPointerGetAttributes(instance, count, attributes, values, address)));
  for (unsigned i = 0; i < count; i++)
    correct_pointer_attribute(active_instance, attributes[i], values[i], address);
  return CUDA_SUCCESS;
}
