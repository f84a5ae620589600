#include "standby_communicators.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "allocations.h"
#include "base/clock.h"
#include "base/macros.h"
#include "base/thread.h"
#include "calls.h"
#include "clones/isolated_clone.h"
#include "comms.h"
#include "coordinator_client.h"
#include "core/address_space.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "ipc/process_state.h"
#include "library.h"
#include "messages.h"
#include "plugins.h"
#include "submit_operations.h"

#define BUILD_TIMEOUT_NS (60 * SECOND)
// NCCL's threads poll their abort flag twice a second.
#define ABORT_TIMEOUT_NS (1500 * MILLISECOND)
enum { NCCL_UINT8 = 1, NCCL_FLOAT32 = 7 };

struct task {
  struct comm *comm;
  STAILQ_ENTRY(task) link;
  struct rank_message message;
};

static STAILQ_HEAD(, task) tasks = STAILQ_HEAD_INITIALIZER(tasks);

static pthread_mutex_t builder_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wakeup = PTHREAD_COND_INITIALIZER;
static struct instance *_Atomic standby;
static struct instance *_Atomic builder_instance;

static void wake_comm_builder(void) {
  pthread_mutex_lock(&builder_lock);
  pthread_cond_signal(&wakeup);
  pthread_mutex_unlock(&builder_lock);
}

void mark_standby_needed(struct comm *comm) {
  comm->needs_standby = true;
  wake_comm_builder();
}

void request_standby_comms(struct instance *instance) {
  pthread_mutex_lock(&builder_lock);
  standby = instance;
  pthread_mutex_unlock(&builder_lock);
  wake_comm_builder();
}

void enqueue_builder_task(const struct rank_message *message) {
  struct comm *comm = find_comm_by_key(message->comm_key);
  struct task *task = comm ? calloc(1, sizeof *task) : NULL;
  if (!task) return;
  task->comm = comm;
  task->message = *message;
  pthread_mutex_lock(&builder_lock);
  STAILQ_INSERT_TAIL(&tasks, task, link);
  pthread_mutex_unlock(&builder_lock);
  wake_comm_builder();
}

// NCCL connects peers and loads kernels on first use, which would slow a replay, and make it wait
// for ranks that have not reached that point. Capturing an operation does both, and runs nothing.
static void warm_up_operation(struct nccl *nccl, struct op op) {
  struct instance *instance = nccl->instance;
  CUgraph graph = NULL;
  op.source = op.destination = (void *)ARENA;
  if (instance->driver.cuStreamCreate(&op.stream, CU_STREAM_NON_BLOCKING)) return;
  if (!instance->driver.cuStreamBeginCapture_v2(op.stream, CU_STREAM_CAPTURE_MODE_RELAXED)) {
    issue_operations(nccl, &op, 1);
    instance->driver.cuStreamEndCapture(op.stream, &graph);
  }
  if (graph) instance->driver.cuGraphDestroy(graph);
  instance->driver.cuStreamDestroy_v2(op.stream);
}

static void abort_comm(struct nccl *nccl, struct comm *comm) {
  void *nccl_handle = take_nccl_handle(nccl, comm);
  if (nccl_handle) nccl->ncclCommAbort(nccl_handle);
}

static void build_standby_comm(struct nccl *nccl, struct comm *comm,
                               const struct rank_message *message) {
  ncclId id;
  memcpy(&id, message->build_standby.nccl_id, sizeof id);
  void *nccl_handle = NULL;
  abort_comm(nccl, comm);
  comm->requested_instance = nccl->instance;
  if (create_nccl_comm(nccl, comm, &id, 1, &nccl_handle)) {
    if (nccl_handle) nccl->ncclCommAbort(nccl_handle);
    return disable_job_protection("a standby communicator cannot be created");
  }
  // The algorithm, and so the set of connections, depends on the size.
  static const enum op_kind kinds[] = {ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST};
  for (size_t i = 0; i < ARRAY_LENGTH(kinds) && comm->size > 1; i++)
    for (size_t count = 1; count <= 64 * MIB; count *= 64)
      warm_up_operation(
          nccl,
          (struct op){.kind = kinds[i], .count = count, .type = NCCL_FLOAT32, .comm = nccl_handle});
  if (add_instance_comm(nccl, comm, nccl_handle))
    send_rank_message((struct rank_message){.kind = STANDBY_BUILT,
                                            .comm_key = comm->key,
                                            .standby_built = {message->build_standby.generation}});
}

