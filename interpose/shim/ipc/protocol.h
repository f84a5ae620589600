// The messages between the shim and the supervisor. cffi reads this file too, so it holds plain
// declarations only.
//
// The shim connects to the abstract SOCK_SEQPACKET socket that CONCORDIA_SUPERVISOR names, and
// sends notifications and requests there. Each request gets one reply. Commands use a second
// socket, so that they never mix with replies. With hooks, a third socket carries PAUSE, RESUME and
// their results, because a pause must get through while a command waits for the GPU.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define PROTOCOL_VERSION 9
#define BARRIER_SLOTS 64
#define MARKER_SLOTS 64
#define HOST_WAIT_SLOTS 32
#define REASON_BYTES 256
#define NAME_BYTES 1024
#define UUID_BYTES 16
#define LOG_PAGE_BYTES 4096
#define MIN_JOURNAL_BYTES 0x10000000  // 256 MiB, which a journal gets whatever the budget

// A message carries at most one file descriptor, "fd". "->" describes the reply to a request.
enum message_kind {
  // Requests.
  HELLO,               // fd: the command socket -> CONFIG
  GET_CHUNK,           // -> fd: the chunk's memory
  SYNC_ENGINE,         // -> once the engine has allocated its memory and released removed chunks
  DISCARD_CHUNKS,      // -> once no process holds their memory
  WAIT_FOR_RESTORE,    // -> RESTORED
  MAY_HOOK,            // fd: a file that holds code -> REPLY if that code may have hooks
  HOOK,                // fd: an image -> fd: the image with hooks
  COMPILE_KV_HANDLER,  // -> fd: the cubin
  GET_LOG,             // -> fd: the log
  // -> fd: a uint32_t for each page of each chunk, in address order: the page's offset in the log,
  // in pages, or 0 if it is all zeros. It is valid until the next barrier.
  GET_PAGE_TABLE,

  // Replies.
  REPLY,
  CONFIG,  // fd: the shared page
  RESTORED,
  REJECTION,

  // Notifications.
  NO_GPU,
  NOT_UNLOADED,
  STATE_CHANGED,
  CHUNK_ADDED,  // fd: its memory
  CHUNK_REMOVED,
  IMAGE_LOADED,      // fd: the image
  BARRIER_INSERTED,  // the barrier is now in the program's streams
  BARRIER_DECLINED,
  BARRIER_TIMED,
  JOURNAL_HIGH_WATER,  // the journal has grown
  WAITING,             // a thread waits for a checkpoint
  COMMAND_RESULT,      // for INJECT and the commands after it
  STALLED,
  PROBE_RESULT,
  FAULT,
  START_RESTORE,
  RECOVERED,
  RESUMED,
  REFUSED,
  HOOKS_READY,   // fd: the pause socket, unless hooks are unavailable
  HOOKED,        // the outcome of one load
  RANK_STARTED,  // fd: the socket for nccl_shim/shim/messages.h
  LEVEL_CHANGED,
  SAVE_BASELINE,  // checkpoint every chunk now. fd: the `struct address_range`s to exclude
  RETRIED,
  EXITING,      // with status 0, or by exec
  EXEC_FAILED,  // retracts EXITING
  DISCONNECTING,

  // Commands.
  INSERT_BARRIER,
  COMMIT_BARRIER,
  TIME_BARRIER,     // for a barrier that did not become a checkpoint
  TRACK_VARIABLES,  // fd: the NUL-terminated symbols of an image's mutable variables
  DISABLE_PROTECTION,
  OPEN_GAP,         // the log no longer holds the last checkpoint
  REJECT_BASELINE,  // this process's log is full, or that of another rank
  PROBE_GPU,        // have the GPU increment `probe_count`
  INJECT,
  HOLD,     // block the program from queueing more work
  SUSPEND,  // after HOLD and a checkpoint: release the context and the memory
  PAUSE,    // like HOLD, and kernels stop at their hooks
  RESUME    // undoes HOLD, SUSPEND or PAUSE
};

enum state { PROTECTED, GAP, SUSPENDED, UNPROTECTED, FINISHED };

enum phase { FENCE, DRIVER, MEMORY, REPLAY, PHASE_COUNT };

enum { NO_DEVICE = -1 };

// The supervisor's settings.
struct shim_config {
  bool keep_standby;
  bool unload_drivers;
  bool hooks_requested;
  bool strict_overhead;
  int32_t spare_device;      // or NO_DEVICE
  uint64_t hang_timeout_ns;  // 0 if there is none
  uint64_t budget_bytes;     // of host memory, for all processes
};

struct hook_report {
  uint64_t kernel_count;  // of hooked kernels
  uint64_t duration_ns;
  char reason[REASON_BYTES];  // if no kernel was hooked
  char path[NAME_BYTES];
};

