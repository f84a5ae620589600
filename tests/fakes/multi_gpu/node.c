// What a node with several GPUs adds to the fake driver: peer access, multicast objects, and limits
// that all instances in a process share. See __init__.py for the settings.
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "../cuda_driver/driver.h"

// From here on, these names are the overrides, and `base_NAME` is the fake driver's function.
#undef cuDeviceCanAccessPeer
#undef cuDeviceGetAttribute
#undef cuMemCreate
#undef cuMemGetAccess
#undef cuMemImportFromShareableHandle
#undef cuMemPoolSetAccess
#undef cuMemRelease
#undef cuMemSetAccess

#define UNUSED __attribute__((unused))
enum { MAX_FILES = 4096, MAX_GRANTS = 256, MAX_BINDINGS = 64 };

// Returns -1 without a current context.
static CUdevice get_current_device(void) {
  CUdevice device;
  return cuCtxGetDevice(&device) ? -1 : device;
}

// Counts the process's distinct memory files whose name contains `name`, and adds up their sizes.
static size_t count_memory_files(const char *name, size_t *total_bytes) {
  ino_t inodes[MAX_FILES];
  size_t count = 0;
  DIR *directory = opendir("/proc/self/fd");
  for (struct dirent *entry; count < MAX_FILES && (entry = readdir(directory));) {
    char target[64] = "";
    struct stat status;
    if (readlinkat(dirfd(directory), entry->d_name, target, sizeof target - 1) < 0 ||
        !strstr(target, name) || fstatat(dirfd(directory), entry->d_name, &status, 0))
      continue;
    size_t index = 0;
    while (index < count && inodes[index] != status.st_ino) index++;
    if (index == count) inodes[count++] = status.st_ino, *total_bytes += status.st_size;
  }
  closedir(directory);
  return count;
}

// The VMM memory that all instances in this process hold.
__attribute__((visibility("default"))) size_t fake_get_vmm_bytes(void) {
  size_t bytes = 0;
  return count_memory_files("fake_driver-memory", &bytes), bytes;
}

__attribute__((visibility("default"))) size_t fake_get_binding_count(void) {
  return count_memory_files("fake_driver-multicast", &(size_t){0});
}

API(cuMemCreate, CUmemGenericAllocationHandle *handle, size_t size,
    const CUmemAllocationProp *properties, unsigned long long flags) {
  size_t limit = get_setting("FAKE_VMM_LIMIT", 0);
  if (limit && fake_get_vmm_bytes() + size > limit) return CUDA_ERROR_OUT_OF_MEMORY;
  return base_cuMemCreate(handle, size, properties, flags);
}

API(cuDeviceGetAttribute, int *value, CUdevice_attribute attribute, CUdevice device) {
  TRY(base_cuDeviceGetAttribute(value, attribute, device));
  if (attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) *value = true;
  if (attribute == CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED)
    *value = get_setting("FAKE_MULTICAST", 0) != 0;
  return CUDA_SUCCESS;
}

// Peer access.

API(cuDeviceCanAccessPeer, int *can_access, CUdevice device, CUdevice peer) {
  *can_access = device != peer && get_setting("FAKE_P2P", 1);
  return CUDA_SUCCESS;
}

static struct grant {
  CUdeviceptr address;
  size_t size;
  CUmemAccessDesc access;
} grants[MAX_GRANTS];
static size_t grant_count;

API(cuMemSetAccess, CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
  bool is_device = access->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  CUdevice current_device = get_current_device();
  if (is_device && (current_device < 0 || access->location.id == current_device))
    return base_cuMemSetAccess(address, size, access, count);
  ENTER(HEALTHY);
  REQUIRE(count == 1 && find_range(address, size) && grant_count < MAX_GRANTS);
  if (is_device && !get_setting("FAKE_P2P", 1)) return CUDA_ERROR_INVALID_DEVICE;
  grants[grant_count++] = (struct grant){address, size, *access};
  return CUDA_SUCCESS;
}

// For a peer only.
API(cuMemGetAccess, unsigned long long *flags, const CUmemLocation *location, CUdeviceptr address) {
  ENTER(HEALTHY);
  *flags = CU_MEM_ACCESS_FLAGS_PROT_NONE;
  for (const struct grant *grant = grants; grant < grants + grant_count; grant++)
    if (address - grant->address < grant->size && grant->access.location.type == location->type &&
        grant->access.location.id == location->id)
      *flags = grant->access.flags;
  return CUDA_SUCCESS;
}

