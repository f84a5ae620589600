// A fake for libnccl.so.2, over the fake driver, which it finds as cudart does. Its buffers
// hold 32-bit words. Like NCCL, it makes the host wait for a peer on first use, and an aborted
// kernel ends as if it had succeeded. Ranks share a mapped file in the directory FAKE_NCCL.
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "../cuda_driver/foreign.h"
#include "transport.h"

#define API __attribute__((visibility("default"))) int

enum { OK, CUDA_FAILED, SYSTEM, INTERNAL, INVALID, USAGE, REMOTE, IN_PROGRESS, TIMEOUT };
enum { MAX_RANKS = 4, MAX_WORDS = 1 << 20, MAX_GROUP_OPS = 8 };
typedef enum { ALL_REDUCE, ALL_GATHER, BROADCAST, SEND, RECEIVE } Kind;

typedef struct {
  char name[128];
} Id;

typedef struct {
  _Atomic uint32_t connected, sent, received;
  uint32_t words[MAX_WORDS];
} Channel;

typedef struct {
  _Atomic uint32_t joined_count, split_arrival_count;
  int colors[MAX_RANKS];
  Channel channels[2][MAX_RANKS][MAX_RANKS];  // of collectives and of sends; by sender and receiver
} SharedState;

typedef struct {
  Id id;
  SharedState *shared;
  int rank, size, split_count;
  bool blocking;
  _Atomic bool aborted;
  CUfunction kernel;
  Transport transport;
  uint32_t sent[MAX_GROUP_OPS], received[MAX_GROUP_OPS];  // masks of peers, for the running kernel
  uint32_t inbox[MAX_GROUP_OPS][MAX_RANKS][MAX_WORDS];
} Comm;

typedef struct {
  Kind kind;
  int peer;
  CUdeviceptr from, to;
  size_t count;
  Comm *comm;
} Op;

typedef struct {
  size_t count;
  Op ops[MAX_GROUP_OPS];
} Work;

static _Atomic bool is_network_down;
static _Atomic int operations_until_timeout;
static __thread struct {
  int depth;
  Work work;
  CUstream stream;
} group;

// Simulates a network failure in this copy of the library only.
API fake_break_network(void) { return is_network_down = true; }

// Makes this copy of the library fail one operation with ncclTimeout, after `count` others.
API fake_time_out_after(int count) { return operations_until_timeout = count + 1; }

static bool sends_to(const Op *op, int peer) {
  return op->kind < SEND || (op->kind == SEND && peer == op->peer);
}

static bool receives_from(const Op *op, int peer) {
  return op->kind < SEND || (op->kind == RECEIVE && peer == op->peer);
}

static Channel *get_channel(const Op *op, int sender, int receiver) {
  return &op->comm->shared->channels[op->kind >= SEND][sender][receiver];
}

