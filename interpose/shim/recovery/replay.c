#include "recovery/replay.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "core/collective_ops.h"
#include "core/errors.h"
#include "core/instance.h"
#include "graphs/graph.h"
#include "ipc/supervisor_client.h"
#include "journal/busy_clock.h"
#include "journal/callback_order.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "memory/pinned.h"
#include "objects/functions.h"
#include "objects/variables.h"
#include "objects/vmm.h"
#include "record/captured_copies.h"
#include "record/hang_detection.h"
#include "record/host_callbacks.h"
#include "record/host_memory.h"
#include "record/memory_operations.h"
#include "record/pointer_tables.h"
#include "record/staging.h"
#include "record/submit.h"
#include "recovery/address_tables.h"

// Waiting this often keeps a launch from blocking on a full queue, where the deadline is not
// checked.
enum { ENTRIES_PER_WAIT = 256 };

// A rank that was ahead replays operations that its peers have not reached yet.
#define PEER_TIMEOUT_NS (60 * SECOND)

struct replay {
  struct instance *instance;
  struct replay_result *replay_result;
  uint64_t deadline_ns;
  bool is_single_stepping;
  const struct staging *staging;  // while a launch with pinned arguments runs
};

static CUresult wait_for_stream_and_callback(struct replay *replay,
                                             const struct host_callback *callback) {
  for (;; sched_yield()) {
    CUresult result = replay->instance->driver.cuStreamQuery(replay->instance->stream);
    if (!result && callback && !is_callback_done(callback)) result = CUDA_ERROR_NOT_READY;
    if (result != CUDA_ERROR_NOT_READY) return result;
    if (get_time_ns() < replay->deadline_ns) continue;
    abort_hung_work(replay->instance);
    replay->replay_result->has_hung = true;
    replay->replay_result->refusal_reason = "the replay does not finish";
    return CUDA_ERROR_TIMEOUT;
  }
}

static CUresult wait_for_stream(struct replay *replay) {
  return wait_for_stream_and_callback(replay, NULL);
}

static CUresult apply_mapping_change(struct instance *instance, const struct entry *entry,
                                     bool is_undo) {
  bool should_map = (entry->kind == MAP) != is_undo;
  return should_map ? recreate_mapping(instance, entry->range)
                    : instance->driver.cuMemUnmap(entry->range.address, entry->range.size);
}

// A new instance has the program's current mappings. This undoes the journal's MAP and UNMAP
// entries, newest first.
static CUresult rewind_mappings(struct instance *instance) {
  size_t count = 0;
  FOR_EACH_ENTRY(entry, &journal) count += entry->kind == MAP || entry->kind == UNMAP;
  const struct entry **changes = calloc(count + 1, sizeof *changes), **next = changes;
  if (!changes) return CUDA_ERROR_OUT_OF_MEMORY;
  FOR_EACH_ENTRY(entry, &journal)
    if (entry->kind == MAP || entry->kind == UNMAP) *next++ = entry;
  CUresult result = CUDA_SUCCESS;
  while (!result && next > changes) result = apply_mapping_change(instance, *--next, true);
  free(changes);
  return result;
}

// If `snapshot->done` is not set, the copy has not run, so the program's buffer is still valid.
static CUresult replay_upload(struct replay *replay, const struct entry *entry) {
  struct instance *instance = replay->instance;
  struct snapshot *snapshot = entry->copy.snapshot;
  if (snapshot && !snapshot->done) {
    memcpy(snapshot->bytes, (void *)entry->copy.source, entry->copy.size);
    snapshot->done = true;
  }
  const void *bytes = snapshot ? snapshot->bytes : entry->data;
  return instance->driver.cuMemcpyHtoDAsync_v2(translate_address(instance, entry->copy.destination),
                                               bytes, entry->copy.size, instance->stream);
}

static CUresult refuse_replay(struct replay *replay, const char *reason) {
  replay->replay_result->refusal_reason = reason;
  return CUDA_ERROR_ILLEGAL_STATE;
}

static CUresult report_mismatch(struct replay *replay) {
  return refuse_replay(replay,
                       "the replay's output differs from what the program has already seen");
}

static CUresult read_device_bytes(struct replay *replay, void *bytes, CUdeviceptr source,
                                  size_t size) {
  struct instance *instance = replay->instance;
  TRY(wait_for_stream(replay));
  TRY(instance->driver.cuMemcpyDtoHAsync_v2(bytes, translate_address(instance, source), size,
                                            instance->stream));
  return wait_for_stream(replay);
}

