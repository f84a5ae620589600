// Counts operations by channel, and quiesces the program at counts that its peers can match while a
// barrier is inserted. Only NCCL calls wait, and only on the host: the GPU's queues keep running.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "comms.h"
#include "journal/recording.h"
#include "messages.h"
#include "submit_operations.h"

struct operation_totals;

void begin_counting(void);
void count_operation(struct comm *comm, const struct op *op, struct recording *recording);
void end_counting(void);
void start_quiesce(const struct rank_message *message, size_t count);
void end_quiesce(void);
CUresult wait_before_graph_launch(CUgraphExec virtual_handle);
void count_graph_launch(const struct operation_totals *totals);
bool is_barrier_allowed(uint64_t round_id);
void wait_while_quiesced(void);
