// The device's address space, and plain allocations in it. A device address holds only an
// inaccessible placeholder in the process; the bytes are in a host mapping elsewhere.
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <stdio.h>

#include "driver.h"

#define PAGE 4096
#define MAX_POISON_BYTES (8 << 20)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

static Range *ranges;  // sorted
static size_t range_count;
static size_t used_bytes;

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

size_t get_capacity(void) { return get_setting("FAKE_MEMORY", 4ull << 30); }

CUresult reserve_capacity(size_t size) {
  if (size > get_capacity() - used_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  used_bytes += size;
  return CUDA_SUCCESS;
}

void release_capacity(size_t size) { used_bytes -= size; }

// New memory is not zero. Large allocations stay untouched, so that they cost nothing.
void poison_memory(void *host, size_t size) {
  if (size <= MAX_POISON_BYTES) memset(host, 0xA5, size);
}

void *map_placeholder(CUdeviceptr hint, size_t size, size_t alignment) {
  char *start = MAP_FAILED;
  if (hint) start = mmap((void *)hint, size, PROT_NONE, ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
  if (start != MAP_FAILED) return start;
  start = mmap(NULL, size + alignment, PROT_NONE, ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  size_t padding = round_up((size_t)start, alignment) - (size_t)start;
  munmap(start, padding);
  munmap(start + padding + size, alignment - padding);
  return start + padding;
}

static size_t find_first_ending_after(CUdeviceptr address) {
  size_t low = 0, high = range_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (ranges[middle].base + ranges[middle].size > address)
      high = middle;
    else
      low = middle + 1;
  }
  return low;
}

void add_range(Range range) {
  size_t index = find_first_ending_after(range.base);
  ranges = reallocarray(ranges, range_count + 1, sizeof range);
  memmove(ranges + index + 1, ranges + index, (range_count++ - index) * sizeof range);
  ranges[index] = range;
}

void remove_range(Range *range) {
  memmove(range, range + 1, (ranges + --range_count - range) * sizeof *range);
}

Range *find_range(CUdeviceptr address, size_t size) {
  size_t index = find_first_ending_after(address);
  return index < range_count && ranges[index].base < address + size ? &ranges[index] : NULL;
}

MemoryKind get_memory_kind(CUdeviceptr address) {
  Range *range = find_range(address, 1);
  return range ? range->memory : PAGEABLE;
}

void *resolve_address(CUdeviceptr address, size_t size) {
  Range *first = find_range(address, 1);
  if (!first || address + size < address) return NULL;
  for (Range *range = first; range; range = find_range(range->base + range->size, 1)) {
    // Adjacent ranges count as one only if their host mappings are adjacent too.
    bool is_contiguous = (size_t)(range->host - first->host) == range->base - first->base;
    if (range->no_access || !is_contiguous) break;
    if (address + size <= range->base + range->size) return first->host + (address - first->base);
  }
  return NULL;
}

static bool is_readable(CUdeviceptr address) {
  struct iovec local = {&(char){0}, 1}, remote = {(void *)address, 1};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1;
}

void *fake_memory(CUdeviceptr address, size_t size) {
  LOCK();
  if (!find_range(address, 1) && get_setting("FAKE_HMM", 0))
    return is_readable(address) && is_readable(address + size - 1) ? (void *)address : NULL;
  Range *range = find_range(address, 1);
  if (range && range->excluded_devices >> running_context->device & 1) return NULL;
  return resolve_address(address, size);
}

CUresult allocate(CUdeviceptr *address, size_t size, MemoryKind memory, void *owner) {
  REQUIRE(size);
  if (memory == DEVICE) TRY(reserve_capacity(size));
  char *host = mmap(NULL, size, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0);
  if (host == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  poison_memory(host, size);
  *address =
      (CUdeviceptr)(memory == DEVICE ? map_placeholder(0, round_up(size, PAGE), PAGE) : host);
  add_range((Range){*address, size, host, memory, owner, false, 0});
  return CUDA_SUCCESS;
}

static void release_range(Range *range) {
  if (range->memory != REGISTERED) unmap_when_idle(range->host, range->size);
  if (range->memory == DEVICE) {
    munmap((void *)range->base, range->size);
    release_capacity(range->size);
  }
  remove_range(range);
}

void free_owned_memory(void *owner) {
  for (size_t i = range_count; i--;) {
    Object *range_owner = ranges[i].owner;
    if (range_owner == owner || range_owner->parent == owner) release_range(&ranges[i]);
  }
}

static CUresult allocate_for_caller(CUdeviceptr *address, size_t size, MemoryKind memory) {
  ENTER(IN_CONTEXT);
  TRY(allow_unsafe_call());
  return allocate(address, size, memory, get_current_context());
}

static CUresult free_for_caller(CUdeviceptr address, MemoryKind kind, MemoryKind other_kind,
                                CUresult unknown_address_error) {
  ENTER(IN_CONTEXT);
  if (!address) return CUDA_SUCCESS;
  TRY(allow_unsafe_call());
  TRY(drain_context(get_current_context()));
  Range *range = find_range(address, 1);
  if (!range || range->base != address || (range->memory != kind && range->memory != other_kind))
    return unknown_address_error;
  release_range(range);
  return CUDA_SUCCESS;
}

API(cuMemAlloc, CUdeviceptr *address, size_t size) {
  return allocate_for_caller(address, size, DEVICE);
}

API(cuMemAllocPitch, CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
    unsigned element __attribute__((unused))) {
  *pitch = round_up(width, 512);
  return cuMemAlloc(address, *pitch * height);
}

API(cuMemAllocManaged, CUdeviceptr *address, size_t size, unsigned flags __attribute__((unused))) {
  return allocate_for_caller(address, size, MANAGED);
}

API(cuMemFree, CUdeviceptr address) {
  return free_for_caller(address, DEVICE, MANAGED, CUDA_ERROR_INVALID_VALUE);
}

API(cuMemHostAlloc, void **host, size_t size, unsigned flags __attribute__((unused))) {
  CUdeviceptr address;
  TRY(allocate_for_caller(&address, size, PINNED));
  *host = (void *)address;
  return CUDA_SUCCESS;
}

API(cuMemAllocHost, void **host, size_t size) { return cuMemHostAlloc(host, size, 0); }

API(cuMemFreeHost, void *host) {
  return free_for_caller((CUdeviceptr)host, PINNED, PINNED, CUDA_ERROR_INVALID_VALUE);
}

API(cuMemHostRegister, void *host, size_t size, unsigned flags) {
  ENTER(IN_CONTEXT);
  REQUIRE(host && size);
  TRY(allow_unsafe_call());
  if (size == get_setting("FAKE_UNPINNABLE_SIZE", 0))
    return fputs("fake: not pinned\n", stderr), CUDA_ERROR_OUT_OF_MEMORY;
  if (find_range((CUdeviceptr)host, size)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  Context *context = get_current_context();
  unsigned excluded_devices = flags & CU_MEMHOSTREGISTER_PORTABLE ? 0 : ~(1u << context->device);
  add_range((Range){(CUdeviceptr)host, size, host, REGISTERED, &context->object, false,
                    excluded_devices});
  return CUDA_SUCCESS;
}

API(cuMemHostUnregister, void *host) {
  return free_for_caller((CUdeviceptr)host, REGISTERED, REGISTERED,
                         CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
}

API(cuMemHostGetDevicePointer, CUdeviceptr *address, void *host, unsigned flags) {
  ENTER(IN_CONTEXT);
  MemoryKind memory = get_memory_kind((CUdeviceptr)host);
  REQUIRE(!flags && (memory == PINNED || memory == REGISTERED));
  *address = (CUdeviceptr)host;
  return CUDA_SUCCESS;
}

API(cuMemGetInfo, size_t *available, size_t *total) {
  ENTER(IN_CONTEXT);
  *total = get_capacity();
  *available = *total - used_bytes;
  return CUDA_SUCCESS;
}

API(cuMemGetAddressRange, CUdeviceptr *base, size_t *size, CUdeviceptr address) {
  ENTER(IN_CONTEXT);
  Range *range = find_range(address, 1);
  if (!range) return CUDA_ERROR_NOT_FOUND;
  if (base) *base = range->base;
  if (size) *size = range->size;
  return CUDA_SUCCESS;
}

// An unknown address has zero for each attribute.
static CUresult get_pointer_attribute(void *out, CUpointer_attribute attribute,
                                      CUdeviceptr address) {
  Range *found = find_range(address, 1), range = found ? *found : (Range){0};
  bool pinned = range.memory == PINNED || range.memory == REGISTERED;
  bool has_context = found && range.owner->kind == CONTEXT;
  CUmemorytype type = pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
#define ATTRIBUTE(name, Type, value) \
  case CU_POINTER_ATTRIBUTE_##name: *(Type *)out = found ? (Type)(value) : 0; return CUDA_SUCCESS
  switch (attribute) {
    ATTRIBUTE(CONTEXT, CUcontext, has_context ? range.owner : NULL);
    ATTRIBUTE(MEMORY_TYPE, unsigned, type);
    ATTRIBUTE(DEVICE_POINTER, CUdeviceptr, address);
    ATTRIBUTE(HOST_POINTER, CUdeviceptr, pinned || range.memory == MANAGED ? address : 0);
    ATTRIBUTE(IS_MANAGED, unsigned, range.memory == MANAGED);
    ATTRIBUTE(DEVICE_ORDINAL, int, 0);
    ATTRIBUTE(RANGE_START_ADDR, CUdeviceptr, range.base);
    ATTRIBUTE(RANGE_SIZE, size_t, range.size);
    default: return CUDA_ERROR_NOT_SUPPORTED;
  }
}

API(cuPointerGetAttribute, void *out, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(HEALTHY);
  REQUIRE(find_range(address, 1));
  return get_pointer_attribute(out, attribute, address);
}

API(cuPointerGetAttributes, unsigned count, CUpointer_attribute *attributes, void **out,
    CUdeviceptr address) {
  ENTER(HEALTHY);
  for (unsigned i = 0; i < count; i++) TRY(get_pointer_attribute(out[i], attributes[i], address));
  return CUDA_SUCCESS;
}

// Stream-ordered allocation, with no pool behind it.
API(cuMemAllocAsync, CUdeviceptr *address, size_t size, CUstream stream __attribute__((unused))) {
  return cuMemAlloc(address, size);
}

API(cuMemFreeAsync, CUdeviceptr address, CUstream stream __attribute__((unused))) {
  return cuMemFree(address);
}

API(cuDeviceGetDefaultMemPool, CUmemoryPool *pool, CUdevice device __attribute__((unused))) {
  ENTER(HEALTHY);
  static CUmemoryPool default_pool;
  *pool = default_pool = default_pool ?: create_object(POOL, sizeof(Object), NULL);
  return CUDA_SUCCESS;
}

// As on an H100, a pool reserves 160 GiB of addresses by default. Nothing releases them.
API(cuMemPoolCreate, CUmemoryPool *pool, const CUmemPoolProps *properties) {
  ENTER(HEALTHY);
  int fd = memfd_create("fake-pool", MFD_CLOEXEC);
  void *base = mmap(NULL, properties->maxSize ?: 160ull << 30, PROT_NONE, MAP_SHARED, fd, 0);
  close(fd);
  if (base == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *pool = create_object(POOL, sizeof(Object), NULL);
  return CUDA_SUCCESS;
}

API(cuMemPoolSetAttribute, CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(pool, POOL);
  REQUIRE(attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && value);
  return CUDA_SUCCESS;
}

// The pool is always empty.
API(cuMemPoolGetAttribute, CUmemoryPool pool, CUmemPool_attribute attribute, void *value) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(pool, POOL);
  REQUIRE(attribute >= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD);
  *(cuuint64_t *)value = 0;
  return CUDA_SUCCESS;
}

// Like the real driver, this refuses legacy IPC for mapped memory. Other kinds have no IPC either.
#define UNUSED __attribute__((unused))

API(cuIpcGetMemHandle, CUipcMemHandle *handle UNUSED, CUdeviceptr address UNUSED) {
  return CUDA_ERROR_INVALID_VALUE;
}

API(cuIpcOpenMemHandle, CUdeviceptr *address UNUSED, CUipcMemHandle handle UNUSED,
    unsigned flags UNUSED) {
  return CUDA_ERROR_INVALID_VALUE;
}

API(cuIpcCloseMemHandle, CUdeviceptr address UNUSED) { return CUDA_ERROR_INVALID_VALUE; }
