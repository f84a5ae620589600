#include "memory/chunks.h"

#include <stdlib.h>
#include <unistd.h>

#include "core/address_space.h"
#include "core/device.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/supervisor_client.h"

static struct chunk *chunks_by_granule[CHUNK_SPACE_BYTES / GRANULE];
static size_t used_granule_count;

static struct chunk **get_granule_entry(CUdeviceptr address) {
  return &chunks_by_granule[(address - ARENA) / GRANULE];
}

struct chunk *find_chunk(CUdeviceptr address) {
  return is_chunk_address(address) ? *get_granule_entry(address) : NULL;
}

// The first chunk at or above the address.
struct chunk *find_next_chunk(CUdeviceptr address) {
  for (; address < ARENA + used_granule_count * GRANULE; address += GRANULE)
    if (*get_granule_entry(address)) return *get_granule_entry(address);
  return NULL;
}

CUresult reserve_arena(struct instance *instance) {
  CUdeviceptr address;
  TRY(instance->driver.cuMemAddressReserve(&address, ARENA_BYTES, GRANULE, ARENA, 0));
  if (address == ARENA) return CUDA_SUCCESS;
  instance->driver.cuMemAddressFree(address, ARENA_BYTES);
  return CUDA_ERROR_ALREADY_MAPPED;
}

