// Creates a blocking communicator so that a fault meanwhile is recovered.
//
// The rank joins its job first, and NCCL's call runs on a thread of its own. NCCL cannot abort a
// blocking creation, so after a fault that thread is abandoned, and the program gets the standby
// communicator that the recovery has built.
#pragma once

#include <stdbool.h>

#include "calls.h"
#include "comms.h"

bool try_recoverable_creation(struct comm *comm, const ncclId *ids, int id_count, void **new_comm,
                              ncclResult *result);
