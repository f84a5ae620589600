// This process as a rank of a job: the thread that handles the coordinator's commands, and this
// rank's part in the job's recovery.
#pragma once

#include <stdbool.h>

#include "core/instance.h"

bool start_rank(void);
bool is_rank(void);
const char *report_rank_fault(void);
const char *request_spare_device(bool has_gpu_failed);
const char *wait_for_fenced_ranks(void);
const char *wait_for_ready_ranks(struct instance *instance);
const char *check_job_after_replay(void);
