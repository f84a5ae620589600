// A barrier is the point in the program's streams where a checkpoint is taken. The shim's stream
// joins the busy streams, writes `arrived`, and waits for the engine to write `released`. Every
// stream waits for that before its next work. No host thread blocks.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/stream.h"

extern _Atomic uint64_t host_wait_start_ns;

CUresult prepare_stream(struct instance *instance, CUstream virtual_handle, struct stream **stream);
CUresult join_destroyed_stream(struct instance *instance, CUstream virtual_handle);
void record_barrier_request(uint64_t barrier_id);
bool is_checkpoint_current(void);
void decline_barrier(uint64_t barrier_id, bool is_current);
void insert_barrier(uint64_t barrier_id, uint64_t round_id);
void commit_barrier(uint64_t barrier_id);
void report_barrier_pause(uint64_t barrier_id);
void abandon_barrier(void);
void reset_barriers(void);
void *run_watchdog(void *unused);