// A tagged union. The member in use has the name of `kind` in lower case; some kinds have none.
struct message {
  uint64_t kind;
  union {
    // Every version has this size and HELLO's `version`, so that a mismatch can be reported.
    char bytes[1336];
    struct {
      uint64_t version;
      uint32_t architecture;
      uint8_t gpu_uuid[UUID_BYTES];
    } hello;
    struct {
      uint64_t address;
    } get_chunk, chunk_removed;
    struct {
      uint8_t gpu_uuid[UUID_BYTES];  // where each chunk will be allocated again
    } discard_chunks;
    struct {
      bool is_caller;  // whether the file only loads the code
      char path[NAME_BYTES];
    } may_hook;
    struct {
      uint64_t size;
      uint64_t control_word_address;
    } hook;
    struct {
      char macros_json[NAME_BYTES];
    } compile_kv_handler;

    struct {  // set only in a reply to HOOK
      uint64_t size;
      uint64_t kernel_count;  // of hooked kernels
      bool is_ptx;
    } reply;
    struct shim_config config;
    struct {
      uint64_t barrier_id;
    } restored, barrier_inserted, commit_barrier, time_barrier;
    struct {
      char reason[REASON_BYTES];
    } rejection, no_gpu, not_unloaded, hooks_ready, disconnecting, disable_protection, open_gap;

    struct {
      enum state state;
      char reason[REASON_BYTES];
    } state_changed;
    struct {
      uint64_t address, size;
    } chunk_added;
    struct {
      uint64_t handle, serial;
      uint64_t size;  // of the file in fd
    } image_loaded, track_variables;
    struct {
      uint64_t barrier_id;
      bool is_checkpoint_current;
    } barrier_declined;
    struct {
      uint64_t barrier_id;
      uint64_t pause_ns;  // how long it blocked the streams; 0 if a fault prevented the measurement
    } barrier_timed;
    struct {
      bool is_urgent;  // it is over half of its limit
    } journal_high_water;
    struct {
      bool has_succeeded;
      char reason[REASON_BYTES];
    } command_result;
    struct {
      uint64_t duration_ns;
      bool is_aborting;
    } stalled;
    struct {
      bool is_dead;
      char reason[REASON_BYTES];  // why `probe_count` will not grow, or empty
    } probe_result;
    struct {
      char error[REASON_BYTES];
      char call[NAME_BYTES];  // the call that returned it
      bool is_injected;
    } fault;
    struct recovery_report {
      uint64_t replayed_count;
      uint64_t phases_ns[PHASE_COUNT];
    } recovered, resumed;
    struct {
      char reason[REASON_BYTES];
      char kernel[NAME_BYTES];  // the kernel that faulted, or empty
    } refused;
    struct hook_report hooked;
    struct {
      bool is_step_retry;
      char reason[REASON_BYTES];  // why step retry is unsupported, or empty
    } level_changed;
    struct {
      uint64_t duration_ns, request_count, damaged_block_count;
    } retried;

    struct {
      uint64_t barrier_id;
      uint64_t round_id;  // of its NCCL job, or 0
    } insert_barrier;
    struct {
      bool loses_memory;
    } inject;
    struct {
      int32_t device;  // the GPU to move to, or NO_DEVICE
    } resume;
  };
};

struct address_range {
  uint64_t address;
  uint64_t size;
};

// Barrier n uses slot n % BARRIER_SLOTS. Each of the first three words is set to n.
struct barrier_slot {
  _Atomic uint32_t arrived;    // all work before the barrier has finished
  _Atomic uint32_t released;   // work after it may start
  _Atomic uint32_t abandoned;  // set before a release that did not wait for the scan
  _Atomic uint32_t progress;   // incremented by the engine during a long pause
};

// From the supervisor to an engine that is copying pages while the program runs.
enum drain_mode { THROTTLED, URGENT, CANCEL };

struct journal_status {
  // Written by the supervisor.
  _Atomic uint64_t limit_bytes;
  _Atomic bool waits_in_gap, waits_for_space;  // see record/backpressure.h
  _Atomic bool is_log_full;                    // no baseline can be saved
  // Written by the shim.
  _Atomic bool has_hole;  // since the last checkpoint
  _Atomic uint64_t resident_bytes;
  _Atomic uint64_t gap_time_ns;  // when work last opened or prolonged a gap
};

// What protection has cost the program, apart from checkpoints.
struct protection_costs {
  _Atomic uint64_t wait_ns;         // for checkpoints
  _Atomic uint64_t copy_ns;         // copying large transfers to the journal
  _Atomic uint64_t argument_bytes;  // in snapshots of large pinned arguments
};

struct shared_page {
  struct barrier_slot slots[BARRIER_SLOTS];
  uint32_t ended_pause_count;
  uint32_t probe_count;
  _Atomic uint32_t markers[MARKER_SLOTS];  // this and the next are for record/abort_kernels.c
  _Atomic uint64_t aborted_instance;
  uint32_t drain_mode;
  bool is_page_table_exported;  // compaction would invalidate it; it outlasts an engine
  struct journal_status journal;
  struct protection_costs costs;
  _Atomic uint32_t passed_host_waits[HOST_WAIT_SLOTS];  // for record/host_waits.c
};
