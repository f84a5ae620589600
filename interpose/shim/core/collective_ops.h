// What the shim needs from its NCCL part, which is in nccl_shim/shim.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"

struct entry;
struct instance;
struct operation_totals;

struct collective_ops {
  // Symbol look-ups.
  void *(*find_driver_function)(const char *name, const void *caller);
  bool (*is_nccl_name)(const char *name);
  bool (*find_nccl_function)(void *library, const char *name, void **result);

  // Work.
  CUresult (*submit_collectives)(struct instance *instance, const struct entry *entry,
                                 CUstream stream);
  CUresult (*wait_before_graph_launch)(CUgraphExec virtual_handle);
  void (*count_graph_launch)(const struct operation_totals *totals);
  bool (*is_barrier_allowed)(uint64_t round_id);

  // The standby's communicators.
  void (*request_standby_comms)(struct instance *instance);
  size_t (*get_max_standby_comm_bytes)(void);
  void (*wait_for_standby_comms)(void);
  void (*stop_comm_builder)(void);
  bool (*close_instance_comms)(struct instance *instance);
  void (*unload_nccl_libraries)(struct instance *instance);
  void (*unregister_nccl)(const struct instance *instance);

  // The steps of a recovery. Each but `is_rank` returns a failure reason, or NULL.
  bool (*is_rank)(void);
  const char *(*report_rank_fault)(void);
  const char *(*request_spare_device)(bool has_gpu_failed);
  const char *(*wait_for_fenced_ranks)(void);
  const char *(*wait_for_ready_ranks)(struct instance *instance);
  const char *(*check_job_after_replay)(void);
};

// Defined in nccl_shim/shim/registration.c, and bound at link time like `core_callbacks`.
extern const struct collective_ops collective_ops;