// The pool is always empty.
API(cuMemPoolSetAccess, CUmemoryPool pool, const CUmemAccessDesc *access UNUSED,
    size_t count UNUSED) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(pool, POOL);
  return CUDA_SUCCESS;
}

// A peer's memory is imported as a copy. With FAKE_P2P=2 the link is faulty, and it reads as zeros.
API(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *handle, void *shared,
    CUmemAllocationHandleType type) {
  struct stat status;
  CUuuid uuid = {0};
  bool has_device = !cuDeviceGetUuid(&uuid, get_current_device());
  unsigned physical_device = uuid.bytes[15] - '0';
  if (!has_device || fstat((intptr_t)shared, &status) || (status.st_mode & 7) == physical_device)
    return base_cuMemImportFromShareableHandle(handle, shared, type);
  int copy_fd = memfd_create("fake_driver-peer", MFD_CLOEXEC);
  REQUIRE(!fchmod(copy_fd, 0600 + physical_device) && !ftruncate(copy_fd, status.st_size));
  if (get_setting("FAKE_P2P", 1) == 1)
    REQUIRE(copy_file_range((intptr_t)shared, &(off_t){0}, copy_fd, NULL, status.st_size, 0) > 0);
  CUresult result = base_cuMemImportFromShareableHandle(handle, (void *)(intptr_t)copy_fd, type);
  close(copy_fd);
  return result;
}

// Multicast objects. Each binding holds a memory file, until its object is released.

static struct binding {
  CUmemGenericAllocationHandle handle;
  int fd;
} bindings[MAX_BINDINGS];

API(cuMulticastCreate, CUmemGenericAllocationHandle *handle,
    const CUmulticastObjectProp *properties) {
  if (!get_setting("FAKE_MULTICAST", 0)) return CUDA_ERROR_NOT_SUPPORTED;
  CUmemAllocationProp memory = {
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = get_current_device()}};
  return base_cuMemCreate(handle, properties->size, &memory, 0);
}

API(cuMulticastAddDevice, CUmemGenericAllocationHandle handle, CUdevice device UNUSED) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE((void *)handle, PHYSICAL);
  return CUDA_SUCCESS;
}

API(cuMulticastBindMem, CUmemGenericAllocationHandle handle, size_t offset UNUSED,
    CUmemGenericAllocationHandle memory, size_t memory_offset UNUSED, size_t size UNUSED,
    unsigned long long flags UNUSED) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE((void *)handle, PHYSICAL);
  REQUIRE_HANDLE((void *)memory, PHYSICAL);
  struct binding *binding = bindings;
  while (binding < bindings + MAX_BINDINGS && binding->handle) binding++;
  if (binding == bindings + MAX_BINDINGS ||
      fake_get_binding_count() >= get_setting("FAKE_MULTICAST", 0))
    return CUDA_ERROR_OUT_OF_MEMORY;
  *binding = (struct binding){handle, memfd_create("fake_driver-multicast", MFD_CLOEXEC)};
  return CUDA_SUCCESS;
}

// Releasing an invalid handle is undefined in the real driver, so it aborts here.
API(cuMemRelease, CUmemGenericAllocationHandle handle) {
  if (base_cuMemRelease(handle)) abort();
  LOCK();
  for (struct binding *binding = bindings; binding < bindings + MAX_BINDINGS; binding++)
    if (binding->handle == handle) close(binding->fd), binding->handle = 0;
  return CUDA_SUCCESS;
}

// Fails with `error`, unless the word at `flag` is already set; see `fault_once`.
static CUresult fail_once(const void *packed) {
  const struct {
    uint32_t *flag;
    uint64_t error, padding;
  } *parameters = packed;
  return __atomic_exchange_n(parameters->flag, 1, __ATOMIC_SEQ_CST) ? CUDA_SUCCESS
                                                                    : parameters->error;
}

__attribute__((constructor)) static void add_kernels(void) {
  static const FakeKernel kernel = {"fail_once", {24}, fail_once};
  fake_add_kernel(&kernel);
}
