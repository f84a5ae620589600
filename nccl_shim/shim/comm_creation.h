// Tracks a communicator from the call that creates it until it is ready and has joined its job.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "calls.h"
#include "comms.h"

#define CREATION_FAILED_REASON "a communicator could not be created or tracked"

bool acquire_primary_context(void);
struct comm *begin_comm_creation(uint64_t key, const ncclConfig *config);
void open_creation_gap(const struct comm *comm);
void send_joined(const struct comm *comm, bool is_creating);
ncclResult end_comm_creation(struct comm *comm, void **new_comm, ncclResult result, bool in_group);
void join_if_ready(struct comm *comm);
void handle_group_end(void);
