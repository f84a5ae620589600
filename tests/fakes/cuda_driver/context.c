// Initialisation, devices and contexts.
#include <stddef.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "driver.h"

#define REQUIRE_DEVICE(device) \
  TRY((unsigned)(device) < visible_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE)

#define MAX_DEVICES 8

unsigned visible_count, first_visible;

// Device 0 falls off the bus when the file that FAKE_LOST names appears.
static bool is_lost(unsigned physical) {
  const char *marker = getenv("FAKE_LOST");
  return marker && physical == 0 && !access(marker, F_OK);
}

static Context *primaries[MAX_DEVICES];
static unsigned reference_counts[MAX_DEVICES];
static __thread Context *stack[32];
static __thread size_t depth;

Context *get_current_context(void) { return depth ? stack[depth - 1] : NULL; }

unsigned get_thread_id(void) {
  static unsigned thread_count;
  static __thread unsigned thread;
  return thread ? thread : (thread = ++thread_count);
}

static CUresult check_context(Context *context) {
  if (!is_live(context, CONTEXT)) return CUDA_ERROR_INVALID_CONTEXT;
  return context->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult check_precondition(Precondition precondition) {
  set_thread_value();
  if (!primaries[0]) return CUDA_ERROR_NOT_INITIALIZED;
  if (!sticky_error && primaries[0]->active && is_lost(first_visible))
    sticky_error = CUDA_ERROR_UNKNOWN;
  if (precondition >= HEALTHY) TRY(sticky_error);
  return precondition >= IN_CONTEXT ? check_context(get_current_context()) : CUDA_SUCCESS;
}

// The real driver binds a per-process socket name, which prevents a second instance.
static CUresult bind_process_socket(void) {
  struct sockaddr_un name = {.sun_family = AF_UNIX};
  int length = sprintf(name.sun_path + 1, "cuda-uvmfd-0-%d", getpid());
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (!bind(fd, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path) + 1 + length))
    return CUDA_SUCCESS;
  close(fd);
  return CUDA_ERROR_OPERATING_SYSTEM;
}

API(cuInit, unsigned flags) {
  LOCK();
  REQUIRE(!flags);
  if (primaries[0]) return CUDA_SUCCESS;
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  if (visible && !*visible) return CUDA_ERROR_NO_DEVICE;
  bool by_uuid = visible && !strncmp(visible, "GPU-", 4);
  visible_count = by_uuid ? 1 : get_setting("FAKE_DEVICES", 1);
  first_visible = by_uuid ? visible[strlen(visible) - 1] - '0' : 0;
  TRY(bind_process_socket());
  for (CUdevice device = 0; device < MAX_DEVICES; device++) {
    primaries[device] = create_object(CONTEXT, sizeof(Context), NULL);
    primaries[device]->device = device;
  }
  acquire_leaked_resources();
  return CUDA_SUCCESS;
}

API(cuDeviceGetCount, int *count) {
  ENTER(INITIALISED);
  *count = visible_count;
  return CUDA_SUCCESS;
}

API(cuDeviceGet, CUdevice *device, int ordinal) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(ordinal);
  *device = ordinal;
  return CUDA_SUCCESS;
}

API(cuDeviceGetName, char *name, int size, CUdevice device) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  snprintf(name, size, "Fake GPU %u",
           get_setting("FAKE_MIXED_MODELS", 0) ? first_visible + device : 0);
  return CUDA_SUCCESS;
}

API(cuDeviceGetUuid, CUuuid *uuid, CUdevice device) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  memcpy(uuid->bytes, "fake-gpu-device0", sizeof uuid->bytes);
  uuid->bytes[15] += first_visible + device;
  return CUDA_SUCCESS;
}

API(cuDeviceTotalMem, size_t *size, CUdevice device) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  *size = get_capacity();
  return CUDA_SUCCESS;
}

API(cuDeviceGetAttribute, int *value, CUdevice_attribute attribute, CUdevice device) {
#define ATTRIBUTE(name, value) [CU_DEVICE_ATTRIBUTE_##name] = value
  const int values[CU_DEVICE_ATTRIBUTE_MAX] = {
      ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR, 9),
      ATTRIBUTE(COMPUTE_MODE, get_setting("FAKE_COMPUTE_MODE", CU_COMPUTEMODE_DEFAULT)),
      ATTRIBUTE(MULTIPROCESSOR_COUNT, 4),
      ATTRIBUTE(WARP_SIZE, 32),
      ATTRIBUTE(PAGEABLE_MEMORY_ACCESS, get_setting("FAKE_HMM", 0)),
      ATTRIBUTE(MAX_THREADS_PER_BLOCK, 1024),
      ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR, 2048),
      ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10),
      ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10),
      ATTRIBUTE(UNIFIED_ADDRESSING, 1),
      ATTRIBUTE(CAN_MAP_HOST_MEMORY, 1),
      ATTRIBUTE(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1),
      ATTRIBUTE(MANAGED_MEMORY, 1),
      ATTRIBUTE(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1),
      ATTRIBUTE(HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1),
  };
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  REQUIRE((size_t)attribute < COUNT(values));
  *value = values[attribute];
  return CUDA_SUCCESS;
}

