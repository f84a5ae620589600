// The messages between ranks and their coordinator. cffi reads this file too, so it holds plain
// declarations only. A rank is a process: its shim and its supervisor share one connection, and
// each rank's messages arrive in order. nccl_shim/coordinator.py implements the protocol.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define MAX_COUNTS 4096
#define ALL_RANKS -1

// "comm" marks the kinds that set `comm_key`, and "counts" those that are followed by `counts`.
enum rank_message_kind {
  // From a shim.
  JOINED,             // comm
  CREATED,            // comm, after a JOINED with `is_creating`
  LEFT,               // comm
  QUIESCED,           // counts. Further NCCL calls wait
  QUIESCE_ABORTED,    // NCCL calls no longer wait
  ERROR_DETECTED,     // a fault, or an NCCL error
  FENCED,             // its old instance can no longer write -> PROCEED
  READY,              // its memory is restored and it has its standby communicators -> PROCEED
  STANDBY_REQUESTED,  // comm
  STANDBY_BUILT,      // comm
  MULTICAST_USED,     // NCCL uses NVLS. The supervisor handles it
  SPARE_REQUESTED,    // before FENCED, or before a second attempt -> SPARE_DECIDED

  // From a supervisor.
  CHECKPOINT_DUE,
  PREPARED,
  PROTECTION_LOST,
  EXITED,

  // From the coordinator.
  ALL_JOINED,            // comm
  QUIESCE,               // counts: the targets to reach first
  INSERT_ROUND_BARRIER,  // all ranks are quiesced at matching counts
  END_ROUND,
  FORCE_FAULT,  // so that no kernel that is waiting for a peer can finish
  PROCEED,      // all ranks have sent FENCED, or all READY
  SPARE_DECIDED,
  BUILD_STANDBY,     // comm
  CONNECT_PEERS,     // comm: two ranks of its standby communicator
  REBUILD_STANDBY,   // comm: another rank has lost its standby communicator
  ABORT_STANDBY,     // comm, which this rank has left
  DISABLE_RECOVERY,  // for every rank of the job, permanently
  MEMBER_FAILED      // comm
};

// How many operations a rank has submitted on one channel of a communicator.
struct channel_count {
  uint64_t comm_key;
  int32_t sender, receiver;  // both ALL_RANKS for its collectives
  uint64_t value;
};

// A tagged union. The member in use has the name of `kind` in lower case; some kinds have none.
struct rank_message {
  uint64_t kind, comm_key;
  union {
    char bytes[264];  // the largest member is first, so that an initializer zeroes all of them
    struct {
      int32_t rank, size;
      uint8_t gpu_uuid[16];
      bool is_creating;  // it may wait in NCCL for any time, until its peers arrive
    } joined;
    struct {
      uint64_t round_id;
    } quiesced, insert_round_barrier;
    struct {
      uint64_t round_id;
      bool has_timed_out;
    } quiesce_aborted;
    struct {
      uint8_t nccl_id[128];  // set only by rank 0
    } standby_requested;
    struct {
      uint64_t generation;  // from BUILD_STANDBY
    } standby_built;
    struct {
      uint8_t gpu_uuid[16];  // of the spare GPU
      bool has_gpu_failed;   // false if the error may have come from a peer's GPU
    } spare_requested;

    struct {
      bool is_urgent;  // the round starts even if other ranks are not due
    } checkpoint_due;
    struct {
      uint64_t round_id;
      bool is_complete;  // its part of the checkpoint can be committed
      bool is_log_full;  // with `is_complete`: it awaits a baseline, which must be rejected
    } prepared;
    struct {
      char reason[256];
    } protection_lost, disable_recovery;
    struct {
      bool has_failed;
      char reason[256];
    } exited;

    struct {
      uint64_t round_id, timeout_ns;
    } quiesce;
    struct {
      uint64_t round_id;
      bool should_commit;
      bool is_log_full;  // in one rank, and all ranks await a baseline
    } end_round;
    struct {
      bool is_granted;
    } spare_decided;
    struct {
      uint64_t generation;
      uint8_t nccl_id[128];
    } build_standby;
    struct {
      int32_t sender, receiver;
    } connect_peers;
    struct {
      int32_t rank;
    } member_failed;
  };
  struct channel_count counts[];  // to the end of the datagram
};
