#include "record/host_memory.h"

#include <errno.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/macros.h"
#include "core/address_space.h"
#include "core/device.h"
#include "core/errors.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"
#include "objects/functions.h"
#include "objects/variables.h"
#include "record/staging.h"

// Linux maps nothing below this range. A size that happens to equal a mapped address, as in a
// non-PIE program's heap, refuses a recovery.
#define MIN_HOST_ADDRESS ((uintptr_t)64 * KIB)
#define MAX_HOST_ADDRESS ((uintptr_t)1 << 48)

// The stream sets the first word of the snapshot's bytes before the launch, and `done` after it.
static _Atomic uint32_t *get_started_flag(struct snapshot *progress) {
  return (_Atomic uint32_t *)progress->bytes;
}

static CUresult enqueue_flag_write(struct instance *instance, struct stream *stream,
                                   _Atomic uint32_t *flag) {
  CUresult result = instance->driver.cuStreamWriteValue32_v2(
      stream->object.driver_handles[instance->slot], (CUdeviceptr)flag, true, 0);
  if (is_sticky_error(result)) return result;
  if (result) open_gap(PINNED_USE_REASON);
  return CUDA_SUCCESS;
}

// For a launch whose parameters point into pinned memory that is not in its `pinned_arguments`.
CUresult track_launch_start(struct instance *instance, struct stream *stream, struct entry *entry) {
  if (!(entry->progress = allocate_snapshot(sizeof(uint32_t))))
    return open_gap(PINNED_USE_REASON), CUDA_SUCCESS;
  _Atomic uint32_t *started = get_started_flag(entry->progress);
  *started = false;
  return enqueue_flag_write(instance, stream, started);
}

// The launch has been submitted, so a sticky error is left for the program's next call.
void track_launch_end(struct instance *instance, struct stream *stream, const struct entry *entry) {
  enqueue_flag_write(instance, stream, &entry->progress->done);
}

// If the kernel refuses the system call, the address counts as readable.
static bool is_readable(uintptr_t address) {
  struct iovec local = {&(char){0}, 1}, remote = {(void *)address, 1};
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1 || errno != EFAULT;
}

// Only a parameter of a pointer's size is examined. In a larger one, an address cannot be
// distinguished from padding, which in PyTorch's structs holds stale stack and heap addresses.
static bool has_pageable_parameter(struct instance *instance, const struct entry *entry,
                                   const struct pinned_arguments *pinned_arguments) {
  const struct function *function = find_function(entry->launch.function);
  for (uint32_t i = 0; function && i < function->parameter_count; i++) {
    uintptr_t address;
    if (function->parameters[i].size != sizeof address) continue;
    memcpy(&address, get_launch_parameters(entry) + function->parameters[i].offset, sizeof address);
    if (address < MIN_HOST_ADDRESS || address >= MAX_HOST_ADDRESS || is_in_arena(address)) continue;
    bool is_translated = is_in_pinned_arguments(pinned_arguments, address) ||
                         translate_address(instance, address) != address;
    if (!is_translated && is_readable(address)) return true;
  }
  return false;
}

// Without HMM or ATS, a kernel that uses pageable memory faults, on replay too. For a graph's
// entries, `graph_arguments` are those of its launch, if it has any.
static bool uses_pageable_memory(struct instance *instance, const struct entries *entries,
                                 const struct pinned_arguments *graph_arguments) {
  FOR_EACH_ENTRY(entry, entries) {
    if (entry->kind == LAUNCH &&
        has_pageable_parameter(instance, entry, entry->launch.pinned_arguments ?: graph_arguments))
      return true;
    if (entry->kind == GRAPH && uses_pageable_memory(instance, &entry->graph.recording->entries,
                                                     entry->graph.pinned_arguments))
      return true;
  }
  return false;
}

// Returns why the journal must not be replayed, or NULL.
const char *check_host_memory(struct instance *instance) {
  if (primary_context.has_pageable_access && uses_pageable_memory(instance, &journal, NULL))
    return "a kernel has a parameter that points into pageable host memory";
  FOR_EACH_ENTRY(entry, &journal) {
    if (entry->progress && *get_started_flag(entry->progress) && !entry->progress->done)
      return "the fault interrupted a kernel that may have overwritten pinned host memory";
  }
  return NULL;
}
