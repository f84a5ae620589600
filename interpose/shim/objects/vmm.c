#include "objects/vmm.h"

#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "base/library_clone.h"
#include "base/list.h"
#include "base/macros.h"
#include "core/address_space.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "memory/allocator.h"
#include "memory/chunks.h"
#include "objects/pass.gen.h"
#include "objects/streams.h"

static struct reservation {
  CUdeviceptr address;
  size_t size;
  struct reservation *next;
} *reservations;  // sorted by address

static bool is_tracking(void) { return is_protecting() && shared_page; }

static CUdeviceptr add_reservation(size_t size, size_t alignment, CUdeviceptr min_address) {
  CUdeviceptr address = round_up(min_address, alignment);
  struct reservation **link = &reservations;
  for (; *link && (*link)->address < address + size; link = &(*link)->next)
    if ((*link)->address + (*link)->size > address)
      address = round_up((*link)->address + (*link)->size, alignment);
  struct reservation *reservation =
      is_in_arena(address + size - 1) ? malloc(sizeof *reservation) : NULL;
  if (!reservation) return 0;
  *reservation = (struct reservation){address, size, *link};
  *link = reservation;
  return address;
}

// Unloading `instance` would release the range, and a later one could reserve it again.
static CUresult reserve_in_driver(struct instance *instance, CUdeviceptr *address, size_t size,
                                  size_t alignment, CUdeviceptr hint, unsigned long long flags) {
  TRY(pass_cuMemAddressReserve(instance, address, size, alignment, hint, flags));
  instance->has_shared_pointers = true;
  return CUDA_SUCCESS;
}

// A `hint` outside the arena is forwarded to the driver. Mapping memory there disables protection.
CUresult reserve_address_range(CUdeviceptr *address, size_t size, size_t alignment,
                               CUdeviceptr hint, unsigned long long flags) {
  bool is_supported = address && size && size % GRANULE == 0 && size < ARENA_BYTES && !flags &&
                      alignment < CHUNK_SPACE_BYTES && !(alignment & (alignment - 1));
  bool is_hint_in_arena = is_in_arena(hint) && !is_chunk_address(hint);
  lock();
  CUdeviceptr reserved_address = 0;
  if (is_supported && (hint ? is_hint_in_arena && shared_page : is_tracking()))
    reserved_address = add_reservation(size, alignment > GRANULE ? alignment : GRANULE,
                                       hint ?: ARENA + CHUNK_SPACE_BYTES);
  unlock();
  if (!reserved_address)
    return FORWARD_AS("cuMemAddressReserve",
                      reserve_in_driver(instance, address, size, alignment, hint, flags));
  *address = reserved_address;
  return CUDA_SUCCESS;
}

