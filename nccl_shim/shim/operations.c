#include "operations.h"

#include <stdlib.h>
#include <string.h>

#include "api/per_thread_stream.h"
#include "base/clock.h"
#include "base/driver.gen.h"
#include "calls.h"
#include "comm_creation.h"
#include "comms.h"
#include "coordinator_client.h"
#include "core/address_space.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "counters.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"
#include "library.h"
#include "messages.h"
#include "objects/streams.h"
#include "record/barrier.h"
#include "submit_operations.h"

#define RECOVERY_TIMEOUT_NS (10 * SECOND)

static bool is_device_buffer(const void *buffer) {
  return !buffer || is_in_arena((CUdeviceptr)buffer);
}

// Journals the program's operations, and counts them. A step's operations are not counted: a fault
// drops a different number of them in each rank, and no barrier falls among them.
static CUresult record_operations(struct instance *instance, const struct op *ops, size_t count) {
  struct stream *stream = NULL, *first = NULL;
  for (const struct op *op = ops; op < ops + count; op++) {
    TRY(prepare_stream(instance, op->stream, &stream));
    if (!is_protecting()) return CUDA_SUCCESS;
    if (!find_comm_handle(op->comm))
      return disable_protection("the program uses an untracked communicator");
    if (!is_device_buffer(op->source) || !is_device_buffer(op->destination))
      report_unrecordable_work(stream, "NCCL uses host memory");
    first = first ?: stream;
    if (stream != first && (stream->recording || first->recording))
      return disable_protection("a captured NCCL group uses several streams");
  }
  struct entry *entry = append_entry(stream, COLLECTIVES, count * sizeof *ops);
  if (entry) entry->op_count = count, memcpy(entry->data, ops, count * sizeof *ops);
  if (is_step_work(stream)) return CUDA_SUCCESS;
  for (const struct op *op = ops; op < ops + count; op++)
    count_operation(find_comm_handle(op->comm)->comm, op, stream->recording);
  return CUDA_SUCCESS;
}

// Returns whether a recovery took place. It has executed the operations from the journal, or they
// belong to a step that is discarded.
static bool wait_for_error_recovery(struct instance *failed_instance, ncclResult error) {
  (void)FORWARD(get_sticky_error(instance));
  bool is_network_error =
      error == NCCL_SYSTEM_ERROR || error == NCCL_REMOTE_ERROR || error == NCCL_TIMEOUT;
  if (active_instance == failed_instance && is_network_error && is_recoverable(error)) {
    send_rank_message((struct rank_message){.kind = ERROR_DETECTED});
    WAIT_UNTIL(active_instance != failed_instance || !is_protecting() || is_job_recovery_disabled,
               RECOVERY_TIMEOUT_NS, RANK_POLL_NS);
    wait_for_recovery();
  }
  if (active_instance == failed_instance && is_protecting())
    disable_protection("an NCCL call failed");
  return active_instance != failed_instance;
}

static bool needs_failed_member(const struct comm *comm, const struct op *op) {
  return comm->has_failed_member &&
         (op->kind < SEND || (has_member(comm, op->peer) && comm->is_member_failed[op->peer]));
}

// Translates the handles in `ops`. Returns false if one of them would wait for a failed member.
static bool translate_operations(struct instance *instance, struct op *ops, size_t count) {
  for (struct op *op = ops; op < ops + count; op++) {
    struct comm_handle *handle = find_comm_handle(op->comm);
    if (handle && needs_failed_member(handle->comm, op)) return false;
    if (handle) handle->comm->needed_until = last_barrier_id + 1;
    op->comm = handle ? handle->object.driver_handles[instance->slot] : TO_DRIVER_HANDLE(op->comm);
    op->stream = TO_DRIVER_HANDLE(op->stream);
  }
  return true;
}

// Under the big lock.
static bool is_operation_dropped(const struct op *op) {
  return is_step_discarded() && is_step_work(find_stream(op->stream));
}

static ncclResult record_and_issue(struct op *ops, size_t count) {
  wait_while_quiesced();
  lock();
  begin_counting();
  CUresult failure = FORWARD(record_operations(instance, ops, count));
  struct instance *instance = active_instance;
  bool is_dropped = is_operation_dropped(ops);
  bool can_complete = translate_operations(instance, ops, count);
  unlock();
  ncclResult result = failure        ? NCCL_CUDA_ERROR
                      : is_dropped   ? NCCL_SUCCESS
                      : can_complete ? issue_operations(get_or_load_nccl(instance), ops, count)
                                     : NCCL_REMOTE_ERROR;
  if (result && !failure && wait_for_error_recovery(instance, result)) result = NCCL_SUCCESS;
  end_counting();
  return result;
}

// The calling thread's open group.

static __thread struct {
  unsigned depth;
  struct nccl *open_library;  // has a group open in NCCL, for calls that cannot be deferred
  struct op *ops;
  size_t count, capacity;
} group;

