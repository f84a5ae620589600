#include "recoverable_creation.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/loader_lock.h"
#include "base/thread.h"
#include "comm_creation.h"
#include "coordinator_client.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/process_state.h"
#include "journal/journal.h"
#include "library.h"
#include "messages.h"
#include "standby_communicators.h"
#include "submit_operations.h"

#define PEER_FAULT_TIMEOUT_NS (2 * SECOND)
#define MEMBERSHIP_TIMEOUT_NS (2 * SECOND)
#define LOADER_TIMEOUT_NS (2 * SECOND)

// Freed only if `is_done`, since an abandoned thread still uses it.
struct creation {
  struct nccl *nccl;
  struct comm *comm;
  ncclResult result;
  _Atomic bool is_done;
  int id_count;
  ncclId ids[];
};

// The handle of a failed creation is kept too, so that a dead instance's is aborted.
static void *run_creation_thread(void *argument) {
  struct creation *creation = argument;
  struct nccl *nccl = creation->nccl;
  struct instance *instance = nccl->instance;
  void *nccl_handle = NULL;
  instance->driver.cuCtxPushCurrent_v2(instance->context);
  instance->driver.cuThreadExchangeStreamCaptureMode(
      &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
  creation->result =
      create_nccl_comm(nccl, creation->comm, creation->ids, creation->id_count, &nccl_handle);
  if (nccl_handle && !add_instance_comm(nccl, creation->comm, nccl_handle))
    creation->result = NCCL_SYSTEM_ERROR;
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  nccl->creation_count--;
  creation->is_done = true;
  return NULL;
}

// Under the big lock, so that JOINED precedes the messages of any later recovery.
static void start_creation(struct creation *creation) {
  struct comm *comm = creation->comm;
  creation->nccl = get_or_load_nccl(active_instance);
  comm->is_ready = comm->is_recoverable_creation = true;
  send_joined(comm, true);
  creation->nccl->creation_count++;
  if (start_thread(run_creation_thread, creation)) return;
  creation->nccl->creation_count--;
  creation->result = NCCL_SYSTEM_ERROR;
  creation->is_done = true;
}

// Returns the result in the instance where `creation` started, once any recovery has ended.
static ncclResult wait_for_creation(struct creation *creation) {
  struct instance *original = creation->nccl->instance;
  struct comm *comm = creation->comm;
  WAIT_UNTIL(creation->is_done || original->is_dead || comm->has_failed_member, NO_TIMEOUT,
             RANK_POLL_NS);
  ncclResult result = comm->has_failed_member ? NCCL_REMOTE_ERROR : NCCL_CUDA_ERROR;
  if (creation->is_done) result = creation->result, free(creation);
  if (!result) return result;
  (void)FORWARD(get_sticky_error(instance));
  // A peer's fault can cause this error. Any other cause must not destroy the program's context.
  WAIT_UNTIL(original->is_dead || !is_protecting(), PEER_FAULT_TIMEOUT_NS, RANK_POLL_NS);
  return result;
}

// Under the big lock.
static ncclResult finish_creation(struct comm *comm, const struct instance *original,
                                  ncclResult result, void **new_comm) {
  struct nccl *nccl = find_loaded_nccl(active_instance);
  *new_comm = find_nccl_handle(nccl, comm);
  if (active_instance != original) result = *new_comm ? NCCL_SUCCESS : NCCL_SYSTEM_ERROR;
  if (!result && add_comm_handle(active_instance, comm, new_comm)) {
    send_rank_message((struct rank_message){.kind = CREATED, .comm_key = comm->key});
    mark_standby_needed(comm);
    return result;
  }
  comm->has_left = true;
  take_nccl_handle(nccl, comm);
  unlink_comm(comm);
  disable_protection(CREATION_FAILED_REASON);
  send_rank_message((struct rank_message){.kind = LEFT, .comm_key = comm->key});
  return result;
}

// Under step retry, a peer might journal operations that this rank does not.
static bool is_creation_recoverable(const struct comm *comm) {
  return is_protecting() && !step_retry_enabled && has_member(comm, comm->rank) &&
         is_configured_as_blocking(comm) && get_or_load_nccl(active_instance)->instance;
}

// `comm` is from `begin_comm_creation`. Returns false, having done nothing, if NCCL must be called
// directly. Otherwise it sets `*result`.
bool try_recoverable_creation(struct comm *comm, const ncclId *ids, int id_count, void **new_comm,
                              ncclResult *result) {
  if (!new_comm || !ids || id_count < 1 || id_count > comm->size) return false;
  // NCCL loads libraries, which another thread cannot do while this one runs a constructor.
  if (!is_loader_lock_available(LOADER_TIMEOUT_NS)) return false;
  struct creation *creation = calloc(1, sizeof *creation + id_count * sizeof *ids);
  if (!creation) return false;
  creation->comm = comm;
  creation->id_count = id_count;
  memcpy(creation->ids, ids, id_count * sizeof *ids);
  lock();
  struct instance *original = active_instance;
  bool is_started = is_creation_recoverable(comm) && link_comm(comm);
  if (is_started) start_creation(creation);
  unlock();
  if (!is_started) return free(creation), false;

  *result = wait_for_creation(creation);
  lock();
  wait_for_recovery();
  *result = finish_creation(comm, original, *result, new_comm);
  unlock();
  static _Atomic uint64_t timeout_ns = MEMBERSHIP_TIMEOUT_NS;  // 0 once it has expired
  if (*result || WAIT_UNTIL(comm->has_all_members || !is_protecting(), timeout_ns, RANK_POLL_NS))
    return true;
  timeout_ns = 0;
  lock();
  open_gap("some ranks of a communicator are not known to be under concordia-run");
  unlock();
  return true;
}
