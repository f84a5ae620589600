#include "comms.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "calls.h"
#include "coordinator_client.h"
#include "core/dispatch.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "library.h"

struct comm *_Atomic comms;
_Atomic unsigned changing_comm_count;
static struct comm *_Atomic last_created_comm;
// Keeps a polled handle from being destroyed.
static pthread_mutex_t poll_lock = PTHREAD_MUTEX_INITIALIZER;

static const struct object_kind comm_kind = {.outlives_context = true};

// Under the big lock.
struct comm_handle *find_comm_handle(void *virtual_handle) {
  return find_object(virtual_handle, &comm_kind);
}

struct comm *find_comm_with_lock(void *virtual_handle) {
  struct object *object = find_object_with_lock(virtual_handle);
  return object && object->kind == &comm_kind ? ((struct comm_handle *)object)->comm : NULL;
}

// Also finds a destroyed communicator: messages for it may still arrive, and peers wait for this
// rank.
struct comm *find_comm_by_key(uint64_t key) {
  struct comm *comm = last_created_comm;
  while (comm && comm->key != key) comm = comm->previous_created;
  return comm;
}

bool add_instance_comm(struct nccl *nccl, struct comm *comm, void *handle) {
  struct instance_comm *instance_comm = malloc(sizeof *instance_comm);
  if (!instance_comm) return false;
  *instance_comm = (struct instance_comm){nccl, comm, handle, nccl->comms};
  while (!atomic_compare_exchange_weak(&nccl->comms, &instance_comm->next, instance_comm)) continue;
  return true;
}

static struct instance_comm *find_instance_comm(struct nccl *nccl, const struct comm *comm) {
  struct instance_comm *instance_comm = nccl ? nccl->comms : NULL;
  while (instance_comm && instance_comm->comm != comm) instance_comm = instance_comm->next;
  return instance_comm;
}

void *find_nccl_handle(struct nccl *nccl, const struct comm *comm) {
  struct instance_comm *instance_comm = find_instance_comm(nccl, comm);
  return instance_comm ? instance_comm->handle : NULL;
}

void *take_nccl_handle(struct nccl *nccl, const struct comm *comm) {
  struct instance_comm *instance_comm = find_instance_comm(nccl, comm);
  pthread_mutex_lock(&poll_lock);
  void *handle = instance_comm ? atomic_exchange(&instance_comm->handle, NULL) : NULL;
  pthread_mutex_unlock(&poll_lock);
  return handle;
}

// In a recovery, makes the standby communicators the program's. Returns false if one is missing.
bool bind_standby_comms(struct instance *instance) {
  for (struct object *object = deferred_objects.first; object; object = object->next) {
    if (object->kind != &comm_kind) continue;
    struct comm *comm = ((struct comm_handle *)object)->comm;
    if (!(object->driver_handles[instance->slot] =
              find_nccl_handle(find_loaded_nccl(instance), comm)))
      return false;
    comm->has_error = false;
  }
  return true;
}

bool is_configured_as_blocking(const struct comm *comm) {
  return atoi(getenv("NCCL_COMM_BLOCKING") ?: "1") && (!comm->config.size || comm->config.blocking);
}

// Under the big lock. Returns false if the host is out of memory.
bool link_comm(struct comm *comm) {
  uint64_t *counts = calloc(2 * get_channel_count(comm->size), sizeof *counts);
  _Atomic bool *failed = counts ? calloc(comm->size, sizeof *failed) : NULL;
  if (!failed) return free(counts), false;
  comm->is_member_failed = failed;
  comm->counts = counts;
  comm->targets = counts + get_channel_count(comm->size);
  comm->next = comms;
  comm->previous_created = last_created_comm;
  last_created_comm = comms = comm;
  return true;
}

// Under the big lock. `comm` may be NULL. `*new_comm` becomes a virtual handle in any case.
bool add_comm_handle(struct instance *instance, struct comm *comm, void **new_comm) {
  *new_comm = TO_VIRTUAL_HANDLE(*new_comm);
  struct comm_handle *handle = comm ? allocate_object(&comm_kind, sizeof *handle) : NULL;
  if (!handle) return false;
  // NCCL has loaded its configuration files into the environment only by this point.
  comm->is_blocking = is_configured_as_blocking(comm);
  handle->comm = comm;
  add_object(instance, &handle->object, *new_comm);
  return true;
}

// The same, for a communicator that is not linked yet.
bool track_comm(struct instance *instance, struct comm *comm, void **new_comm) {
  bool is_linked = comm && link_comm(comm);
  bool has_handle = is_linked && add_instance_comm(get_or_load_nccl(instance), comm, *new_comm);
  if (add_comm_handle(instance, has_handle ? comm : NULL, new_comm)) return true;
  if (has_handle) take_nccl_handle(get_or_load_nccl(instance), comm);
  if (is_linked) unlink_comm(comm);
  return false;
}

// Under the big lock. `comm->next` stays valid, since other threads walk the list without a lock.
void unlink_comm(struct comm *comm) {
  struct comm *_Atomic *link = &comms;
  while (*link && *link != comm) link = &(*link)->next;
  if (*link) *link = comm->next;
}

// Recovery from an NCCL error starts with a forced fault, which in a gap would only destroy the
// program's context as well.
bool is_recoverable(ncclResult error) {
  return error && error != NCCL_IN_PROGRESS && state == PROTECTED && !is_job_recovery_disabled &&
         !changing_comm_count;
}

// Polling a non-blocking communicator also completes its last call, so only the program polls
// those.
bool has_recoverable_comm_error(void) {
  bool has_error = false;
  pthread_mutex_lock(&poll_lock);
  struct instance *instance = active_instance;
  struct nccl *nccl =
      instance->is_dead || is_exiting || !is_protecting() ? NULL : find_loaded_nccl(instance);
  FOR_EACH_COMM(comm) {
    void *nccl_handle = comm->is_ready ? find_nccl_handle(nccl, comm) : NULL;
    ncclResult error = NCCL_SUCCESS;
    if (nccl_handle && comm->is_blocking) nccl->ncclCommGetAsyncError(nccl_handle, &error);
    has_error |= nccl_handle && is_recoverable(comm->has_error ? NCCL_SYSTEM_ERROR : error);
  }
  pthread_mutex_unlock(&poll_lock);
  return has_error;
}