// Submits `op` without journaling it.
static ncclResult forward_operation(struct op op) {
  lock();
  struct instance *instance = enter();
  bool is_dropped = is_operation_dropped(&op);  // protection may end right after a recovery
  bool can_complete = translate_operations(instance, &op, 1);
  thread.entered_instance = NULL;
  unlock();
  if (is_dropped) return NCCL_SUCCESS;
  return can_complete ? call_operation(get_or_load_nccl(instance), &op) : NCCL_REMOTE_ERROR;
}

// Returns whether this thread is in a group. If so, the group is opened in NCCL, and nothing more
// is deferred.
bool forward_open_group(void) {
  if (!group.depth || group.open_library) return group.depth;
  if (group.count) disable_protection("an NCCL group mixes operations with other calls");
  group.open_library = get_or_load_nccl(active_instance);
  group.open_library->ncclGroupStart();
  for (size_t i = 0; i < group.count; i++)
    forward_operation(group.ops[i]);  // ncclGroupEnd reports errors
  group.count = 0;
  return true;
}

static bool defer_operation(const struct op *op) {
  if (group.count == group.capacity) {
    struct op *grown = reallocarray(group.ops, 2 * group.capacity + 8, sizeof *grown);
    if (!grown) return disable_protection("the host is out of memory"), false;
    group.ops = grown;
    group.capacity = 2 * group.capacity + 8;
  }
  group.ops[group.count++] = *op;
  return true;
}

static ncclResult dispatch_operation(struct op op, const void *caller) {
  struct nccl *direct_library = get_direct_library(caller);
  if (direct_library) return call_operation(direct_library, &op);
  if (op.stream == CU_STREAM_PER_THREAD) op.stream = get_per_thread_stream();
  if (group.open_library) disable_protection("an NCCL group mixes operations with other calls");
  if (is_protecting() && !group.depth) return record_and_issue(&op, 1);
  if (is_protecting() && defer_operation(&op)) return NCCL_SUCCESS;
  forward_open_group();
  return forward_operation(op);
}

ncclResult ncclGroupStart(void) {
  RETURN_IF_DIRECT(ncclGroupStart);
  group.depth++;
  return NCCL_SUCCESS;
}

static struct nccl *close_group(void) {
  struct nccl *open_library = group.open_library;
  group.open_library = NULL;
  return open_library;
}

ncclResult ncclGroupEnd(void) {
  RETURN_IF_DIRECT(ncclGroupEnd);
  if (!group.depth) return NCCL_INVALID_USAGE;
  if (--group.depth) return NCCL_SUCCESS;
  struct nccl *open_library = close_group();
  ncclResult result = open_library  ? open_library->ncclGroupEnd()
                      : group.count ? record_and_issue(group.ops, group.count)
                                    : NCCL_SUCCESS;
  free(group.ops);
  group.ops = NULL;
  group.count = group.capacity = 0;
  handle_group_end();
  return result;
}

// It launches nothing, but may connect peers, which a replay could not repeat.
ncclResult ncclGroupSimulateEnd(void *estimate) {
  RETURN_IF_DIRECT(ncclGroupSimulateEnd, estimate);
  disable_protection("the program calls ncclGroupSimulateEnd, which cannot be replayed");
  if (!forward_open_group()) return NCCL_INVALID_USAGE;
  return --group.depth ? NCCL_SUCCESS : close_group()->ncclGroupSimulateEnd(estimate);
}

#define DISPATCH(kind, source, destination, reduction, peer)                              \
  return dispatch_operation(                                                              \
      (struct op){source, destination, count, type, reduction, peer, kind, comm, stream}, \
      __builtin_return_address(0))

ncclResult ncclAllReduce(BUFFERS, int reduction, ORDERING) {
  DISPATCH(ALL_REDUCE, source, destination, reduction, 0);
}

ncclResult ncclReduceScatter(BUFFERS, int reduction, ORDERING) {
  DISPATCH(REDUCE_SCATTER, source, destination, reduction, 0);
}

ncclResult ncclReduce(BUFFERS, int reduction, int root, ORDERING) {
  DISPATCH(REDUCE, source, destination, reduction, root);
}

ncclResult ncclAllGather(BUFFERS, ORDERING) { DISPATCH(ALL_GATHER, source, destination, 0, 0); }
ncclResult ncclAlltoAll(BUFFERS, ORDERING) { DISPATCH(ALL_TO_ALL, source, destination, 0, 0); }
ncclResult ncclBroadcast(BUFFERS, int root, ORDERING) {
  DISPATCH(BROADCAST, source, destination, 0, root);
}
ncclResult ncclGather(BUFFERS, int root, ORDERING) {
  DISPATCH(GATHER, source, destination, 0, root);
}
ncclResult ncclScatter(BUFFERS, int root, ORDERING) {
  DISPATCH(SCATTER, source, destination, 0, root);
}

ncclResult ncclBcast(void *buffer, size_t count, int type, int root, ORDERING) {
  DISPATCH(BROADCAST, buffer, buffer, 0, root);
}

ncclResult ncclSend(const void *source, size_t count, int type, int peer, ORDERING) {
  DISPATCH(SEND, source, NULL, 0, peer);
}

ncclResult ncclRecv(void *destination, size_t count, int type, int peer, ORDERING) {
  DISPATCH(RECEIVE, NULL, destination, 0, peer);
}
