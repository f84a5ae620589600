// Peer access and legacy IPC, which the driver supports for its own allocations but not for chunks.
// Both disable protection, and are emulated so that the program still works.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/driver.gen.h"
#include "base/list.h"
#include "base/thread.h"
#include "base/unix_socket.h"
#include "core/address_space.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/message.h"
#include "memory/allocator.h"
#include "memory/chunks.h"
#include "objects/pass.gen.h"
#include "objects/pools.h"

static CUresult set_peer_access(struct instance *instance, CUcontext owner, bool is_allowed) {
  CUdevice peer;
  if (owner != primary_context.virtual_handle || instance->driver.cuCtxGetDevice(&peer) ||
      peer == instance->device)
    return CUDA_SUCCESS;
  return set_chunk_peer_access(instance, peer, is_allowed || has_pool_access(peer));
}

CUresult cuCtxEnablePeerAccess(CUcontext owner, unsigned flags) {
  disable_protection("the program calls cuCtxEnablePeerAccess, which cannot be replayed");
  TRY(FORWARD(pass_cuCtxEnablePeerAccess(instance, owner, flags)));
  return LOCKED(set_peer_access(instance, owner, true));
}

CUresult cuCtxDisablePeerAccess(CUcontext owner) {
  TRY(FORWARD(pass_cuCtxDisablePeerAccess(instance, owner)));
  return LOCKED(set_peer_access(instance, owner, false));
}

// The shim's IPC handle names a socket on which the owner serves the chunk's descriptor.
#define IPC_SOCKET_PREFIX "concordia-ipc-"

struct ipc_handle {
  char socket[56];
  CUdeviceptr address;
};

_Static_assert(sizeof(struct ipc_handle) == sizeof(CUipcMemHandle), "the sizes must match");

static struct ipc_handle local_ipc_handle;

// Replaces the GET_CHUNK in `*message` with its reply, a CHUNK_ADDED.
static CUresult describe_chunk(struct instance *instance, struct message *message, int *fd) {
  if (!find_allocation(message->get_chunk.address)) return CUDA_ERROR_INVALID_VALUE;
  const struct chunk *chunk = find_chunk(message->get_chunk.address);
  *message = (struct message){.kind = CHUNK_ADDED, .chunk_added = {chunk->address, chunk->size}};
  return export_chunk(instance, chunk, fd);
}

static void *serve_chunks(void *listener) {
  for (int client; (client = accept_connection((intptr_t)listener)) >= 0;) {
    struct message message;
    int fd;
    if (is_same_user(client) && receive_message(client, &message, NULL) &&
        !LOCKED(describe_chunk(instance, &message, &fd))) {
      send_message(client, &message, fd);
      close(fd);
    }
    close(client);
  }
  return NULL;
}

static CUresult start_ipc_server(void) {
  if (*local_ipc_handle.socket) return CUDA_SUCCESS;
  struct ipc_handle ipc_handle = {0};
  unsigned long long socket_id;
  if (getrandom(&socket_id, sizeof socket_id, 0) != sizeof socket_id)
    return CUDA_ERROR_OPERATING_SYSTEM;
  snprintf(ipc_handle.socket, sizeof ipc_handle.socket, IPC_SOCKET_PREFIX "%016llx", socket_id);
  struct sockaddr_un address;
  socklen_t size = init_abstract_address(&address, ipc_handle.socket);
  int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (bind(listener, (struct sockaddr *)&address, size) || listen(listener, SOMAXCONN) ||
      !start_thread(serve_chunks, (void *)(intptr_t)listener))
    return close(listener), CUDA_ERROR_OPERATING_SYSTEM;
  local_ipc_handle = ipc_handle;
  return CUDA_SUCCESS;
}

static CUresult write_ipc_handle(CUipcMemHandle *handle, CUdeviceptr address) {
  TRY(start_ipc_server());
  struct ipc_handle ipc_handle = local_ipc_handle;
  const struct allocation *allocation = find_allocation(address);
  if (!handle || !allocation) return CUDA_ERROR_INVALID_VALUE;
  ipc_handle.address = allocation->address;
  memcpy(handle, &ipc_handle, sizeof ipc_handle);
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
  disable_protection(
      "the program calls cuIpcGetMemHandle, which cannot be replayed. Only a process under "
      "concordia-run can open handles to earlier allocations; for any other, unset "
      "CONCORDIA_SUPERVISOR in this one");
  if (!is_chunk_address(address)) return FORWARD(pass_cuIpcGetMemHandle(instance, handle, address));
  return LOCKED(write_ipc_handle(handle, address));
}

struct imported_chunk {
  CUdeviceptr address, base;
  size_t size;
  LIST_ENTRY(imported_chunk) link;
};

static LIST_HEAD(, imported_chunk) imported_chunks;

static CUresult import_chunk(struct instance *instance, CUdeviceptr *address,
                             CUdeviceptr owner_address, const struct message *reply, int fd) {
  struct imported_chunk item = {.size = reply->chunk_added.size},
                        *stored_item = malloc(sizeof *stored_item);
  CUdevice device;
  CUresult result =
      stored_item ? instance->driver.cuCtxGetDevice(&device) : CUDA_ERROR_OUT_OF_MEMORY;
  result = result ?: instance->driver.cuMemAddressReserve(&item.base, item.size, 0, 0, 0);
  if (result) return close(fd), free(stored_item), result;
  if ((result = import_and_map(instance, item.base, item.size, fd, device)))
    return instance->driver.cuMemAddressFree(item.base, item.size), free(stored_item), result;
  *address = item.address = item.base + (owner_address - reply->chunk_added.address);
  *stored_item = item;
  LIST_INSERT_HEAD(&imported_chunks, stored_item, link);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
  disable_protection("the program calls cuIpcOpenMemHandle, which cannot be replayed");
  if (strncmp(handle.reserved, IPC_SOCKET_PREFIX, strlen(IPC_SOCKET_PREFIX)))
    return FORWARD(pass_cuIpcOpenMemHandle_v2(instance, address, handle, flags));
  struct ipc_handle ipc_handle;
  memcpy(&ipc_handle, &handle, sizeof ipc_handle);
  ipc_handle.socket[sizeof ipc_handle.socket - 1] = '\0';
  struct message message = {.kind = GET_CHUNK, .get_chunk.address = ipc_handle.address};
  int owner = connect_to_socket(ipc_handle.socket), fd = -1;
  if (owner < 0) return CUDA_ERROR_INVALID_HANDLE;
  bool is_received =
      send_message(owner, &message, -1) && receive_message(owner, &message, &fd) && fd >= 0;
  close(owner);
  return is_received ? LOCKED(import_chunk(instance, address, ipc_handle.address, &message, fd))
                     : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
  return cuIpcOpenMemHandle_v2(address, handle, flags);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  lock();
  struct imported_chunk *item = FIND_IN_LIST(each, &imported_chunks, each->address == address);
  if (item) LIST_REMOVE(item, link);
  unlock();
  if (!item) return FORWARD(pass_cuIpcCloseMemHandle(instance, address));
  CUresult result = cuCtxSynchronize();
  (void)FORWARD(instance->driver.cuMemUnmap(item->base, item->size)
                    ?: instance->driver.cuMemAddressFree(item->base, item->size));
  free(item);
  return result;
}