CUresult set_memory_access(struct instance *instance, CUdeviceptr address, size_t size,
                           CUdevice device, bool is_allowed) {
  CUmemAccessDesc access = {
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
      .flags = is_allowed ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
  return instance->driver.cuMemSetAccess(address, size, &access, 1);
}

// Releases `memory`, so that only the mapping keeps it alive.
static CUresult map_and_release(struct instance *instance, CUdeviceptr address, size_t size,
                                CUmemGenericAllocationHandle memory, CUdevice device) {
  CUresult result = instance->driver.cuMemMap(address, size, 0, memory, 0);
  instance->driver.cuMemRelease(memory);
  if (result) return result;
  if ((result = set_memory_access(instance, address, size, device, true)))
    instance->driver.cuMemUnmap(address, size);
  return result;
}

// Closes `fd`.
CUresult import_and_map(struct instance *instance, CUdeviceptr address, size_t size, int fd,
                        CUdevice device) {
  CUmemGenericAllocationHandle memory;
  CUresult result = instance->driver.cuMemImportFromShareableHandle(
      &memory, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  close(fd);
  return result ?: map_and_release(instance, address, size, memory, device);
}

// Only the supervisor keeps the descriptor open, since programs rely on having few open
// descriptors.
static CUresult allocate_chunk_memory(struct instance *instance, struct chunk *chunk) {
  int supports_rdma = get_device_attribute(
          instance, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED),
      fd;
  CUmemAllocationProp properties = {
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = instance->device},
      .allocFlags.gpuDirectRDMACapable = supports_rdma};
  if (chunk->is_fabric) properties.requestedHandleTypes |= CU_MEM_HANDLE_TYPE_FABRIC;
  CUmemGenericAllocationHandle memory;
  TRY(instance->driver.cuMemCreate(&memory, chunk->size, &properties, 0));
  CUresult result = instance->driver.cuMemExportToShareableHandle(
      &fd, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  if (result) return instance->driver.cuMemRelease(memory), result;
  if (!(result =
            map_and_release(instance, chunk->address, chunk->size, memory, instance->device))) {
    send_notification(
        (struct message){.kind = CHUNK_ADDED, .chunk_added = {chunk->address, chunk->size}}, fd);
    chunk->has_memory = true;
  }
  close(fd);
  return result;
}

static CUresult fetch_descriptor(const struct chunk *chunk, int *fd) {
  bool is_received =
      send_request(&(struct message){.kind = GET_CHUNK, .get_chunk.address = chunk->address}, fd);
  return is_received && *fd >= 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

static CUresult create_chunk_mapping(struct instance *instance, struct object *object,
                                     void **driver_handle) {
  struct chunk *chunk = (struct chunk *)object;
  int fd;
  if (chunk->has_memory) {
    TRY(fetch_descriptor(chunk, &fd));
    TRY(import_and_map(instance, chunk->address, chunk->size, fd, instance->device));
  } else {
    TRY(allocate_chunk_memory(instance, chunk));
  }
  *driver_handle = instance;
  return CUDA_SUCCESS;
}

static void destroy_chunk_mapping(struct instance *instance, struct object *object,
                                  void *driver_handle) {
  struct chunk *chunk = (struct chunk *)object;
  if (driver_handle == instance) instance->driver.cuMemUnmap(chunk->address, chunk->size);
}

static void release_chunk(struct object *object) { free(((struct chunk *)object)->allocations); }

static const struct object_kind chunk_kind = {.is_prebuilt = true,
                                              .maps_memory = true,
                                              .create = create_chunk_mapping,
                                              .destroy = destroy_chunk_mapping,
                                              .release = release_chunk};

static CUdeviceptr find_free_address(size_t size) {
  CUdeviceptr address = ARENA;
  FOR_EACH_CHUNK(chunk) {
    if (chunk->address - address >= size) break;
    address = chunk->address + chunk->size;
  }
  return size <= ARENA + CHUNK_SPACE_BYTES - address ? address : 0;
}

static void set_granule_entries(struct chunk *chunk, struct chunk *value) {
  struct chunk **first = get_granule_entry(chunk->address);
  size_t count = chunk->size / GRANULE, end = first - chunks_by_granule + count;
  for (size_t i = 0; i < count; i++) first[i] = value;
  if (end > used_granule_count) used_granule_count = end;
}

CUresult create_chunk(struct instance *instance, size_t size, bool is_fabric,
                      struct chunk **created) {
  CUdeviceptr address = find_free_address(size);
  struct chunk *chunk = address ? allocate_object(&chunk_kind, sizeof *chunk) : NULL;
  if (!chunk) return CUDA_ERROR_OUT_OF_MEMORY;
  chunk->address = address;
  chunk->size = size;
  chunk->is_fabric = is_fabric;
  CUresult result =
      create_chunk_mapping(instance, &chunk->object, &chunk->object.driver_handles[instance->slot]);
  if (result) return free(chunk), result;
  set_granule_entries(chunk, chunk);
  add_object(instance, &chunk->object, NULL);
  *created = chunk;
  return CUDA_SUCCESS;
}

void remove_chunk(struct instance *instance, struct chunk *chunk) {
  struct message message = {.kind = CHUNK_REMOVED, .chunk_removed.address = chunk->address};
  destroy_chunk_mapping(instance, &chunk->object, chunk->object.driver_handles[instance->slot]);
  set_granule_entries(chunk, NULL);
  remove_object(&chunk->object);
  send_notification(message, -1);
}

// Unmaps all memory from `instance`, so that it can no longer write to it.
void fence_instance(struct instance *instance) {
  for (struct object *object = NULL; (object = get_next_object(&prebuilt_objects, object));) {
    if (!object->kind->maps_memory || object->driver_handles[instance->slot] != instance) continue;
    object->kind->destroy(instance, object, instance);
    object->driver_handles[instance->slot] = NULL;
  }
}

// No instance may have the chunks mapped. Each gets new memory when an instance next creates it.
void discard_chunk_memory(void) {
  FOR_EACH_CHUNK(chunk) chunk->has_memory = false;
  struct message discard = {.kind = DISCARD_CHUNKS};
  first_instance.driver.cuDeviceGetUuid_v2((CUuuid *)discard.discard_chunks.gpu_uuid,
                                           selected_device);
  send_request(&discard, NULL);
}

CUresult set_chunk_peer_access(struct instance *instance, CUdevice peer, bool is_allowed) {
  FOR_EACH_CHUNK(chunk)
    TRY(set_memory_access(instance, chunk->address, chunk->size, peer, is_allowed));
  return CUDA_SUCCESS;
}

CUresult export_chunk(struct instance *instance, const struct chunk *chunk, int *fd) {
  CUmemGenericAllocationHandle memory;
  TRY(instance->driver.cuMemRetainAllocationHandle(&memory, (void *)chunk->address));
  CUresult result = instance->driver.cuMemExportToShareableHandle(
      fd, memory, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  instance->driver.cuMemRelease(memory);
  // Memory that an instance has imported cannot be exported again.
  return result ? fetch_descriptor(chunk, fd) : result;
}
