// The standby instance's communicators, built before a fault. Building one waits for its other
// ranks, so it runs on a builder thread, for which every wait has a timeout. All ranks execute the
// coordinator's commands in the same order, so they cannot deadlock.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "comms.h"
#include "core/instance.h"
#include "library.h"
#include "messages.h"

bool start_comm_builder(void);
void mark_standby_needed(struct comm *comm);
void enqueue_builder_task(const struct rank_message *message);
bool wait_for_built_comms(struct instance *instance);
bool claim_standby_comms(struct instance *instance);
void abort_comms(struct nccl *nccl);
void request_standby_comms(struct instance *instance);
size_t get_max_standby_comm_bytes(void);
void wait_for_standby_comms(void);
void stop_comm_builder(void);
bool close_instance_comms(struct instance *instance);