static void connect_peers(struct nccl *nccl, struct comm *comm, int sender, int receiver) {
  bool is_sender = comm->rank == sender;
  struct op op = {.kind = is_sender ? SEND : RECEIVE, .peer = is_sender ? receiver : sender};
  op.count = 1, op.type = NCCL_UINT8, op.comm = find_nccl_handle(nccl, comm);
  if (op.comm) warm_up_operation(nccl, op);
}

static void request_standby_comm(struct nccl *nccl, struct comm *comm) {
  struct rank_message message = {.kind = STANDBY_REQUESTED, .comm_key = comm->key};
  if (comm->rank == 0 && nccl->ncclGetUniqueId((ncclId *)message.standby_requested.nccl_id))
    message =
        (struct rank_message){.kind = PROTECTION_LOST,
                              .protection_lost.reason = "a second copy of NCCL cannot be started"};
  // During exit, peers would wait for a build that never starts.
  if (!is_exiting) send_rank_message(message);
}

static void run_builder_task(struct instance *instance, struct comm *comm,
                             const struct rank_message *message) {
  struct nccl *nccl = get_or_load_nccl(instance);
  instance->driver.cuCtxPushCurrent_v2(instance->context);
  instance->driver.cuThreadExchangeStreamCaptureMode(
      &(CUstreamCaptureMode){CU_STREAM_CAPTURE_MODE_RELAXED});
  if (!message || message->kind == REBUILD_STANDBY)
    comm->requested_instance = instance, request_standby_comm(nccl, comm);
  if (message && message->kind == BUILD_STANDBY) build_standby_comm(nccl, comm, message);
  if (message && message->kind == CONNECT_PEERS)
    connect_peers(nccl, comm, message->connect_peers.sender, message->connect_peers.receiver);
  if (message && message->kind == ABORT_STANDBY) abort_comm(nccl, comm);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
}

static struct comm *find_unrequested_comm(void) {
  FOR_EACH_COMM(comm)
    if (standby && !is_job_recovery_disabled && comm->needs_standby && !comm->has_left &&
        comm->requested_instance != standby)
      return comm;
  return NULL;
}

static void *run_builder_thread(void *unused) {
  pthread_mutex_lock(&builder_lock);
  for (;;) {
    struct task *task = STAILQ_FIRST(&tasks);
    struct comm *comm = task ? task->comm : find_unrequested_comm();
    if (!comm || is_exiting) {
      pthread_cond_wait(&wakeup, &builder_lock);
      continue;
    }
    struct instance *instance = builder_instance = standby;
    if (task) STAILQ_REMOVE_HEAD(&tasks, link);
    pthread_mutex_unlock(&builder_lock);
    if (instance) run_builder_task(instance, comm, task ? &task->message : NULL);
    free(task);
    pthread_mutex_lock(&builder_lock);
    builder_instance = NULL;
  }
  return unused;
}

bool start_comm_builder(void) { return start_thread(run_builder_thread, NULL); }

static bool release_if_idle(struct instance *released) {
  pthread_mutex_lock(&builder_lock);
  bool is_idle = !builder_instance && (STAILQ_EMPTY(&tasks) || is_exiting);
  if (is_idle && standby == released) standby = NULL;
  pthread_mutex_unlock(&builder_lock);
  return is_idle;
}

static bool has_all_comms(struct instance *instance) {
  FOR_EACH_COMM(comm)
    if (comm->needs_standby && !find_nccl_handle(find_loaded_nccl(instance), comm)) return false;
  return true;
}

