#include "driver_calls.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#include "allocations.h"
#include "base/clock.h"
#include "base/driver.gen.h"
#include "base/dynamic_library.h"
#include "coordinator_client.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "library.h"
#include "messages.h"

#define RECLAIM_TIMEOUT_NS (10 * SECOND)
#define RECLAIM_POLL_NS (20 * MILLISECOND)
#define MAX_POOL_BYTES (1024 * MIB)

// Starts each wrapper, and declares `nccl` and `driver`. All copies share the wrappers, so the
// return address identifies the caller. If it is in none, the program's own NCCL must still work.
#define ENTER_FROM_NCCL()                                                                  \
  struct nccl *nccl =                                                                      \
      find_calling_nccl(__builtin_return_address(0)) ?: find_loaded_nccl(active_instance); \
  if (!nccl || !nccl->instance || nccl->is_closed) return CUDA_ERROR_DEINITIALIZED;        \
  const struct driver *driver = &nccl->instance->driver

// NCCL treats a failed allocation as fatal, so the whole job releases its standbys. That is
// asynchronous: this may be NCCL's proxy thread, for which the big lock's holder or a peer waits.
static bool wait_for_reclaimed_memory(const struct nccl *nccl) {
  static _Atomic uint64_t deadline_ns;
  if (nccl->instance != active_instance || nccl->instance->is_dead) return false;
  uint64_t time_ns = get_time_ns();
  if (atomic_compare_exchange_strong(&deadline_ns, &(uint64_t){0}, time_ns + RECLAIM_TIMEOUT_NS))
    disable_job_protection("NCCL needs the GPU memory or multicast objects that protection takes");
  if (time_ns > deadline_ns) return false;
  sleep_ns(RECLAIM_POLL_NS);
  return true;
}

#define RETRY_IF_OUT_OF_MEMORY(call)                                                           \
  ({                                                                                           \
    CUresult result;                                                                           \
    while ((result = (call)) == CUDA_ERROR_OUT_OF_MEMORY && wait_for_reclaimed_memory(nccl)) { \
    }                                                                                          \
    result;                                                                                    \
  })

static CUresult wrap_cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
  ENTER_FROM_NCCL();
  return RETRY_IF_OUT_OF_MEMORY(driver->cuMemAlloc_v2(address, size));
}

static CUresult wrap_cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                                 const CUmemAllocationProp *properties, unsigned long long flags) {
  ENTER_FROM_NCCL();
  // NCCL probes host allocations, and falls back if they fail.
  TRY(properties && properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE
          ? RETRY_IF_OUT_OF_MEMORY(driver->cuMemCreate(handle, size, properties, flags))
          : driver->cuMemCreate(handle, size, properties, flags));
  return record_handle_reference(nccl, *handle), CUDA_SUCCESS;
}

static CUresult wrap_cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle,
                                                    void *shareable,
                                                    CUmemAllocationHandleType type) {
  ENTER_FROM_NCCL();
  TRY(driver->cuMemImportFromShareableHandle(handle, shareable, type));
  return record_handle_reference(nccl, *handle), CUDA_SUCCESS;
}

static CUresult wrap_cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle,
                                                 void *address) {
  ENTER_FROM_NCCL();
  TRY(driver->cuMemRetainAllocationHandle(handle, address));
  return record_handle_reference(nccl, *handle), CUDA_SUCCESS;
}

static CUresult wrap_cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER_FROM_NCCL();
  return forget_handle_reference(nccl, handle) ? driver->cuMemRelease(handle)
                                               : CUDA_ERROR_DEINITIALIZED;
}

static CUresult wrap_cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                              CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ENTER_FROM_NCCL();
  TRY(driver->cuMemMap(address, size, offset, handle, flags));
  return record_nccl_mapping(nccl, address, size), CUDA_SUCCESS;
}

static CUresult wrap_cuMemUnmap(CUdeviceptr address, size_t size) {
  ENTER_FROM_NCCL();
  return forget_nccl_mappings(nccl, address, size) ? driver->cuMemUnmap(address, size)
                                                   : CUDA_ERROR_DEINITIALIZED;
}

// The shim never unmaps memory that the CPU can access: an NCCL thread may outlive the abort.
static CUresult wrap_cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access,
                                    size_t count) {
  ENTER_FROM_NCCL();
  for (size_t i = 0; access && i < count; i++)
    if (access[i].location.type != CU_MEM_LOCATION_TYPE_DEVICE)
      forget_nccl_mappings(nccl, address, size);
  return driver->cuMemSetAccess(address, size, access, count);
}

// A pool reserves twice the GPU's memory in addresses by default, and cuInit fails once nine
// dead instances that cannot be unloaded keep theirs. NCCL's pools hold only descriptors of
// its work.
static CUresult wrap_cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties) {
  ENTER_FROM_NCCL();
  if (properties && !properties->maxSize && nccl->instance != &first_instance) {
    CUmemPoolProps limited = *properties;
    limited.maxSize = MAX_POOL_BYTES;  // a driver older than CUDA 12.2 may reject it
    if (!driver->cuMemPoolCreate(pool, &limited)) return CUDA_SUCCESS;
  }
  return driver->cuMemPoolCreate(pool, properties);
}

