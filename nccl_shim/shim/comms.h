// Communicators. As for any object, the virtual handle is the one that the program first got.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "calls.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "library.h"

// Never freed, since recordings and the shim's threads point to it.
struct comm {
  uint64_t key;  // the same in all its ranks
  int rank, size;
  ncclConfig config;  // of size 0 if the program gave none
  _Atomic bool is_blocking;
  unsigned split_count;
  _Atomic bool in_group, is_ready, has_left;
  bool is_recoverable_creation;  // see recoverable_creation.h
  _Atomic bool needs_standby;    // set only after JOINED, so that STANDBY_REQUESTED is accepted
  _Atomic bool has_all_members;  // ALL_JOINED has arrived
  _Atomic bool has_error;        // NCCL has an error
  _Atomic bool has_failed_member;
  _Atomic bool is_drained;              // no queued work waits for the failed member
  _Atomic bool is_stuck;                // queued work waits for the failed member
  _Atomic uint64_t needed_until;        // work may use it until this barrier commits
  uint64_t *counts, *targets;           // by channel
  _Atomic bool *is_member_failed;       // by member
  struct instance *requested_instance;  // the last standby for which STANDBY_REQUESTED was sent
  struct comm *_Atomic next;
  struct comm *previous_created;  // in a list that includes destroyed communicators
};

static inline bool has_member(const struct comm *comm, int rank) {
  return rank >= 0 && rank < comm->size;
}

static inline size_t get_channel_count(int size) { return 1 + 2 * (size_t)size; }

// The object behind the handle that the program holds.
struct comm_handle {
  struct object object;
  struct comm *comm;
};

struct instance_comm {
  struct nccl *nccl;
  struct comm *comm;
  void *_Atomic handle;  // NULL once `take_nccl_handle` has taken it
  struct instance_comm *next;
};

extern struct comm *_Atomic comms;
// Communicators being destroyed, or being created before their rank has sent JOINED.
extern _Atomic unsigned changing_comm_count;
#define FOR_EACH_COMM(each) for (struct comm *each = comms; each; each = each->next)

struct comm_handle *find_comm_handle(void *virtual_handle);
bool is_configured_as_blocking(const struct comm *comm);
bool link_comm(struct comm *comm);
bool add_comm_handle(struct instance *instance, struct comm *comm, void **new_comm);
bool track_comm(struct instance *instance, struct comm *comm, void **new_comm);
void unlink_comm(struct comm *comm);
struct comm *find_comm_with_lock(void *virtual_handle);
struct comm *find_comm_by_key(uint64_t key);
bool add_instance_comm(struct nccl *nccl, struct comm *comm, void *handle);
void *find_nccl_handle(struct nccl *nccl, const struct comm *comm);
void *take_nccl_handle(struct nccl *nccl, const struct comm *comm);
bool bind_standby_comms(struct instance *instance);
bool is_recoverable(ncclResult error);
bool has_recoverable_comm_error(void);
