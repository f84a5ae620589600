#include "recovery/module_unload.h"

#include "core/handle_table.h"
#include "core/state.h"
#include "graphs/graph.h"
#include "graphs/graph_object.h"
#include "journal/entry.h"
#include "journal/recording.h"
#include "objects/functions.h"
#include "objects/modules.h"
#include "recovery/standby.h"

static bool has_unloaded_kernel(const struct recording *recording) {
  FOR_EACH_ENTRY(entry, &recording->entries)
    if (entry->kind == LAUNCH && !find_function(entry->launch.function)) return true;
  return false;
}

// A graph whose kernels are unloaded can only be destroyed, so its recording is emptied.
CUresult record_module_unload(void *module) {
  struct object *unloaded = find_module(module);
  bool is_used_by_graphs = unloaded && unloaded->needed_until == UINT64_MAX;
  if (!is_used_by_graphs) return remove_handle(module);
  const char *failure_reason = pause_standby_thread();  // it may be building one of these graphs
  if (failure_reason) return disable_protection(failure_reason), remove_handle(module);
  remove_handle(module);
  FOR_EACH_OBJECT(object) {
    if (object->kind->release != release_graph) continue;
    struct recording *recording = ((struct graph *)object)->recording;
    if (!has_unloaded_kernel(recording)) continue;
    recording->entries.size = recording->is_built_by_node = false;
    recording->stream_count = 1;
  }
  resume_standby_thread();
  return CUDA_SUCCESS;
}
