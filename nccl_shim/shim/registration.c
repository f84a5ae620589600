// Binds core/collective_ops.h to the NCCL part.

#include "allocations.h"
#include "core/collective_ops.h"
#include "counters.h"
#include "driver_calls.h"
#include "job.h"
#include "library.h"
#include "nccl_symbols.h"
#include "standby_communicators.h"
#include "submit_operations.h"

const struct collective_ops collective_ops = {
    .find_driver_function = find_driver_function,
    .is_nccl_name = is_nccl_name,
    .find_nccl_function = find_nccl_function,
    .submit_collectives = submit_collectives,
    .wait_before_graph_launch = wait_before_graph_launch,
    .count_graph_launch = count_graph_launch,
    .is_barrier_allowed = is_barrier_allowed,
    .request_standby_comms = request_standby_comms,
    .get_max_standby_comm_bytes = get_max_standby_comm_bytes,
    .wait_for_standby_comms = wait_for_standby_comms,
    .stop_comm_builder = stop_comm_builder,
    .close_instance_comms = close_instance_comms,
    .unload_nccl_libraries = unload_nccl_libraries,
    .unregister_nccl = unregister_nccl,
    .is_rank = is_rank,
    .report_rank_fault = report_rank_fault,
    .request_spare_device = request_spare_device,
    .wait_for_fenced_ranks = wait_for_fenced_ranks,
    .wait_for_ready_ranks = wait_for_ready_ranks,
    .check_job_after_replay = check_job_after_replay,
};