static CUresult advance_op(const Op *op, size_t index, Resolver *memory) {
  Comm *comm = op->comm;
  size_t size = 4 * op->count;
  bool done = true;
  for (int peer = 0; peer < comm->size; peer++) {
    Channel *out = get_channel(op, comm->rank, peer), *in = get_channel(op, peer, comm->rank);
    if (sends_to(op, peer) && !(comm->sent[index] >> peer & 1) && out->sent == out->received) {
      void *from = memory(op->from, size);
      if (!from) return CUDA_ERROR_ILLEGAL_ADDRESS;
      memcpy(out->words, from, size);
      out->sent++;
      comm->sent[index] |= 1 << peer;
    }
    if (receives_from(op, peer) && !(comm->received[index] >> peer & 1) &&
        in->sent != in->received) {
      memcpy(comm->inbox[index][peer], in->words, size);
      in->received++;
      comm->received[index] |= 1 << peer;
    }
    done &= sends_to(op, peer) == (comm->sent[index] >> peer & 1) &&
            receives_from(op, peer) == (comm->received[index] >> peer & 1);
  }
  return done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

static CUresult write_result(const Op *op, size_t index, Resolver *memory) {
  Comm *comm = op->comm;
  comm->sent[index] = comm->received[index] = 0;
  if (op->kind == SEND) return CUDA_SUCCESS;
  size_t count = op->count, total = count * (op->kind == ALL_GATHER ? comm->size : 1);
  uint32_t *to = memory(op->to, 4 * total), (*inbox)[MAX_WORDS] = comm->inbox[index];
  if (!to) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (size_t i = 0; i < total; i++) {
    to[i] = inbox[op->kind == ALL_GATHER ? (int)(i / count) : op->peer][i % count];
    for (int peer = 1; op->kind == ALL_REDUCE && peer < comm->size; peer++) to[i] += inbox[peer][i];
  }
  return CUDA_SUCCESS;
}

static CUresult run_kernel(const void *arguments, Resolver *memory) {
  Work work;
  memcpy(&work, arguments, sizeof work);
  CUresult result = is_network_down ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
  for (size_t i = 0; i < work.count && !is_network_down; i++) {
    CUresult op_result = advance_op(&work.ops[i], i, memory);
    if (op_result && op_result != CUDA_ERROR_NOT_READY) return op_result;
    result = result ?: op_result;
  }
  if (result && !work.ops[0].comm->aborted) return usleep(200), result;
  for (size_t i = 0; i < work.count; i++)
    if ((result = write_result(&work.ops[i], i, memory))) return result;
  return CUDA_SUCCESS;
}

static bool wait_for_value(Comm *comm, _Atomic uint32_t *word, uint32_t value) {
  while (*word < value && !comm->aborted) usleep(200);
  return !comm->aborted;
}

// Sets this rank's bit in each channel of `op`. With `should_wait`, waits for the peer's bit.
static bool connect_channels(const Op *op, bool should_wait) {
  Comm *comm = op->comm;
  for (int peer = 0; peer < comm->size; peer++) {
    Channel *ends[] = {sends_to(op, peer) ? get_channel(op, comm->rank, peer) : NULL,
                       receives_from(op, peer) ? get_channel(op, peer, comm->rank) : NULL};
    for (int end = 0; end < 2; end++) {
      if (ends[end]) ends[end]->connected |= 1 << end;
      if (ends[end] && should_wait && !wait_for_value(comm, &ends[end]->connected, 3)) return false;
    }
  }
  return true;
}

API ncclGroupStart(void) { return group.depth++, OK; }

static int end_group(void) {
  if (--group.depth || !group.work.count) return OK;
  Work work = group.work;
  group.work.count = 0;
  for (size_t i = 0; i < 2 * work.count; i++)
    if (!connect_channels(&work.ops[i % work.count], i >= work.count)) return INTERNAL;
  ForeignLaunch launch = {.run = run_kernel};
  memcpy(launch.arguments, &work, sizeof work);
  Comm *comm = work.ops[0].comm;
  if (DRIVER(cuLaunchKernel)(comm->kernel, 1, 1, 1, 1, 1, 1, 0, group.stream, (void *[]){&launch},
                             NULL))
    return CUDA_FAILED;
  return comm->blocking ? OK : IN_PROGRESS;
}

API ncclGroupEnd(void) { return group.depth ? end_group() : USAGE; }

static int add_op(Op op, CUstream stream) {
  if (op.peer < 0 || op.peer >= op.comm->size || group.work.count == MAX_GROUP_OPS) return INVALID;
  if (!op.count && op.kind < SEND) return OK;
  if (operations_until_timeout && !--operations_until_timeout) return TIMEOUT;
  group.depth++;
  group.stream = stream;
  group.work.ops[group.work.count++] = op;
  return end_group();
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define BUFFERS CUdeviceptr from, CUdeviceptr to, size_t count, int type

API ncclAllReduce(BUFFERS, int reduction, Comm *comm, CUstream stream) {
  return add_op((Op){ALL_REDUCE, 0, from, to, count, comm}, stream);
}

API ncclAllGather(BUFFERS, Comm *comm, CUstream stream) {
  return add_op((Op){ALL_GATHER, 0, from, to, count, comm}, stream);
}

API ncclBroadcast(BUFFERS, int root, Comm *comm, CUstream stream) {
  return add_op((Op){BROADCAST, root, from, to, count, comm}, stream);
}

// Calls ncclBroadcast through the dynamic loader, as the real NCCL does.
API ncclBcast(CUdeviceptr buffer, size_t count, int type, int root, Comm *comm, CUstream stream) {
  volatile int result = ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
  return result;
}

API ncclSend(CUdeviceptr from, size_t count, int type, int peer, Comm *comm, CUstream stream) {
  return add_op((Op){SEND, peer, from, 0, count, comm}, stream);
}

API ncclRecv(CUdeviceptr to, size_t count, int type, int peer, Comm *comm, CUstream stream) {
  return add_op((Op){RECEIVE, peer, 0, to, count, comm}, stream);
}

API ncclGetVersion(int *version) {
  return *version = atoi(getenv("FAKE_NCCL_VERSION") ?: "22809"), OK;
}

API ncclGetUniqueId(Id *id) {
  uint64_t random_value;
  if (getrandom(&random_value, sizeof random_value, 0) < 0) return SYSTEM;
  *id = (Id){0};
  return snprintf(id->name, sizeof id->name, "%lx", random_value), OK;
}

void acquire_leaked_resources(void) __attribute__((weak, visibility("hidden")));  // leaks.cc

static int join_communicator(Comm **out, int size, Id id, int rank, bool blocking) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NCCL"), id.name);
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (size > MAX_RANKS || rank >= size || file < 0 || ftruncate(file, sizeof(SharedState)))
    return INVALID;
  Comm *comm = *out = calloc(1, sizeof *comm);
  comm->shared = mmap(NULL, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  comm->id = id, comm->rank = rank, comm->size = size, comm->blocking = blocking;
  static CUlibrary library;  // loaded once, as by NCCL's static CUDA runtime
  const char *image = ".version 8.0\n.target sm_90\n.address_size 64\n";
  CUmodule module;
  if ((!library && DRIVER(cuLibraryLoadData)(&library, image, NULL, NULL, 0, NULL, NULL, 0)) ||
      DRIVER(cuLibraryGetModule)(&module, library) ||
      DRIVER(cuModuleGetFunction)(&comm->kernel, module, "ncclDevKernel_fake") ||
      open_transport(&comm->transport))
    return CUDA_FAILED;
  if (acquire_leaked_resources) acquire_leaked_resources();
  if (getenv("FAKE_NCCL_POOL") && DRIVER(cuMemPoolCreate)(&(CUmemoryPool){0}, &(CUmemPoolProps){0}))
    return CUDA_FAILED;
  volatile char graph_search_stack[1 + atoi(getenv("FAKE_NCCL_STACK_BYTES") ?: "0")];
  for (size_t i = sizeof graph_search_stack; i--;) graph_search_stack[i] = 0;
  // Like NCCL, a rank that detects a fault here returns, and leaves its peers waiting.
  usleep(1000 * atoi(getenv("FAKE_NCCL_CREATION_MS") ?: "0"));
  // cuCtxSynchronize invalidates a capture in any mode, and cuStreamSynchronize only if not
  // relaxed.
  if (getenv("FAKE_NCCL_STREAM_SYNC") ? DRIVER(cuStreamSynchronize)(CU_STREAM_PER_THREAD)
                                      : DRIVER(cuCtxSynchronize)())
    return CUDA_FAILED;
  comm->shared->joined_count++;
  return !blocking                                                 ? IN_PROGRESS
         : wait_for_value(comm, &comm->shared->joined_count, size) ? OK
                                                                   : INTERNAL;
}

API ncclCommInitRank(Comm **out, int size, Id id, int rank) {
  return join_communicator(out, size, id, rank, true);
}

API ncclCommInitRankConfig(Comm **out, int size, Id id, int rank, const int *config) {
  return join_communicator(out, size, id, rank, !config || config[4]);
}

// Ignores `order`: the new ranks follow the order of the parent's.
API ncclCommSplit(Comm *comm, int color, int order, Comm **out, const int *config) {
  SharedState *shared = comm->shared;
  int size = 0, rank = 0, phase = 2 * comm->split_count++;
  shared->colors[comm->rank] = color;
  shared->split_arrival_count++;
  wait_for_value(comm, &shared->split_arrival_count, ++phase * comm->size);
  for (int peer = 0; peer < comm->size; peer++)
    if (shared->colors[peer] == color) size++, rank += peer < comm->rank;
  shared->split_arrival_count++;
  wait_for_value(comm, &shared->split_arrival_count, ++phase * comm->size);
  Id id = {0};
  snprintf(id.name, sizeof id.name, "%.90s-%d-%d", comm->id.name, phase, color);
  *out = NULL;
  return color < 0 ? OK : join_communicator(out, size, id, rank, true);
}

API ncclCommGetAsyncError(Comm *comm, int *error) {
  *error = is_network_down                                     ? SYSTEM
           : comm->shared->joined_count < (uint32_t)comm->size ? IN_PROGRESS
                                                               : OK;
  return OK;
}

API ncclCommCount(Comm *comm, int *size) {
  return *size = comm->size, comm->aborted ? INVALID : OK;
}
API ncclCommUserRank(Comm *comm, int *rank) { return *rank = comm->rank, OK; }
API ncclCommAbort(Comm *comm) {
  comm->aborted = true;
  return close_transport(&comm->transport) ? CUDA_FAILED : OK;
}
API ncclCommDestroy(Comm *comm) {
  DRIVER(cuCtxSynchronize)();
  comm->aborted = true;
  return close_transport(&comm->transport) ? CUDA_FAILED : OK;
}

API ncclMemAlloc(CUdeviceptr *out, size_t size) {
  return DRIVER(cuMemAlloc)(out, size) ? CUDA_FAILED : OK;
}

API ncclMemFree(CUdeviceptr address) { return DRIVER(cuMemFree)(address) ? CUDA_FAILED : OK; }
API ncclCommRegister(Comm *comm, void *buffer, size_t size, void **out) {
  return *out = buffer, OK;
}
API ncclCommDeregister(Comm *comm, void *handle) { return OK; }

// An entry point for which the shim has no wrapper.
API ncclFromTheFuture(Comm *comm, int *size) {
  volatile int result = ncclCommCount(comm, size);
  return result;
}
