#include "graphs/node_edits.h"

#include <stdlib.h>
#include <string.h>

#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "graphs/graph.h"
#include "graphs/graph_object.h"
#include "graphs/nodes.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "objects/pass.gen.h"
#include "record/launch.h"
#include "record/pinned_search.h"

static CUresult report_unsupported_edit(void) {
  return disable_protection("the program edits a graph in a way that cannot be replayed");
}

// Copy-on-write: executables and the journal may share `graph->recording`.
static struct recording *get_writable_recording(struct graph *graph) {
  struct recording *original = graph->recording, *copy;
  if (original->reference_count == 1 && original->needed_until <= committed_barrier_id)
    return original;
  char *bytes = malloc(original->entries.size + 1);
  if (!bytes || !(copy = malloc(sizeof *copy))) return free(bytes), NULL;
  *copy = *original;
  copy->entries.bytes = memcpy(bytes, original->entries.bytes, copy->capacity = copy->entries.size);
  copy->reference_count = 1;
  copy->needed_until = 0;
  release_recording(original);
  return graph->recording = copy;
}

static CUresult record_node_launch(struct instance *instance, struct recording *recording,
                                   const CUDA_KERNEL_NODE_PARAMS *kernel) {
  CUlaunchConfig config = {kernel->gridDimX,
                           kernel->gridDimY,
                           kernel->gridDimZ,
                           kernel->blockDimX,
                           kernel->blockDimY,
                           kernel->blockDimZ,
                           kernel->sharedMemBytes,
                           NULL,
                           NULL,
                           0};
  return record_launch(instance, &(struct stream){.recording = recording},
                       &(CUfunction){kernel->func ?: (CUfunction)kernel->kern}, &config,
                       kernel->kernelParams, kernel->extra, &(struct entry *){NULL});
}

// If `kernel` is NULL, the node is empty.
CUresult record_node(struct instance *instance, CUgraphNode virtual_handle, CUgraph graph_handle,
                     const CUgraphNode *dependencies, size_t count,
                     const CUDA_KERNEL_NODE_PARAMS *kernel) {
  struct graph *graph = is_protecting() ? find_graph(graph_handle) : NULL;
  struct recording *recording =
      graph && graph->recording->is_built_by_node && !graph->is_instantiated
          ? get_writable_recording(graph)
          : NULL;
  if (!recording) return report_unsupported_edit();
  size_t previous_size = recording->entries.size;
  struct entry *entry =
      append_entry(&(struct stream){.recording = recording}, NODE, count * sizeof(uint32_t));
  if (!entry) return CUDA_SUCCESS;
  entry->dependency_count = count;
  for (size_t i = 0; i < count; i++) {
    struct node *earlier = find_object(dependencies[i], &node_kind);
    if (!earlier) return report_unsupported_edit();
    ((uint32_t *)entry->data)[i] = earlier->index;
  }
  size_t offset = recording->entries.size;
  CUresult result = kernel ? record_node_launch(instance, recording, kernel) : CUDA_SUCCESS;
  struct node *node = result ? NULL : allocate_object(&node_kind, sizeof *node);
  if (!node) return recording->entries.size = previous_size, result;
  *node = (struct node){node->object, graph, recording->node_count++, offset, graph->nodes};
  graph->nodes = node;
  add_object(instance, &node->object, virtual_handle);
  return CUDA_SUCCESS;
}

// Changes the node in `executable`, or in the node's own graph if that is NULL.
CUresult record_node_parameters(struct instance *instance, CUgraphExec executable,
                                CUgraphNode virtual_handle, const CUDA_KERNEL_NODE_PARAMS *kernel) {
  struct node *node = is_protecting() ? find_object(virtual_handle, &node_kind) : NULL;
  struct graph *graph = !node ? NULL : executable ? find_executable(executable) : node->graph;
  bool has_same_nodes = graph && graph->recording->is_built_by_node &&
                        graph->recording->id == node->graph->recording->id;
  struct recording *recording = has_same_nodes ? get_writable_recording(graph) : NULL,
                   updated = {0};
  if (!recording) return report_unsupported_edit();
  CUresult result = record_node_launch(instance, &updated, kernel);
  struct entry *old = (struct entry *)(recording->entries.bytes + node->offset);
  if (!result && updated.entries.size == old->size) memcpy(old, updated.entries.bytes, old->size);
  if (!result && updated.entries.size != old->size) report_unsupported_edit();
  recording->uses_pinned_memory |= updated.uses_pinned_memory;
  if (graph->pinned_search) graph->pinned_search->generation = 0;
  free(updated.entries.bytes);
  return result;
}

// A captured graph's nodes can be read but not edited. Each is identified by its index in `nodes`.
CUresult record_listed_nodes(struct instance *instance, CUgraph virtual_handle, CUgraphNode *nodes,
                             size_t count) {
  for (size_t i = 0; nodes && i < count; i++) nodes[i] = TO_VIRTUAL_HANDLE(nodes[i]);
  if (!nodes || !is_protecting()) return CUDA_SUCCESS;
  struct graph *graph = find_graph(virtual_handle);
  if (!graph) return report_unsupported_edit();
  if (graph->recording->is_built_by_node) return CUDA_SUCCESS;
  TRY(pass_cuGraphGetNodes(instance, virtual_handle, NULL, &graph->listed_node_count));
  for (size_t i = 0; i < count; i++) {
    struct node *node =
        find_object(nodes[i], &node_kind) ? NULL : allocate_object(&node_kind, sizeof *node);
    if (!node) continue;
    *node = (struct node){node->object, graph, i, 0, graph->nodes};
    graph->nodes = node;
    add_object(instance, &node->object, nodes[i]);
  }
  return CUDA_SUCCESS;
}