static void reset_context(Context *context) {
  drain_context(context);
  destroy_private_state(context);
  if (sticky_error) destroy_user_objects();
  free_owned_memory(context);
  set_context_active(context, false);
  *context = (Context){.object = context->object, .device = context->device};
  context->object.reset_count++;
}

API(cuDevicePrimaryCtxRetain, CUcontext *context, CUdevice device) {
  ENTER(HEALTHY);
  REQUIRE_DEVICE(device);
  if (is_lost(first_visible + device)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
  reference_counts[device]++;
  set_context_active(primaries[device], true);
  *context = primaries[device];
  return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxRelease, CUdevice device) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  if (!reference_counts[device]) return CUDA_ERROR_INVALID_CONTEXT;
  if (!--reference_counts[device]) reset_context(primaries[device]);
  return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxReset, CUdevice device) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  reset_context(primaries[device]);
  return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxGetState, CUdevice device, unsigned *flags, int *active) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  *flags = primaries[device]->flags;
  *active = primaries[device]->active;
  return CUDA_SUCCESS;
}

API(cuDevicePrimaryCtxSetFlags, CUdevice device, unsigned flags) {
  ENTER(INITIALISED);
  REQUIRE_DEVICE(device);
  primaries[device]->flags = flags;
  return CUDA_SUCCESS;
}

static CUresult push_context(Context *context) {
  if (!is_live(context, CONTEXT)) return CUDA_ERROR_INVALID_CONTEXT;
  if (depth == COUNT(stack)) return CUDA_ERROR_OUT_OF_MEMORY;
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

API(cuCtxCreate, CUcontext *context, CUctxCreateParams *params __attribute__((unused)),
    unsigned flags, CUdevice device) {
  ENTER(HEALTHY);
  REQUIRE_DEVICE(device);
  *context = create_object(CONTEXT, sizeof **context, NULL);
  (*context)->device = device;
  set_context_active(*context, true);
  (*context)->flags = flags;
  return push_context(*context);
}

API(cuCtxDestroy, CUcontext context) {
  ENTER(INITIALISED);
  if (!is_live(context, CONTEXT) || context == primaries[context->device])
    return CUDA_ERROR_INVALID_CONTEXT;
  reset_context(context);
  if (get_current_context() == context) depth--;
  return destroy_object(context, CONTEXT);
}

API(cuCtxPushCurrent, CUcontext context) {
  ENTER(INITIALISED);
  return push_context(context);
}

API(cuCtxPopCurrent, CUcontext *context) {
  ENTER(INITIALISED);
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) *context = get_current_context();
  depth--;
  return CUDA_SUCCESS;
}

API(cuCtxSetCurrent, CUcontext context) {
  ENTER(INITIALISED);
  if (context && !is_live(context, CONTEXT)) return CUDA_ERROR_INVALID_CONTEXT;
  if (depth) depth--;
  return context ? push_context(context) : CUDA_SUCCESS;
}

API(cuCtxGetCurrent, CUcontext *context) {
  ENTER(INITIALISED);
  *context = get_current_context();
  return CUDA_SUCCESS;
}

API(cuCtxGetDevice_v2, CUdevice *device, CUcontext context) {
  ENTER(HEALTHY);
  TRY(check_context(context = context ?: get_current_context()));
  *device = context->device;
  return CUDA_SUCCESS;
}

API(cuCtxGetDevice, CUdevice *device) { return cuCtxGetDevice_v2(device, NULL); }

API(cuCtxSynchronize_v2, CUcontext context) {
  ENTER(HEALTHY);
  if (!context) context = get_current_context();
  TRY(check_context(context));
  TRY(allow_context_wait(context));
  return drain_context(context);
}

API(cuCtxSynchronize, void) { return cuCtxSynchronize_v2(NULL); }

API(cuCtxGetLimit, size_t *value, CUlimit limit) {
  ENTER(IN_CONTEXT);
  REQUIRE(limit < CU_LIMIT_MAX);
  *value = get_current_context()->limits[limit];
  return CUDA_SUCCESS;
}

API(cuCtxSetLimit, CUlimit limit, size_t value) {
  ENTER(IN_CONTEXT);
  REQUIRE(limit < CU_LIMIT_MAX);
  get_current_context()->limits[limit] = value;
  return CUDA_SUCCESS;
}

API(cuCtxGetCacheConfig, CUfunc_cache *config) {
  ENTER(IN_CONTEXT);
  *config = get_current_context()->cache_config;
  return CUDA_SUCCESS;
}

API(cuCtxSetCacheConfig, CUfunc_cache config) {
  ENTER(IN_CONTEXT);
  get_current_context()->cache_config = config;
  return CUDA_SUCCESS;
}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

API(cuCtxGetSharedMemConfig, CUsharedconfig *config) {
  ENTER(IN_CONTEXT);
  *config = get_current_context()->bank_config;
  return CUDA_SUCCESS;
}

API(cuCtxSetSharedMemConfig, CUsharedconfig config) {
  ENTER(IN_CONTEXT);
  get_current_context()->bank_config = config;
  return CUDA_SUCCESS;
}

API(cuCtxGetStreamPriorityRange, int *least, int *greatest) {
  ENTER(IN_CONTEXT);
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return CUDA_SUCCESS;
}