static CUresult wrap_cuMulticastCreate(CUmemGenericAllocationHandle *handle,
                                       const CUmulticastObjectProp *properties) {
  ENTER_FROM_NCCL();
  TRY(RETRY_IF_OUT_OF_MEMORY(driver->cuMulticastCreate(handle, properties)));
  return record_handle_reference(nccl, *handle), CUDA_SUCCESS;
}

// Each rank that uses NVLS calls this while its communicator is created, so before it has a
// standby.
static CUresult wrap_cuMulticastAddDevice(CUmemGenericAllocationHandle handle, CUdevice device) {
  ENTER_FROM_NCCL();
  send_rank_message((struct rank_message){.kind = MULTICAST_USED});
  return driver->cuMulticastAddDevice(handle, device);
}

static CUresult wrap_cuMulticastBindMem(CUmemGenericAllocationHandle handle, size_t offset,
                                        CUmemGenericAllocationHandle memory, size_t memory_offset,
                                        size_t size, unsigned long long flags) {
  ENTER_FROM_NCCL();
  return RETRY_IF_OUT_OF_MEMORY(
      driver->cuMulticastBindMem(handle, offset, memory, memory_offset, size, flags));
}

// Legacy IPC is not known to work between cloned instances, and resetting the exporter's context
// would free memory that the importer still has open.
static CUresult wrap_cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle,
                                           unsigned flags) {
  ENTER_FROM_NCCL();
  disable_job_protection(
      "NCCL shares its buffers through legacy IPC; set NCCL_CUMEM_ENABLE=1 for protection");
  return driver->cuIpcOpenMemHandle_v2(address, handle, flags);
}

static CUresult wrap_cuLibraryLoadData(CUlibrary *library, const void *image,
                                       CUjit_option *jit_keys, void **jit_values,
                                       unsigned jit_count, CUlibraryOption *keys, void **values,
                                       unsigned count) {
  ENTER_FROM_NCCL();
  TRY(driver->cuLibraryLoadData(library, image, jit_keys, jit_values, jit_count, keys, values,
                                count));
  return record_nccl_library(nccl, *library), CUDA_SUCCESS;
}

static CUresult wrap_cuLibraryUnload(CUlibrary library) {
  ENTER_FROM_NCCL();
  return forget_nccl_library(nccl, library) ? driver->cuLibraryUnload(library)
                                            : CUDA_ERROR_DEINITIALIZED;
}

static void *get_wrapper(const struct driver *driver, void *function);

static CUresult wrap_cuGetProcAddress_v2(const char *symbol, void **function, int version,
                                         cuuint64_t flags, CUdriverProcAddressQueryResult *status) {
  ENTER_FROM_NCCL();
  TRY(driver->cuGetProcAddress_v2(symbol, function, version, flags, status));
  *function = get_wrapper(driver, *function);
  return CUDA_SUCCESS;
}

static CUresult wrap_cuGetProcAddress(const char *symbol, void **function, int version,
                                      cuuint64_t flags) {
  ENTER_FROM_NCCL();
  TRY(driver->cuGetProcAddress(symbol, function, version, flags));
  *function = get_wrapper(driver, *function);
  return CUDA_SUCCESS;
}

// Matches by address, since only the driver knows which version a name resolves to.
static void *get_wrapper(const struct driver *driver, void *function) {
#define MATCH(name) \
  if (function == (void *)driver->name) return (__typeof__(driver->name)){wrap_##name}
  MATCH(cuMemAlloc_v2);
  MATCH(cuMemCreate);
  MATCH(cuMemImportFromShareableHandle);
  MATCH(cuMemRetainAllocationHandle);
  MATCH(cuMemRelease);
  MATCH(cuMemMap);
  MATCH(cuMemUnmap);
  MATCH(cuMemSetAccess);
  MATCH(cuMemPoolCreate);
  MATCH(cuMulticastCreate);
  MATCH(cuMulticastAddDevice);
  MATCH(cuMulticastBindMem);
  MATCH(cuIpcOpenMemHandle_v2);
  MATCH(cuLibraryLoadData);
  MATCH(cuLibraryUnload);
  MATCH(cuGetProcAddress_v2);
  MATCH(cuGetProcAddress);
  return function;
}

// Returns the driver function `name` for the NCCL that contains `caller`, or NULL if `caller` is
// not in a tracked NCCL.
void *find_driver_function(const char *name, const void *caller) {
  struct nccl *nccl = find_calling_nccl(caller);
  struct instance *instance = nccl ? nccl->instance : NULL;
  if (!instance || !instance->library) return NULL;
  return get_wrapper(&instance->driver, call_next_dlsym(instance->library, name));
}
