#include "record/launch.h"

#include <string.h>

#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/stream.h"
#include "memory/pinned.h"
#include "objects/functions.h"
#include "record/abort_kernels.h"
#include "record/host_memory.h"
#include "record/pinned_arguments.h"
#include "record/pinned_search.h"
#include "record/pointer_tables.h"

static bool is_replayable(const CUlaunchAttribute *attribute) {
  return attribute->id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_EVENT &&
         attribute->id != CU_LAUNCH_ATTRIBUTE_LAUNCH_COMPLETION_EVENT &&
         attribute->id != CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE;
}

// Not inlined, since `search` would enlarge the stack frame of every launch.
static __attribute__((noinline)) CUresult record_pinned_arguments(struct instance *instance,
                                                                  struct stream *stream,
                                                                  struct entry *entry) {
  struct pinned_search search;
  search_launch(entry, &search);
  CUresult result =
      snapshot_arguments_before_launch(instance, stream, &search, &entry->launch.pinned_arguments);
  if (is_sticky_error(result)) return result;
  if (entry->launch.pinned_arguments || !search.found.count) return CUDA_SUCCESS;
  flag_possible_pinned_use();
  return track_launch_start(instance, stream, entry);
}

// Called before the launch, since snapshots of pinned arguments must be enqueued ahead of it.
CUresult record_launch(struct instance *instance, struct stream *stream, CUfunction *launch_handle,
                       const CUlaunchConfig *config, void **parameters, void **extra,
                       struct entry **created_entry) {
  CUfunction virtual_handle = *launch_handle;
  if (!is_protecting() || !virtual_handle || !config) return CUDA_SUCCESS;
  struct function *function = find_function(virtual_handle);
  if (!function) TRY(adopt_function(instance, virtual_handle, &function));
  if (!function) return disable_protection("the program launches code from an untracked module");
  if (!function->is_described) {
    CUresult result = describe_function(instance, function);
    if (is_sticky_error(result)) return result;
    if (result) return disable_protection("the driver does not report a kernel's parameter layout");
    // This kernel is from an untracked NCCL, so its peers would not take part in a replay.
    if (strstr(function->symbol, "ncclDevKernel") || strstr(function->symbol, "ncclKernel"))
      return disable_protection("the program's NCCL is too old, built in, or its second");
  }
  for (unsigned i = 0; i < config->numAttrs; i++)
    if (!is_replayable(&config->attrs[i])) return disable_protection("a launch signals an event");

  // Given a CUkernel, the driver looks up its CUfunction at each launch, which costs more than
  // recording does. A graph's node must keep the handle that the program passed.
  if (function->loaded && thread.context_depth && !stream->recording)
    *launch_handle = function->loaded;
  count_parameter_entries(stream, function->parameter_bytes);

  // Set even in a gap, since `save_variables` also reads `needed_until`.
  uint64_t needed_until = stream->recording ? UINT64_MAX : last_barrier_id + 1;
  for (struct object *used = &function->object; used && used->needed_until < needed_until;
       used = used->parent)
    used->needed_until = needed_until;

  size_t attribute_bytes = config->numAttrs * sizeof *config->attrs;
  struct entry *entry = *created_entry =
      append_entry(stream, LAUNCH, attribute_bytes + function->parameter_bytes);
  if (!entry) return CUDA_SUCCESS;
  entry->launch =
      (__typeof__(entry->launch)){virtual_handle,
                                  {config->gridDimX, config->gridDimY, config->gridDimZ},
                                  {config->blockDimX, config->blockDimY, config->blockDimZ},
                                  config->sharedMemBytes,
                                  config->numAttrs,
                                  NULL};
  if (attribute_bytes) memcpy(entry->data, config->attrs, attribute_bytes);
  char *bytes = entry->data + attribute_bytes;
  pack_parameters(function, bytes, parameters, extra);
  bool uses_pinned_memory = has_pinned_address(bytes, function->parameter_bytes);
  if (!uses_pinned_memory && !pointer_table_count) return CUDA_SUCCESS;
  if (!stream->recording) return record_pinned_arguments(instance, stream, entry);
  stream->recording->uses_pinned_memory |= uses_pinned_memory;
  return CUDA_SUCCESS;
}

// If the launch succeeded, its entry stays in the journal even if the later snapshot fails.
CUresult finish_launch(struct instance *instance, struct stream *stream, struct entry *entry,
                       CUresult result) {
  if (entry && result) cancel_entry(stream, entry);
  if (!entry || result) return result;
  if (entry->progress) track_launch_end(instance, stream, entry);
  if (entry->launch.pinned_arguments)
    snapshot_arguments_after_launch(instance, stream, entry->launch.pinned_arguments);
  return CUDA_SUCCESS;
}