static CUresult replay_download(struct replay *replay, const struct entry *entry) {
  struct snapshot *snapshot = entry->copy.snapshot;
  size_t size = entry->copy.size;
  if (snapshot && !snapshot->done) {
    TRY(read_device_bytes(replay, snapshot->bytes, entry->copy.source, size));
    memcpy((void *)entry->copy.destination, snapshot->bytes, size);
    snapshot->done = true;
    return CUDA_SUCCESS;
  }
  char *replayed_bytes = malloc(size);
  CUresult result = replayed_bytes
                        ? read_device_bytes(replay, replayed_bytes, entry->copy.source, size)
                        : CUDA_ERROR_OUT_OF_MEMORY;
  if (!result && memcmp(replayed_bytes, snapshot ? snapshot->bytes : entry->data, size))
    result = report_mismatch(replay);
  free(replayed_bytes);
  return result;
}

static CUresult replay_memory_operation(struct replay *replay, const struct entry *entry,
                                        const memory_operation *operation) {
  if (is_wait_operation(operation)) {
    uint64_t word = 0;
    TRY(read_device_bytes(replay, &word, operation->waitValue.address,
                          get_operand_size(operation)));
    return is_wait_satisfied(operation, word)
               ? CUDA_SUCCESS
               : refuse_replay(replay,
                               "a stream waits for a word that later work writes; submit the write "
                               "before the wait");
  }
  if (!is_host_write(operation))
    return submit_memory_operations(replay->instance, operation, 1, replay->instance->stream);
  TRY(wait_for_stream(replay));
  return replay_host_write(entry, operation)
             ? CUDA_SUCCESS
             : refuse_replay(replay, "the fault interrupted a stream's write to pinned memory");
}

static CUresult replay_memory_operations(struct replay *replay, const struct entry *entry) {
  for (unsigned i = 0; i < entry->memory_operations.count; i++)
    TRY(replay_memory_operation(replay, entry, (const memory_operation *)entry->data + i));
  if (entry->memory_operations.host_writes) entry->memory_operations.host_writes->done = true;
  return CUDA_SUCCESS;
}

static CUresult replay_entries(struct replay *replay, const struct entries *entries,
                               struct snapshot *const *snapshots);

static CUresult replay_graph(struct replay *replay, const struct entry *entry) {
  CUgraphExec executable =
      replay->is_single_stepping || replay->staging || entry->graph.needs_stepping
          ? NULL
          : get_entry_executable(replay->instance, entry);
  return executable ? replay->instance->driver.cuGraphLaunch(executable, replay->instance->stream)
                    : replay_entries(replay, &entry->graph.recording->entries,
                                     (struct snapshot *const *)entry->data);
}

// `entry` is a LAUNCH or a GRAPH.
static CUresult replay_launch(struct replay *replay, const struct entry *entry) {
  return entry->kind == GRAPH ? replay_graph(replay, entry)
                              : submit_launch(replay->instance, entry, replay->staging,
                                              replay->instance->stream, false);
}

// Under HMM, a pinned address that is left in the table would not fault.
static CUresult redirect_table(struct replay *replay, struct device_range table, bool is_undo) {
  static uintptr_t words[MAX_POINTER_TABLE_BYTES / sizeof(uintptr_t)];
  size_t count = table.size / sizeof *words;
  TRY(read_device_bytes(replay, words, table.address, table.size));
  redirect_addresses(replay->staging, words, count, is_undo);
  if (!is_undo && has_pinned_address(words, table.size))
    return refuse_replay(
        replay, "a kernel has changed a table of pinned addresses; upload the table from the host");
  return replay->instance->driver.cuMemcpyHtoDAsync_v2(table.address, words, table.size,
                                                       replay->instance->stream);
}

static CUresult run_on_staging(struct replay *replay, const struct entry *entry) {
  const struct pinned_arguments *pinned_arguments = replay->staging->pinned_arguments;
  for (unsigned i = 0; i < pinned_arguments->table_count; i++)
    TRY(redirect_table(replay, pinned_arguments->tables[i], false));
  TRY(replay_launch(replay, entry));
  for (unsigned i = 0; i < pinned_arguments->table_count; i++)
    TRY(redirect_table(replay, pinned_arguments->tables[i], true));
  TRY(wait_for_stream(replay));
  return verify_staging(replay->staging) ? CUDA_SUCCESS : report_mismatch(replay);
}

