#include "transport.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call)                \
  do {                           \
    CUresult failure = (call);   \
    if (failure) return failure; \
  } while (0)

enum { BUFFER_BYTES = 2 << 20 };

// Like cudart, it finds only cuGetProcAddress with dlsym.
void *get_driver_function(const char *name) {
  __typeof__(cuGetProcAddress) *get_address =
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
  void *function = NULL;
  get_address(name, &function, 12080, 0, NULL);
  return function;
}

static bool is_disabled(const char *variable) { return !strcmp(getenv(variable) ?: "", "0"); }

static void log_message(void) {}

// NCCL finds a plugin's interface with dlsym, and passes it a logger.
static void load_plugin(const char *variable, const char *symbol) {
  void *library = getenv(variable) ? dlopen(getenv(variable), RTLD_NOW | RTLD_LOCAL) : NULL;
  void (*volatile initialize)(void (*)(void)) = library ? dlsym(library, symbol) : NULL;
  if (initialize) initialize(log_message);
}

// Like NCCL, it keeps its reference to `*memory` until the buffer is freed.
static CUresult allocate_buffer(CUdeviceptr *address, CUmemGenericAllocationHandle *memory,
                                CUdevice device, CUmemLocationType accessor) {
  CUmemAllocationProp properties = {
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
  CUmemAccessDesc access = {{.type = accessor, .id = device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  TRY(DRIVER(cuMemCreate)(memory, BUFFER_BYTES, &properties, 0));
  TRY(DRIVER(cuMemAddressReserve)(address, BUFFER_BYTES, 0, 0, 0));
  TRY(DRIVER(cuMemMap)(*address, BUFFER_BYTES, 0, *memory, 0));
  TRY(DRIVER(cuMemSetAccess)(*address, BUFFER_BYTES, &access, 1));
  return CUDA_SUCCESS;
}

static CUresult free_buffer(CUdeviceptr address) {
  if (!address) return CUDA_SUCCESS;
  CUmemGenericAllocationHandle memory;
  TRY(DRIVER(cuMemRetainAllocationHandle)(&memory, (void *)address));
  TRY(DRIVER(cuMemRelease)(memory));
  TRY(DRIVER(cuMemUnmap)(address, BUFFER_BYTES));
  TRY(DRIVER(cuMemRelease)(memory));
  TRY(DRIVER(cuMemAddressFree)(address, BUFFER_BYTES));
  return CUDA_SUCCESS;
}

// With FAKE_NCCL_SHM, it also has a buffer that the CPU can access.
CUresult open_transport(Transport *transport) {
  load_plugin("NCCL_NET_PLUGIN", "ncclNetPlugin_v10");
  load_plugin("NCCL_TUNER_PLUGIN", "ncclTunerPlugin_v4");
  if (is_disabled("NCCL_CUMEM_ENABLE")) {  // the fake driver has no legacy IPC, so this call fails
    DRIVER(cuIpcOpenMemHandle)(&(CUdeviceptr){0}, (CUipcMemHandle){0}, 0);
    return CUDA_SUCCESS;
  }
  CUdevice device;
  CUmemGenericAllocationHandle memory;
  int has_multicast;
  TRY(DRIVER(cuCtxGetDevice)(&device));
  if (getenv("FAKE_NCCL_SHM"))
    TRY(allocate_buffer(&transport->host_buffer, &memory, device, CU_MEM_LOCATION_TYPE_HOST_NUMA));
  TRY(allocate_buffer(&transport->buffer, &memory, device, CU_MEM_LOCATION_TYPE_DEVICE));
  TRY(DRIVER(cuDeviceGetAttribute)(&has_multicast, CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED,
                                   device));
  if (!has_multicast || is_disabled("NCCL_NVLS_ENABLE")) return CUDA_SUCCESS;
  TRY(DRIVER(cuMulticastCreate)(&transport->multicast,
                                &(CUmulticastObjectProp){.size = BUFFER_BYTES}));
  TRY(DRIVER(cuMulticastAddDevice)(transport->multicast, device));
  TRY(DRIVER(cuMulticastBindMem)(transport->multicast, 0, memory, 0, BUFFER_BYTES, 0));
  return CUDA_SUCCESS;
}

// Like NCCL's commFree, it returns at its first error, and so frees nothing in a dead context.
CUresult close_transport(Transport *transport) {
  TRY(free_buffer(transport->buffer));
  TRY(free_buffer(transport->host_buffer));
  if (transport->multicast) TRY(DRIVER(cuMemRelease)(transport->multicast));
  return CUDA_SUCCESS;
}
