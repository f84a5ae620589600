#include "comm_creation.h"

#include <stdatomic.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "api/device_claim.h"
#include "calls.h"
#include "comms.h"
#include "coordinator_client.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "job.h"
#include "journal/journal.h"
#include "library.h"
#include "messages.h"
#include "objects/context.h"
#include "standby_communicators.h"

static void copy_config(ncclConfig *copy, const ncclConfig *config) {
  memcpy(copy, config, config->size);
  if (copy->network) copy->network = strdup(copy->network);
  if (config->size > offsetof(ncclConfig, name) && copy->name) copy->name = strdup(copy->name);
}

// Otherwise NCCL's runtime would retain this context without going through the shim.
bool acquire_primary_context(void) {
  CUcontext context = NULL;
  if (!cuInit(0) && !cuCtxGetCurrent(&context) && !context &&
      !cuDevicePrimaryCtxRetain(&context, 0))
    cuCtxSetCurrent(context);
  claim_current_device();
  if (!shared_page || !is_in_primary_context())
    disable_protection("NCCL is used outside the primary context");
  return is_protecting();
}

static const char *get_unsupported_reason(const ncclConfig *config) {
  if (getenv("NCCL_COMM_ID")) return "NCCL_COMM_ID leaves no address for a standby communicator";
  if (strcmp(getenv("NCCL_GRAPH_REGISTER") ?: "", "0"))
    return "NCCL_GRAPH_REGISTER is not 0, so peers may write into this rank's memory";
  if (config && config->size > sizeof *config) return "NCCL's configuration is too new";
  return check_nccl_imports() && start_rank() ? NULL : "no thread can be started";
}

// Returns NULL if the communicator will not be tracked.
struct comm *begin_comm_creation(uint64_t key, const ncclConfig *config) {
  const char *unsupported_reason =
      is_protecting() && acquire_primary_context() ? get_unsupported_reason(config) : NULL;
  struct comm *comm = unsupported_reason ? NULL : calloc(1, sizeof *comm);
  if (!comm) return disable_protection(unsupported_reason ?: "the host is out of memory"), NULL;
  comm->key = key;
  if (config && config->size && config->size <= sizeof *config) copy_config(&comm->config, config);
  return comm;
}

// For a creation that calls NCCL directly. Until `comm` is ready, no rank can be recovered: its
// peers are waiting for this process, and cannot be notified of a new instance.
void open_creation_gap(const struct comm *comm) {
  if (!comm) return;
  lock();
  changing_comm_count++;
  open_gap("a communicator is being created");
  unlock();
}

void send_joined(const struct comm *comm, bool is_creating) {
  struct rank_message message = {.kind = JOINED, .comm_key = comm->key};
  message.joined.rank = comm->rank, message.joined.size = comm->size;
  message.joined.is_creating = is_creating;
  first_instance.driver.cuDeviceGetUuid_v2((CUuuid *)message.joined.gpu_uuid,
                                           active_instance->device);
  send_rank_message(message);
}

void join_if_ready(struct comm *comm) {
  struct nccl *nccl = get_or_load_nccl(active_instance);
  void *nccl_handle = comm->is_ready || comm->in_group ? NULL : find_nccl_handle(nccl, comm);
  ncclResult async_result;
  if (!nccl_handle || nccl->ncclCommGetAsyncError(nccl_handle, &async_result) || async_result)
    return;
  if (atomic_exchange(&comm->is_ready, true)) return;
  send_joined(comm, false);
  mark_standby_needed(comm);
  changing_comm_count--;
}

static __thread bool has_created_in_group;

void handle_group_end(void) {
  if (!has_created_in_group) return;
  has_created_in_group = false;
  FOR_EACH_COMM(comm) {
    comm->in_group = false;
    join_if_ready(comm);
  }
}

ncclResult end_comm_creation(struct comm *comm, void **new_comm, ncclResult result, bool in_group) {
  bool exists = (!result || result == NCCL_IN_PROGRESS) && *new_comm;
  if (comm) comm->in_group = in_group;
  has_created_in_group |= in_group;
  lock();
  bool is_tracked = exists && track_comm(active_instance, comm, new_comm);
  unlock();
  if (is_tracked) return join_if_ready(comm), result;
  if (exists || result) disable_protection(CREATION_FAILED_REASON);
  changing_comm_count -= comm != NULL;
  if (!exists) free(comm);  // else it may have been linked
  return result;
}
