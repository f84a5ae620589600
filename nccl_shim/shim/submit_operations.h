// Passes operations to one instance's NCCL, for the program, a replay or a warm-up.
#pragma once

#include <stddef.h>

#include "base/driver.gen.h"
#include "calls.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "library.h"

struct comm;

enum op_kind {
  ALL_REDUCE,
  REDUCE_SCATTER,
  REDUCE,
  ALL_GATHER,
  ALL_TO_ALL,
  BROADCAST,
  GATHER,
  SCATTER,
  SEND,
  RECEIVE
};

struct op {
  const void *source;
  void *destination;
  size_t count;
  int type, reduction, peer;  // `peer` is the root of a rooted collective
  enum op_kind kind;
  void *comm;
  CUstream stream;
};

ncclResult wait_for_nccl_call(struct nccl *nccl, void *comm, ncclResult result);
ncclResult create_nccl_comm(struct nccl *nccl, const struct comm *comm, ncclId *ids, int id_count,
                            void **handle);
ncclResult issue_operations(struct nccl *nccl, const struct op *ops, size_t count);
ncclResult call_operation(struct nccl *nccl, const struct op *op);
CUresult submit_collectives(struct instance *instance, const struct entry *entry, CUstream stream);
