#include "submit_operations.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/driver.gen.h"
#include "calls.h"
#include "comms.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "library.h"

// For a non-blocking communicator: waits for the call that returned `result`.
ncclResult wait_for_nccl_call(struct nccl *nccl, void *comm, ncclResult result) {
  for (; result == NCCL_IN_PROGRESS; sched_yield()) {
    struct instance *instance = nccl->instance;
    if (instance && instance->is_dead)
      return NCCL_CUDA_ERROR;  // its communicators are about to be aborted
    ncclResult failure = nccl->ncclCommGetAsyncError(comm, &result);
    if (failure) return failure;
  }
  return result;
}

// Returns when the creation has ended. NCCL may set `*handle` even if it fails.
ncclResult create_nccl_comm(struct nccl *nccl, const struct comm *comm, ncclId *ids, int id_count,
                            void **handle) {
  ncclConfig copy = comm->config, *config = copy.size ? &copy : NULL;
  int size = comm->size, rank = comm->rank;
  ncclResult result =
      id_count > 1 ? nccl->ncclCommInitRankScalable(handle, size, rank, id_count, ids, config)
      : config     ? nccl->ncclCommInitRankConfig(handle, size, *ids, rank, config)
                   : nccl->ncclCommInitRank(handle, size, *ids, rank);
  return wait_for_nccl_call(nccl, *handle, result);
}

ncclResult call_operation(struct nccl *nccl, const struct op *op) {
#define CALL(name, ...) nccl->name(__VA_ARGS__, op->comm, op->stream)
#define DATA op->source, op->destination, op->count, op->type
  switch (op->kind) {
    case ALL_REDUCE: return CALL(ncclAllReduce, DATA, op->reduction);
    case REDUCE_SCATTER: return CALL(ncclReduceScatter, DATA, op->reduction);
    case REDUCE: return CALL(ncclReduce, DATA, op->reduction, op->peer);
    case ALL_GATHER: return CALL(ncclAllGather, DATA);
    case ALL_TO_ALL: return CALL(ncclAlltoAll, DATA);
    case BROADCAST: return CALL(ncclBroadcast, DATA, op->peer);
    case GATHER: return CALL(ncclGather, DATA, op->peer);
    case SCATTER: return CALL(ncclScatter, DATA, op->peer);
    case SEND: return CALL(ncclSend, op->source, op->count, op->type, op->peer);
    default: return CALL(ncclRecv, op->destination, op->count, op->type, op->peer);
  }
}

// `ops` has driver handles. On return, the operations are enqueued in their streams.
ncclResult issue_operations(struct nccl *nccl, const struct op *ops, size_t count) {
  ncclResult result = count > 1 ? nccl->ncclGroupStart() : NCCL_SUCCESS;
  for (size_t i = 0; i < count && (!result || result == NCCL_IN_PROGRESS); i++)
    result = call_operation(nccl, &ops[i]);
  ncclResult end_result = count > 1 ? nccl->ncclGroupEnd() : result;
  if (result && result != NCCL_IN_PROGRESS) return result;
  result = end_result == NCCL_IN_PROGRESS ? NCCL_SUCCESS : end_result;
  for (size_t i = 0; i < count && end_result == NCCL_IN_PROGRESS; i++)
    result = wait_for_nccl_call(nccl, ops[i].comm, end_result) ?: result;
  return result;
}

// For a replay, or a capture in a new instance.
CUresult submit_collectives(struct instance *instance, const struct entry *entry, CUstream stream) {
  size_t count = entry->op_count;
  struct op *ops = malloc(count * sizeof *ops);
  if (!ops) return CUDA_ERROR_OUT_OF_MEMORY;
  memcpy(ops, entry->data, count * sizeof *ops);
  bool has_all_comms = true;
  for (struct op *op = ops; op < ops + count; op++) {
    struct comm_handle *handle = find_comm_handle(op->comm);
    has_all_comms &= handle != NULL;
    op->comm = handle ? handle->object.driver_handles[instance->slot] : NULL;
    op->stream = stream;
  }
  ncclResult result =
      has_all_comms ? issue_operations(get_or_load_nccl(instance), ops, count) : NCCL_INVALID_USAGE;
  free(ops);
  return result ? get_sticky_error(instance) ?: CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}