CUresult free_address_range(CUdeviceptr address, size_t size) {
  if (!is_in_arena(address)) {
    CUresult result =
        FORWARD_AS("cuMemAddressFree", pass_cuMemAddressFree(instance, address, size));
    // The range may belong to an earlier instance, which never frees it.
    return active_instance->translates_handles && result == CUDA_ERROR_INVALID_VALUE ? CUDA_SUCCESS
                                                                                     : result;
  }
  lock();
  struct reservation **link = &reservations;
  while (*link && ((*link)->address != address || (*link)->size != size)) link = &(*link)->next;
  struct reservation *found = *link;
  if (found) *link = found->next;
  unlock();
  free(found);
  return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

struct physical_allocation {
  struct object object;
  CUmemAllocationProp properties;
  size_t size;
  unsigned reference_count;  // handles and mappings
};

static CUresult reuse_virtual_handle(struct instance *instance, struct object *object,
                                     void **driver_handle) {
  (void)instance;
  *driver_handle = object->virtual_handle;
  return CUDA_SUCCESS;
}

static const struct object_kind physical_kind = {.create = reuse_virtual_handle};

struct physical_allocation *find_physical(CUmemGenericAllocationHandle handle) {
  return find_object((void *)handle, &physical_kind);
}

void unreference_physical(struct instance *instance, struct physical_allocation *physical) {
  if (!physical || --physical->reference_count) return;
  CUdeviceptr base_address = (CUdeviceptr)physical->object.virtual_handle;
  remove_object(&physical->object);
  free_to_arena(instance, base_address, last_barrier_id);
}

static bool is_supported_allocation(const CUmemAllocationProp *properties) {
  return properties->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
         properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
         properties->location.id == primary_context.device &&
         !(properties->requestedHandleTypes &
           ~(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC)) &&
         !properties->allocFlags.compressionType && !properties->allocFlags.usage;
}

// Programs try unusual properties and fall back, so only a successful call disables protection.
static CUresult create_in_driver(struct instance *instance, CUmemGenericAllocationHandle *handle,
                                 size_t size, const CUmemAllocationProp *properties,
                                 unsigned long long flags) {
  TRY(pass_cuMemCreate(instance, handle, size, properties, flags));
  return disable_protection("the program calls cuMemCreate for memory that cannot be saved");
}

CUresult create_physical(struct instance *instance, CUmemGenericAllocationHandle *handle,
                         size_t size, const CUmemAllocationProp *properties,
                         unsigned long long flags) {
  if (!is_tracking() || !handle || !properties || !is_supported_allocation(properties) || !size ||
      size % GRANULE || flags)
    return create_in_driver(instance, handle, size, properties, flags);
  CUdeviceptr base_address;
  if (properties->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) {
    CUresult result = allocate_fabric_from_arena(instance, &base_address, size);
    if (result == CUDA_ERROR_OUT_OF_MEMORY || is_sticky_error(result)) return result;
    // There is no IMEX channel, or the driver refuses both handle types on one allocation.
    if (result) return create_in_driver(instance, handle, size, properties, flags);
  } else {
    TRY(allocate_from_arena(instance, &base_address, size));
  }
  struct physical_allocation *physical = allocate_object(&physical_kind, sizeof *physical);
  if (!physical)
    return free_to_arena(instance, base_address, last_barrier_id), CUDA_ERROR_OUT_OF_MEMORY;
  physical->properties = *properties;
  physical->size = size;
  physical->reference_count = 1;
  add_object(instance, &physical->object, (void *)base_address);
  *handle = base_address;
  return CUDA_SUCCESS;
}

CUresult get_physical_properties(CUmemAllocationProp *properties,
                                 CUmemGenericAllocationHandle handle) {
  struct physical_allocation *physical = find_physical(handle);
  if (!physical || !properties) return CUDA_ERROR_INVALID_VALUE;
  *properties = physical->properties;
  return CUDA_SUCCESS;
}

// Fails after a recovery that kept the memory: an instance cannot export what it has imported.
CUresult export_fabric_handle(struct instance *instance, void *shareable, CUdeviceptr base_address,
                              unsigned long long flags) {
  if (!find_physical(base_address)) return CUDA_ERROR_INVALID_VALUE;
  CUmemGenericAllocationHandle memory;
  TRY(instance->driver.cuMemRetainAllocationHandle(&memory, (void *)base_address));
  CUresult result = instance->driver.cuMemExportToShareableHandle(shareable, memory,
                                                                  CU_MEM_HANDLE_TYPE_FABRIC, flags);
  instance->driver.cuMemRelease(memory);
  return result;
}

struct mapping {
  struct object object;
  struct mapped_range range;
  LIST_ENTRY(mapping) link;
};

static LIST_HEAD(, mapping) mappings;

static CUresult map_chunk(struct instance *instance, struct mapped_range range, size_t offset,
                          unsigned long long flags) {
  CUmemGenericAllocationHandle memory;
  TRY(instance->driver.cuMemRetainAllocationHandle(&memory, (void *)range.base_address));
  CUresult result = instance->driver.cuMemMap(range.address, range.size, offset, memory, flags);
  instance->driver.cuMemRelease(memory);
  return result;
}

CUresult recreate_mapping(struct instance *instance, struct mapped_range range) {
  TRY(map_chunk(instance, range, 0, 0));
  return set_memory_access(instance, range.address, range.size, instance->device, true);
}

static CUresult create_mapping(struct instance *instance, struct object *object,
                               void **driver_handle) {
  TRY(recreate_mapping(instance, ((struct mapping *)object)->range));
  *driver_handle = instance;
  return CUDA_SUCCESS;
}

static void destroy_mapping(struct instance *instance, struct object *object, void *driver_handle) {
  struct mapped_range range = ((struct mapping *)object)->range;
  if (driver_handle == instance) instance->driver.cuMemUnmap(range.address, range.size);
}

static void release_mapping(struct object *object) { LIST_REMOVE((struct mapping *)object, link); }

static const struct object_kind mapping_kind = {.is_prebuilt = true,
                                                .maps_memory = true,
                                                .create = create_mapping,
                                                .destroy = destroy_mapping,
                                                .release = release_mapping};

static bool write_range(int fd, struct address_range range) {
  return check_file_size_limit(lseek(fd, 0, SEEK_CUR) + sizeof range) &&
         write(fd, &range, sizeof range) == sizeof range;
}

// Under the big lock. Writes the parts of chunks that the program sees at `range`.
bool write_chunk_ranges(int fd, struct address_range range) {
  if (is_chunk_address(range.address)) return write_range(fd, range);
  FOR_EACH_IN_LIST(mapping, &mappings) {
    struct mapped_range mapped = mapping->range;
    CUdeviceptr start = MAX(range.address, mapped.address);
    CUdeviceptr end = MIN(range.address + range.size, mapped.address + mapped.size);
    struct address_range chunk_range = {mapped.base_address + (start - mapped.address),
                                        end - start};
    if (start < end && !write_range(fd, chunk_range)) return false;
  }
  return true;
}

static void record_mapping_change(enum entry_kind kind, struct mapped_range range) {
  struct entry *entry = is_protecting() ? append_entry(find_stream(NULL), kind, 0) : NULL;
  if (entry) entry->range = range;
}

CUresult map_physical(struct instance *instance, struct mapped_range range, size_t offset,
                      unsigned long long flags) {
  struct physical_allocation *physical = find_physical(range.base_address);
  if (!physical) return CUDA_ERROR_INVALID_VALUE;
  if (offset || !is_in_arena(range.address))
    disable_protection("the program maps memory at an address that a recovery cannot keep");
  TRY(map_chunk(instance, range, offset, flags));
  physical->reference_count++;
  struct mapping *mapping = allocate_object(&mapping_kind, sizeof *mapping);
  if (!mapping) return CUDA_SUCCESS;
  mapping->range = range;
  LIST_INSERT_HEAD(&mappings, mapping, link);
  mapping->object.driver_handles[instance->slot] = instance;
  add_object(instance, &mapping->object, NULL);
  record_mapping_change(MAP, range);
  return CUDA_SUCCESS;
}

// cuMemUnmap succeeds even in a dead instance, so a fault cannot leave stale `mappings` behind.
CUresult unmap_physical(struct instance *instance, CUdeviceptr address, size_t size) {
  TRY(pass_cuMemUnmap(instance, address, size));
  for (struct mapping *mapping = LIST_FIRST(&mappings), *next; mapping; mapping = next) {
    next = LIST_NEXT(mapping, link);
    struct mapped_range range = mapping->range;
    if (range.address - address >= size) continue;
    record_mapping_change(UNMAP, range);
    remove_object(&mapping->object);
    unreference_physical(instance, find_physical(range.base_address));
  }
  return CUDA_SUCCESS;
}

CUresult retain_physical(struct instance *instance, CUmemGenericAllocationHandle *handle,
                         void *address) {
  FOR_EACH_IN_LIST(mapping, &mappings) {
    if (!handle || (CUdeviceptr)address - mapping->range.address >= mapping->range.size) continue;
    find_physical(*handle = mapping->range.base_address)->reference_count++;
    return CUDA_SUCCESS;
  }
  // Memory from cuMemAlloc has no allocation handle, as far as the program can tell.
  if (is_chunk_address((CUdeviceptr)address)) return CUDA_ERROR_INVALID_VALUE;
  return pass_cuMemRetainAllocationHandle(instance, handle, address);
}

// Returns whether `access` equals the access that a new instance gives every mapping.
bool is_default_access(const CUmemAccessDesc *access, size_t count) {
  return access && count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
         access->location.id == primary_context.device &&
         access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}