static CUresult replay_staged_launch(struct replay *replay, const struct entry *entry,
                                     const struct pinned_arguments *pinned_arguments) {
  const struct driver *driver = &replay->instance->driver;
  struct staging staging;
  TRY(wait_for_stream(replay));
  if (!create_staging(&staging, pinned_arguments)) return CUDA_ERROR_OUT_OF_MEMORY;
  replay->staging = &staging;
  CUresult result =
      driver->cuMemHostRegister_v2(staging.start, staging.size, CU_MEMHOSTREGISTER_DEVICEMAP)
          ?: run_on_staging(replay, entry);
  replay->staging = NULL;
  if (replay->replay_result->has_hung) return result;  // unregistering would wait for the kernel
  driver->cuMemHostUnregister(staging.start);
  release_staging(&staging);
  return result;
}

static CUresult replay_entry(struct replay *replay, const struct entry *entry) {
  struct instance *instance = replay->instance;
  if (entry->kind == LAUNCH && replay->is_single_stepping)
    TRY(relocate_launch_tables(instance, entry, &replay->replay_result->has_relocated));
  if (entry->kind == LAUNCH && entry->launch.pinned_arguments)
    return replay_staged_launch(replay, entry, entry->launch.pinned_arguments);
  if (entry->kind == GRAPH && entry->graph.pinned_arguments)
    return replay_staged_launch(replay, entry, entry->graph.pinned_arguments);
  switch (entry->kind) {
    case LAUNCH:
    case GRAPH: return replay_launch(replay, entry);
    case UPLOAD: return replay_upload(replay, entry);
    case DOWNLOAD: return replay_download(replay, entry);
    case MEMORY_OPERATIONS: return replay_memory_operations(replay, entry);
    case CALLBACK:
      return replay_host_callback(instance, entry->callback)
                 ?: wait_for_stream_and_callback(replay, entry->callback);
    case MAP:
    case UNMAP: return wait_for_stream(replay) ?: apply_mapping_change(instance, entry, false);
    default: return submit_entry(instance, entry, instance->stream, false);
  }
}

static CUresult replay_captured_transfer(struct replay *replay, const struct entry *entry,
                                         struct snapshot *snapshot) {
  struct entry transfer = *entry;
  transfer.copy.snapshot = snapshot;
  return replay_entry(replay, &transfer);
}

// For a graph's entries, `snapshots` has those of the launch's transfers. Otherwise it is NULL.
static CUresult replay_entries(struct replay *replay, const struct entries *entries,
                               struct snapshot *const *snapshots) {
  FOR_EACH_ENTRY(entry, entries) {
    if (replay->is_single_stepping) replay->replay_result->failed_entry = entry;
    TRY(snapshots && is_transfer(entry) ? replay_captured_transfer(replay, entry, *snapshots++)
                                        : replay_entry(replay, entry));
    if (++replay->replay_result->replayed_count % ENTRIES_PER_WAIT == 0 ||
        replay->is_single_stepping)
      TRY(wait_for_stream(replay));
  }
  return wait_for_stream(replay);
}

// If `is_single_stepping`, it waits after each entry, also within graphs, and sets `failed_entry`.
CUresult replay_journal(struct instance *instance, bool is_single_stepping,
                        struct replay_result *replay_result) {
  uint64_t start_ns = get_time_ns(),
           busy_ns = journal.size ? get_busy_time_ns() - journal_start_ns : 0;
  uint64_t timeout_ns = 10 * SECOND + 4 * busy_ns;
  if (collective_ops.is_rank()) timeout_ns += PEER_TIMEOUT_NS;
  if (shim_config->hang_timeout_ns) timeout_ns = busy_ns + shim_config->hang_timeout_ns;
  if ((replay_result->refusal_reason = check_host_memory(instance)))
    return CUDA_ERROR_ILLEGAL_STATE;
  TRY(rewind_mappings(instance));
  TRY(restore_variables(instance));
  TRY(relocate_restored_tables(instance, is_single_stepping, &replay_result->has_relocated));
  return replay_entries(
      &(struct replay){instance, replay_result, start_ns + timeout_ns, is_single_stepping, NULL},
      &journal, NULL);
}

const char *get_entry_symbol(const struct entry *entry) {
  return entry && entry->kind == LAUNCH ? find_function(entry->launch.function)->symbol : "";
}