// In a recovery, which also completes the creations that it has interrupted.
bool wait_for_built_comms(struct instance *instance) {
  FOR_EACH_COMM(comm)
    if (comm->is_recoverable_creation) mark_standby_needed(comm);
  return WAIT_UNTIL(has_all_comms(instance) || is_job_recovery_disabled, BUILD_TIMEOUT_NS,
                    RANK_POLL_NS) &&
         !is_job_recovery_disabled;
}

// Waits until the builder thread is idle, and stops it from using `instance`.
bool claim_standby_comms(struct instance *instance) {
  return WAIT_UNTIL(release_if_idle(instance) || is_job_recovery_disabled, BUILD_TIMEOUT_NS,
                    RANK_POLL_NS) &&
         !is_job_recovery_disabled;
}

// An overestimate, which can only disable protection too early. Buffers grow with peers and
// channels.
size_t get_max_standby_comm_bytes(void) {
  size_t bytes = 0;
  FOR_EACH_COMM(comm) bytes += 2048 * MIB;
  return bytes;
}

// Called before the program measures free memory, so that it excludes the standby communicators.
void wait_for_standby_comms(void) {
  WAIT_UNTIL(!standby || !is_protecting() || is_job_recovery_disabled || has_all_comms(standby),
             5 * SECOND, RANK_POLL_NS);
}

// The builder thread must have left the driver before its exit handlers run.
void stop_comm_builder(void) {
  WAIT_UNTIL(release_if_idle(NULL), is_job_recovery_disabled ? SECOND : 10 * SECOND, RANK_POLL_NS);
}

// Aborts one `struct instance_comm`.
static void *run_abort_thread(void *argument) {
  struct instance_comm *instance_comm = argument;
  abort_comm(instance_comm->nccl, instance_comm->comm);
  instance_comm->nccl->pending_abort_count--;
  return NULL;
}

// Aborts them concurrently, since one may wait for another. An abort first stops NCCL's threads,
// and then waits until every graph with its operations is destroyed, which never happens in a dead
// context. Hence the timeout.
void abort_comms(struct nccl *nccl) {
  for (struct instance_comm *instance_comm = nccl->comms; instance_comm;
       instance_comm = instance_comm->next)
    if (instance_comm->handle) {
      nccl->pending_abort_count++;
      start_thread(run_abort_thread, instance_comm);
    }
  WAIT_UNTIL(!nccl->pending_abort_count, ABORT_TIMEOUT_NS, RANK_POLL_NS);
}

// A plugin may keep the logger of the NCCL that initialized it last. Only a dead instance is known
// to have a successor, which has replaced that logger.
static bool can_stop_nccl(struct nccl *nccl) {
  return nccl->isolated_clone && !nccl->creation_count && !nccl->pending_abort_count &&
         !is_instance_in_use(nccl->instance) && (!is_plugin_loaded || nccl->instance->is_dead);
}

// Takes milliseconds, unlike an abort. Unloading the clone frees what the abort would.
static void stop_nccl_clone(struct nccl *nccl) {
  for (struct instance_comm *each = nccl->comms; each; each = each->next)
    take_nccl_handle(nccl, each->comm);
  disable_nccl_functions(nccl);
  stop_dependent_clone(nccl->isolated_clone);
}

// Returns whether NCCL has stopped using `instance`, so that its context can be reset.
bool close_instance_comms(struct instance *instance) {
  pthread_mutex_lock(&builder_lock);
  if (standby == instance) standby = NULL;
  pthread_mutex_unlock(&builder_lock);
  if (!WAIT_UNTIL(builder_instance != instance, ABORT_TIMEOUT_NS, RANK_POLL_NS)) return false;
  struct nccl *nccl = find_loaded_nccl(instance);
  if (!nccl) return true;
  bool is_unused = WAIT_UNTIL(!nccl->creation_count, ABORT_TIMEOUT_NS, RANK_POLL_NS);
  if (!can_stop_nccl(nccl)) abort_comms(nccl);  // which also ends the calls that wait for a peer
  if (can_stop_nccl(nccl))
    stop_nccl_clone(nccl);
  else
    instance->has_shared_pointers = true;
  if (is_unused) release_nccl_allocations(nccl);
  return is_unused;
}
