// The one table of NCCL's calls, up to 2.32, with the signatures of those that the shim tracks.
#pragma once

#include <stddef.h>

#include "base/driver.gen.h"
#include "base/macros.h"

typedef enum {
  NCCL_SUCCESS,
  NCCL_CUDA_ERROR,
  NCCL_SYSTEM_ERROR,
  NCCL_INVALID_USAGE = 5,
  NCCL_REMOTE_ERROR,
  NCCL_IN_PROGRESS,
  NCCL_TIMEOUT
} ncclResult;

typedef struct {
  char bytes[128];
} ncclId;

// Later NCCL versions only append fields.
typedef union {
  struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_blocks, max_blocks;
    const char *network;
    int split_share, traffic_class;
    const char *name;
  };
  char storage[512];
} ncclConfig;

#define BUFFERS const void *source, void *destination, size_t count, int type
#define ORDERING void *comm, CUstream stream

// clang-format off
#define TRACKED_CALLS(X)                                                                           \
  X(ncclAllReduce, BUFFERS, int reduction, ORDERING)                                               \
  X(ncclReduceScatter, BUFFERS, int reduction, ORDERING)                                           \
  X(ncclReduce, BUFFERS, int reduction, int root, ORDERING)                                        \
  X(ncclAllGather, BUFFERS, ORDERING)                                                              \
  X(ncclAlltoAll, BUFFERS, ORDERING)                                                               \
  X(ncclBroadcast, BUFFERS, int root, ORDERING)                                                    \
  X(ncclGather, BUFFERS, int root, ORDERING)                                                       \
  X(ncclScatter, BUFFERS, int root, ORDERING)                                                      \
  X(ncclBcast, void *buffer, size_t count, int type, int root, ORDERING)                           \
  X(ncclSend, const void *source, size_t count, int type, int peer, ORDERING)                      \
  X(ncclRecv, void *destination, size_t count, int type, int peer, ORDERING)                       \
  X(ncclGroupStart, void)                                                                          \
  X(ncclGroupEnd, void)                                                                            \
  X(ncclGroupSimulateEnd, void *estimate)                                                          \
  X(ncclGetUniqueId, ncclId *id)                                                                   \
  X(ncclCommInitRank, void **new_comm, int size, ncclId id, int rank)                              \
  X(ncclCommInitRankConfig, void **new_comm, int size, ncclId id, int rank, ncclConfig *config)    \
  X(ncclCommInitRankScalable, void **new_comm, int size, int rank, int count, ncclId *ids,         \
    ncclConfig *config)                                                                            \
  X(ncclCommSplit, void *comm, int color, int key, void **new_comm, ncclConfig *config)            \
  X(ncclCommFinalize, void *comm)                                                                  \
  X(ncclCommDestroy, void *comm)                                                                   \
  X(ncclCommAbort, void *comm)                                                                     \
  X(ncclCommGetAsyncError, void *comm, ncclResult *error)                                          \
  X(ncclCommCount, void *comm, int *size)                                                          \
  X(ncclCommUserRank, void *comm, int *rank)                                                       \
  X(ncclCommCuDevice, void *comm, int *device)                                                     \
  X(ncclCommRegister, void *comm, void *buffer, size_t size, void **handle)                        \
  X(ncclCommDeregister, void *comm, void *handle)                                                  \
  X(ncclMemAlloc, void **address, size_t size)                                                     \
  X(ncclMemFree, void *address)

// These create no state that a recovery needs.
#define FORWARDED_CALLS(X)                                                                         \
  X(ncclGetLastError) X(ncclCommMemStats) X(ncclCommQueryProperties) X(ncclTeamWorld)              \
  X(ncclTeamLsa) X(ncclTeamRail) X(ncclTeamCft) X(ncclTeamCftMultimem) X(ncclTeamRankToLsa)        \
  X(ncclTeamRankToWorld) X(ncclGinBarrierCreateRequirement) X(ncclGinInboxA2ACreateRequirement)    \
  X(ncclGinOutboxCreateRequirement)

// These disable protection, with their name as the reason, and are then forwarded.
#define UNSUPPORTED_CALLS(X)                                                                       \
  X(ncclCommInitAll) X(ncclCommShrink) X(ncclCommGrow) X(ncclCommGetUniqueId) X(ncclCommRevoke)    \
  X(ncclCommSuspend) X(ncclCommResume) X(ncclRedOpCreatePreMulSum) X(ncclRedOpDestroy)             \
  X(ncclCommWindowRegister) X(ncclCommWindowDeregister) X(ncclWinGetUserPtr)                       \
  X(ncclDevCommCreate) X(ncclDevCommDestroy) X(ncclPutSignal) X(ncclSignal) X(ncclWaitSignal)      \
  X(ncclGetCftDeviceLeInfo) X(ncclGetLsaDevicePointer) X(ncclGetLsaMultimemDevicePointer)          \
  X(ncclGetMultimemDeviceLeInfo) X(ncclGetMultimemDevicePointer) X(ncclGetPeerDeviceLeInfo)        \
  X(ncclGetPeerDevicePointer) X(ncclSetEncryption) X(ncclAllReduceConfig)                          \
  X(ncclReduceScatterConfig) X(ncclReduceConfig) X(ncclAllGatherConfig) X(ncclAlltoAllConfig)      \
  X(ncclBroadcastConfig) X(ncclGatherConfig) X(ncclScatterConfig)

// Prefixes of those that take no communicator and touch no GPU, and so need no wrapper.
#define UNWRAPPED_CALLS                                                                            \
  "ncclGetVersion", "ncclGetErrorString", "ncclResetDebugInit", "ncclParam", "ncclLLA2A",          \
  "ncclLsaBarrierCreateRequirement"
// clang-format on

#define DECLARE(name, ...) EXPORT ncclResult name(__VA_ARGS__);
TRACKED_CALLS(DECLARE)
#undef DECLARE
