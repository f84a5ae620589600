#include "allocations.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

#include "core/instance.h"

// A mapping, or if `size` is 0, one reference to `handle`: a VMM handle or a library.
struct nccl_allocation {
  CUmemGenericAllocationHandle handle;
  CUdeviceptr address;
  size_t size;
  struct nccl_allocation *next;
};

// Never held across a driver call, which may wait for another of NCCL's threads.
static pthread_mutex_t allocation_lock = PTHREAD_MUTEX_INITIALIZER;

// If the host is out of memory, the allocation is only leaked.
static void record_allocation(struct nccl_allocation **list, struct nccl_allocation value) {
  struct nccl_allocation *allocation = malloc(sizeof *allocation);
  if (!allocation) return;
  pthread_mutex_lock(&allocation_lock);
  value.next = *list;
  *(*list = allocation) = value;
  pthread_mutex_unlock(&allocation_lock);
}

void record_handle_reference(struct nccl *nccl, CUmemGenericAllocationHandle handle) {
  record_allocation(&nccl->allocations, (struct nccl_allocation){.handle = handle});
}

void record_nccl_mapping(struct nccl *nccl, CUdeviceptr address, size_t size) {
  record_allocation(&nccl->allocations, (struct nccl_allocation){.address = address, .size = size});
}

void record_nccl_library(struct nccl *nccl, CUlibrary library) {
  record_allocation(&nccl->kernel_libraries,
                    (struct nccl_allocation){.handle = (uintptr_t)library});
}

static void remove_allocation(struct nccl_allocation **link) {
  struct nccl_allocation *allocation = *link;
  *link = allocation->next;
  free(allocation);
}

static bool forget_handle(struct nccl *nccl, struct nccl_allocation **link, uint64_t handle) {
  pthread_mutex_lock(&allocation_lock);
  while (*link && ((*link)->size || (*link)->handle != handle)) link = &(*link)->next;
  if (*link) remove_allocation(link);
  bool is_open = !nccl->is_closed;
  pthread_mutex_unlock(&allocation_lock);
  return is_open;
}

bool forget_handle_reference(struct nccl *nccl, CUmemGenericAllocationHandle handle) {
  return forget_handle(nccl, &nccl->allocations, handle);
}

bool forget_nccl_library(struct nccl *nccl, CUlibrary library) {
  return forget_handle(nccl, &nccl->kernel_libraries, (uintptr_t)library);
}

bool forget_nccl_mappings(struct nccl *nccl, CUdeviceptr address, size_t size) {
  pthread_mutex_lock(&allocation_lock);
  for (struct nccl_allocation **link = &nccl->allocations; *link;) {
    if ((*link)->size && (*link)->address - address < size)
      remove_allocation(link);
    else
      link = &(*link)->next;
  }
  bool is_open = !nccl->is_closed;
  pthread_mutex_unlock(&allocation_lock);
  return is_open;
}

// Releasing a multicast handle also unbinds its memory. Address ranges stay reserved, so that a
// stale pointer aliases nothing.
void release_nccl_allocations(struct nccl *nccl) {
  pthread_mutex_lock(&allocation_lock);
  struct nccl_allocation *allocations = nccl->allocations;
  nccl->allocations = NULL;
  nccl->is_closed = true;
  pthread_mutex_unlock(&allocation_lock);
  struct instance *instance = nccl->instance;
  // With GDRCopy, a remaining NCCL thread may still write device memory through a CPU mapping.
  bool uses_gdrcopy = atoi(getenv("NCCL_GDRCOPY_ENABLE") ?: "0");
  for (; allocations; remove_allocation(&allocations)) {
    if (!allocations->size) instance->driver.cuMemRelease(allocations->handle);
    if (allocations->size && !uses_gdrcopy)
      instance->driver.cuMemUnmap(allocations->address, allocations->size);
  }
}

// A library holds all its kernels unpacked in host memory. Call once the context is destroyed.
void unload_nccl_libraries(struct instance *instance) {
  struct nccl *nccl = find_loaded_nccl(instance);
  if (!nccl) return;
  pthread_mutex_lock(&allocation_lock);
  struct nccl_allocation *libraries = nccl->kernel_libraries;
  nccl->kernel_libraries = NULL;
  pthread_mutex_unlock(&allocation_lock);
  for (; libraries; remove_allocation(&libraries))
    instance->driver.cuLibraryUnload((CUlibrary)(uintptr_t)libraries->handle);
}
