// Virtual memory management over memfd. Each reservation has a backing range on the host, which
// holds its mappings at the same offsets.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "driver.h"

#define GRANULARITY (2 << 20)

typedef struct Reservation {
  CUdeviceptr base;
  size_t size;
  char *host;
  struct Reservation *next;
} Reservation;

typedef struct {
  Object object;
  int fd;
  size_t size, accounted_bytes;
  unsigned reference_count;  // the handle and each mapping
  bool exportable;
  bool fabric;
  CUdevice device;
} Physical;

static Reservation *reservations;

static Reservation **find_reservation(CUdeviceptr address, size_t size) {
  Reservation **link = &reservations;
  while (*link && (address >= (*link)->base + (*link)->size || address + size <= (*link)->base))
    link = &(*link)->next;
  return link;
}

bool is_reserved(CUdeviceptr address, size_t size) { return *find_reservation(address, size); }

API(cuMemGetAllocationGranularity, size_t *granularity,
    const CUmemAllocationProp *properties __attribute__((unused)),
    CUmemAllocationGranularity_flags option __attribute__((unused))) {
  ENTER(INITIALISED);
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

API(cuMemAddressReserve, CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint,
    unsigned long long flags) {
  ENTER(HEALTHY);
  REQUIRE(size && size % GRANULARITY == 0 && hint % GRANULARITY == 0 && !flags);
  if (is_reserved(hint, size)) hint = 0;
  void *base = map_placeholder(hint, size, alignment > GRANULARITY ? alignment : GRANULARITY);
  if (!base) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = (CUdeviceptr)base;
  Reservation *reservation = malloc(sizeof *reservation);
  *reservation = (Reservation){*address, size, NULL, reservations};
  reservations = reservation;
  return CUDA_SUCCESS;
}

API(cuMemAddressFree, CUdeviceptr address, size_t size) {
  ENTER(INITIALISED);
  Reservation **link = find_reservation(address, 1), *found = *link;
  REQUIRE(found && found->base == address && found->size == size && !find_range(address, size));
  munmap((void *)address, size);
  if (found->host) unmap_when_idle(found->host, size);
  *link = found->next;
  free(found);
  return CUDA_SUCCESS;
}

static Physical *create_physical(CUmemGenericAllocationHandle *handle, int fd, size_t size) {
  Physical *physical = create_object(PHYSICAL, sizeof *physical, NULL);
  *physical = (Physical){physical->object, fd, size, .reference_count = 1};
  *handle = (CUmemGenericAllocationHandle)physical;
  return physical;
}

static void release_physical(Physical *physical) {
  if (--physical->reference_count) return;
  release_capacity(physical->accounted_bytes);
  close(physical->fd);
  destroy_object(physical, PHYSICAL);
}

API(cuMemCreate, CUmemGenericAllocationHandle *handle, size_t size,
    const CUmemAllocationProp *properties, unsigned long long flags) {
  ENTER(HEALTHY);
  REQUIRE(size && size % GRANULARITY == 0 && !flags);
  REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED);
  REQUIRE(properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
          (unsigned)properties->location.id < visible_count);
  bool fabric = properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC;
  if (fabric && !get_setting("FAKE_IMEX", 0)) return CUDA_ERROR_NOT_PERMITTED;
  TRY(reserve_capacity(size));
  int fd = memfd_create("fake_driver-memory", MFD_CLOEXEC);
  fchmod(fd,
         0600 + first_visible + properties->location.id);  // the mode tells an importer the device
  void *host = MAP_FAILED;
  if (!ftruncate(fd, size)) host = mmap(NULL, size, PROT_WRITE, MAP_SHARED, fd, 0);
  if (host == MAP_FAILED) {
    close(fd);
    release_capacity(size);
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  poison_memory(host, size);
  munmap(host, size);
  Physical *physical = create_physical(handle, fd, size);
  physical->accounted_bytes = size;
  physical->device = properties->location.id;
  physical->fabric = fabric;
  physical->exportable =
      properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  return CUDA_SUCCESS;
}

API(cuMemRetainAllocationHandle, CUmemGenericAllocationHandle *handle, void *address) {
  ENTER(HEALTHY);
  Range *range = find_range((CUdeviceptr)address, 1);
  REQUIRE(range && range->memory == MAPPED);
  ((Physical *)range->owner)->reference_count++;
  *handle = (CUmemGenericAllocationHandle)range->owner;
  return CUDA_SUCCESS;
}

API(cuMemRelease, CUmemGenericAllocationHandle handle) {
  ENTER(INITIALISED);
  Physical *physical = (Physical *)handle;
  REQUIRE_HANDLE(physical, PHYSICAL);
  release_physical(physical);
  return CUDA_SUCCESS;
}

API(cuMemExportToShareableHandle, void *out, CUmemGenericAllocationHandle handle,
    CUmemAllocationHandleType type, unsigned long long flags) {
  ENTER(HEALTHY);
  Physical *physical = (Physical *)handle;
  REQUIRE_HANDLE(physical, PHYSICAL);
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    REQUIRE(physical->fabric && !flags);
    *(CUmemFabricHandle *)out = (CUmemFabricHandle){"fabric"};
    return CUDA_SUCCESS;
  }
  REQUIRE(physical->exportable && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
  *(int *)out = fcntl(physical->fd, F_DUPFD_CLOEXEC, 0);
  return *(int *)out < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

API(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle *handle, void *shared,
    CUmemAllocationHandleType type) {
  ENTER(HEALTHY);
  struct stat status;
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !fstat((intptr_t)shared, &status));
  unsigned device = (status.st_mode & 7) - first_visible;
  REQUIRE(device < visible_count);
  int fd = fcntl((intptr_t)shared, F_DUPFD_CLOEXEC, 0);
  if (fd < 0) return CUDA_ERROR_OPERATING_SYSTEM;
  create_physical(handle, fd, status.st_size)->device = device;
  return CUDA_SUCCESS;
}

API(cuMemMap, CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
    unsigned long long flags) {
  ENTER(HEALTHY);
  Physical *physical = (Physical *)handle;
  REQUIRE_HANDLE(physical, PHYSICAL);
  Reservation *reservation = *find_reservation(address, 1);
  REQUIRE(reservation && address % GRANULARITY == 0 &&
          address + size <= reservation->base + reservation->size && !flags);
  REQUIRE(!find_range(address, size));
  if (offset || size != physical->size) return CUDA_ERROR_NOT_SUPPORTED;
  if (!reservation->host &&
      !(reservation->host = map_placeholder(0, reservation->size, GRANULARITY)))
    return CUDA_ERROR_OUT_OF_MEMORY;
  char *host = reservation->host + (address - reservation->base);
  if (mmap(host, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, physical->fd, 0) != host)
    return CUDA_ERROR_OUT_OF_MEMORY;
  physical->reference_count++;
  add_range((Range){address, size, host, MAPPED, &physical->object, .no_access = true,
                    .excluded_devices = ~(1u << physical->device)});
  return CUDA_SUCCESS;
}

static bool is_whole_mappings(CUdeviceptr address, size_t size) {
  CUdeviceptr end = address + size;
  while (address < end) {
    Range *range = find_range(address, 1);
    if (!range || range->memory != MAPPED || range->base != address) return false;
    address += range->size;
  }
  return size && address == end;
}

API(cuMemSetAccess, CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
  ENTER(HEALTHY);
  REQUIRE(count == 1 && is_whole_mappings(address, size));
  REQUIRE(access->location.id == ((Physical *)find_range(address, 1)->owner)->device);  // no peers
  for (CUdeviceptr current = address; current < address + size;
       current += find_range(current, 1)->size)
    find_range(current, 1)->no_access = access->flags == CU_MEM_ACCESS_FLAGS_PROT_NONE;
  return CUDA_SUCCESS;
}

API(cuMemUnmap, CUdeviceptr address, size_t size) {
  ENTER(INITIALISED);
  REQUIRE(is_whole_mappings(address, size));
  for (Range *range; (range = find_range(address, size)); remove_range(range)) {
    // Anonymous pages replace the mapping, since a running kernel may still hold a pointer.
    mmap(range->host, range->size, PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    release_physical((Physical *)range->owner);
  }
  // Otherwise each instance that a recovery abandons would keep terabytes of address space.
  Reservation *reservation = *find_reservation(address, 1);
  if (!find_range(reservation->base, reservation->size))
    unmap_when_idle(reservation->host, reservation->size), reservation->host = NULL;
  return CUDA_SUCCESS;
}
