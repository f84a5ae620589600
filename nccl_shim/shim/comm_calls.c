// The exports that create, destroy and query communicators.
#include <stdatomic.h>

#include "calls.h"
#include "comm_creation.h"
#include "comms.h"
#include "coordinator_client.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "journal/journal.h"
#include "library.h"
#include "messages.h"
#include "operations.h"
#include "recoverable_creation.h"
#include "submit_operations.h"

enum { NO_COLOR = -1 };

// FNV-1a, starting from `key`.
static uint64_t hash_bytes(uint64_t key, const void *bytes, size_t size) {
  for (size_t i = 0; i < size; i++) key = (key ^ ((const uint8_t *)bytes)[i]) * 0x100000001B3;
  return key;
}

// NCCL must get a configuration without a size, to reject it.
static bool is_config_copied(const struct comm *comm, const ncclConfig *config) {
  return !config || comm->config.size;
}

#define CREATE_COMM(ids, id_count, comm_config, call)                                           \
  ({                                                                                            \
    struct comm *comm =                                                                         \
        begin_comm_creation(ids ? hash_bytes(1, ids, sizeof(ncclId)) : 0, comm_config);         \
    if (comm) comm->rank = rank, comm->size = size;                                             \
    bool in_group = forward_open_group();                                                       \
    ncclResult result;                                                                          \
    if (!comm || in_group || !is_config_copied(comm, comm_config) ||                            \
        !try_recoverable_creation(comm, ids, id_count, new_comm, &result)) {                    \
      open_creation_gap(comm);                                                                  \
      wait_for_recovery();                                                                      \
      result =                                                                                  \
          end_comm_creation(comm, new_comm, get_or_load_nccl(active_instance)->call, in_group); \
    }                                                                                           \
    result;                                                                                     \
  })

ncclResult ncclCommInitRank(void **new_comm, int size, ncclId id, int rank) {
  RETURN_IF_DIRECT(ncclCommInitRank, new_comm, size, id, rank);
  ncclId *first = &id;
  return CREATE_COMM(first, 1, NULL, ncclCommInitRank(new_comm, size, id, rank));
}

ncclResult ncclCommInitRankConfig(void **new_comm, int size, ncclId id, int rank,
                                  ncclConfig *config) {
  RETURN_IF_DIRECT(ncclCommInitRankConfig, new_comm, size, id, rank, config);
  ncclId *first = &id;
  return CREATE_COMM(first, 1, config, ncclCommInitRankConfig(new_comm, size, id, rank, config));
}

ncclResult ncclCommInitRankScalable(void **new_comm, int size, int rank, int count, ncclId *ids,
                                    ncclConfig *config) {
  RETURN_IF_DIRECT(ncclCommInitRankScalable, new_comm, size, rank, count, ids, config);
  return CREATE_COMM(ids, count, config,
                     ncclCommInitRankScalable(new_comm, size, rank, count, ids, config));
}

// Even a non-blocking split waits here, since the rank in `*new_comm` is known only when it
// finishes.
ncclResult ncclCommSplit(void *virtual_handle, int color, int rank_key, void **new_comm,
                         ncclConfig *config) {
  RETURN_IF_DIRECT(ncclCommSplit, virtual_handle, color, rank_key, new_comm, config);
  struct comm *parent = find_comm_with_lock(virtual_handle);
  bool in_group = forward_open_group();
  if (in_group || !parent) disable_protection("a communicator is split inside a group");
  if (in_group || !parent)
    return NCCL_FORWARD(
        nccl->ncclCommSplit(TO_DRIVER_HANDLE(virtual_handle), color, rank_key, new_comm, config));
  uint64_t key = hash_bytes(parent->key, (int[]){++parent->split_count, color}, 2 * sizeof(int));
  struct comm *comm = begin_comm_creation(key, config ?: &parent->config);
  open_creation_gap(comm);
  wait_for_recovery();
  struct instance *instance = active_instance;
  struct nccl *nccl = get_or_load_nccl(instance);
  ncclResult result =
      nccl->ncclCommSplit(TO_DRIVER_HANDLE(virtual_handle), color, rank_key, new_comm, config);
  result = wait_for_nccl_call(nccl, TO_DRIVER_HANDLE(virtual_handle), result);
  if (!result && color != NO_COLOR && comm)
    result = wait_for_nccl_call(nccl, *new_comm, NCCL_IN_PROGRESS)
                 ?: nccl->ncclCommCount(*new_comm, &comm->size)
                 ?: nccl->ncclCommUserRank(*new_comm, &comm->rank);
  return end_comm_creation(comm, new_comm, result, false);
}

// A program aborts a communicator to unblock a thread that may hold the big lock, so `destroy_comm`
// calls this before it takes that lock.
static ncclResult destroy_nccl_handle(struct instance *instance, struct nccl *nccl,
                                      void *virtual_handle, bool should_abort) {
  struct comm *comm = find_comm_with_lock(virtual_handle);
  void *nccl_handle = comm ? take_nccl_handle(nccl, comm) : TO_DRIVER_HANDLE(virtual_handle);
  return should_abort ? nccl->ncclCommAbort(nccl_handle) : nccl->ncclCommDestroy(nccl_handle);
}

static ncclResult destroy_comm(void *virtual_handle, bool should_abort) {
  struct comm *comm = find_comm_with_lock(virtual_handle);
  changing_comm_count++;
  forward_open_group();
  if (comm) comm->has_left = true;
  ncclResult result =
      NCCL_FORWARD(destroy_nccl_handle(instance, nccl, virtual_handle, should_abort));
  lock();
  if (comm) {
    unlink_comm(comm);
    open_gap("a communicator was destroyed");
    if (comm->is_ready)
      send_rank_message((struct rank_message){.kind = LEFT, .comm_key = comm->key});
    if (!atomic_exchange(&comm->is_ready, true)) changing_comm_count--;
  }
  if (find_comm_with_lock(virtual_handle) == comm)
    remove_handle(virtual_handle);  // else another thread has reused the handle
  changing_comm_count--;
  unlock();
  return result;
}

ncclResult ncclCommDestroy(void *virtual_handle) {
  RETURN_IF_DIRECT(ncclCommDestroy, virtual_handle);
  return destroy_comm(virtual_handle, false);
}

ncclResult ncclCommAbort(void *virtual_handle) {
  RETURN_IF_DIRECT(ncclCommAbort, virtual_handle);
  return destroy_comm(virtual_handle, true);
}

ncclResult ncclCommFinalize(void *virtual_handle) {
  RETURN_IF_DIRECT(ncclCommFinalize, virtual_handle);
  forward_open_group();
  return NCCL_FORWARD(nccl->ncclCommFinalize(TO_DRIVER_HANDLE(virtual_handle)));
}

// A recoverable error is hidden from the program until the recovery's outcome is known.
ncclResult ncclCommGetAsyncError(void *virtual_handle, ncclResult *error) {
  RETURN_IF_DIRECT(ncclCommGetAsyncError, virtual_handle, error);
  struct comm *comm = find_comm_with_lock(virtual_handle);
  if (comm && comm->is_stuck && error) return *error = NCCL_REMOTE_ERROR, NCCL_SUCCESS;
  ncclResult result =
      NCCL_FORWARD(nccl->ncclCommGetAsyncError(TO_DRIVER_HANDLE(virtual_handle), error));
  if (result || !comm) return result;
  if (!*error) join_if_ready(comm);
  if (is_recoverable(*error)) *error = NCCL_SUCCESS, comm->has_error = true;
  return NCCL_SUCCESS;
}

// An id names a thread of the NCCL that made it, and the program's own is never unloaded.
ncclResult ncclGetUniqueId(ncclId *id) {
  RETURN_IF_DIRECT(ncclGetUniqueId, id);
  return get_program_nccl()->ncclGetUniqueId(id);
}

ncclResult ncclCommCount(void *virtual_handle, int *size) {
  RETURN_IF_DIRECT(ncclCommCount, virtual_handle, size);
  return NCCL_FORWARD(nccl->ncclCommCount(TO_DRIVER_HANDLE(virtual_handle), size));
}

ncclResult ncclCommUserRank(void *virtual_handle, int *rank) {
  RETURN_IF_DIRECT(ncclCommUserRank, virtual_handle, rank);
  return NCCL_FORWARD(nccl->ncclCommUserRank(TO_DRIVER_HANDLE(virtual_handle), rank));
}

ncclResult ncclCommCuDevice(void *virtual_handle, int *device) {
  RETURN_IF_DIRECT(ncclCommCuDevice, virtual_handle, device);
  ncclResult result =
      NCCL_FORWARD(nccl->ncclCommCuDevice(TO_DRIVER_HANDLE(virtual_handle), device));
  if (!result && active_instance->translates_handles)
    *device = swap_device(active_instance, *device);
  return result;
}
