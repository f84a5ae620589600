#include "graphs/nodes.h"

#include <stdlib.h>

#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "graphs/graph_object.h"
#include "journal/entry.h"
#include "journal/recording.h"
#include "objects/functions.h"
#include "record/submit.h"

static CUresult create_node(struct instance *instance, struct object *object,
                            void **driver_handle) {
  (void)instance;
  struct node *node = (struct node *)object;
  *driver_handle =
      node->graph->recording->entries.size ? node->graph->driver_nodes[node->index] : NULL;
  return CUDA_SUCCESS;
}

const struct object_kind node_kind = {.create = create_node};

CUresult recreate_node_list(struct instance *instance, struct graph *graph, CUgraph driver_handle) {
  if (!graph->listed_node_count || !graph->recording->entries.size) return CUDA_SUCCESS;
  size_t count = graph->listed_node_count + 1;
  CUgraphNode *nodes = reallocarray(graph->driver_nodes, count, sizeof *nodes);
  if (!nodes) return CUDA_ERROR_OUT_OF_MEMORY;
  TRY(instance->driver.cuGraphGetNodes(driver_handle, graph->driver_nodes = nodes, &count));
  return count == graph->listed_node_count ? CUDA_SUCCESS : CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
}

void remove_nodes(struct graph *graph) {
  for (struct node *node = graph->nodes, *next; node; node = next) {
    next = node->next;
    remove_object(&node->object);
  }
  free(graph->driver_nodes);
}

// Adds the kernel as a node of `graph`, or with `executable` sets an existing node's parameters.
static CUresult set_kernel_node(struct instance *instance, const struct entry *entry,
                                CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
                                size_t count, CUgraphExec executable) {
  const struct function *function = find_function(entry->launch.function);
  if (!function) return CUDA_ERROR_NOT_FOUND;
  CUdeviceptr words[function->parameter_bytes / sizeof(CUdeviceptr) + 1];
  void *parameters[function->parameter_count + 1],
      *driver_handle = function->object.driver_handles[instance->slot];
  unpack_launch(instance, entry, function, NULL, words, parameters);
  const unsigned *grid = entry->launch.grid, *block = entry->launch.block;
  bool is_library_kernel = is_kernel(function);
  CUDA_KERNEL_NODE_PARAMS node_parameters = {is_library_kernel ? NULL : driver_handle,
                                             grid[0],
                                             grid[1],
                                             grid[2],
                                             block[0],
                                             block[1],
                                             block[2],
                                             entry->launch.shared_memory,
                                             parameters,
                                             NULL,
                                             is_library_kernel ? driver_handle : NULL,
                                             is_library_kernel ? instance->context : NULL};
  return executable ? instance->driver.cuGraphExecKernelNodeSetParams_v2(executable, *node,
                                                                         &node_parameters)
                    : instance->driver.cuGraphAddKernelNode_v2(node, graph, dependencies, count,
                                                               &node_parameters);
}

static const struct entry *get_node_launch(const struct recording *recording,
                                           const struct entry *node) {
  const struct entry *next = (const struct entry *)((const char *)node + node->size);
  bool exists = (const char *)next < recording->entries.bytes + recording->entries.size;
  return exists && next->kind == LAUNCH ? next : NULL;
}

CUresult recreate_node_graph(struct instance *instance, const struct recording *recording,
                             CUgraph *graph, CUgraphNode **created_nodes) {
  CUgraphNode *nodes = reallocarray(*created_nodes, recording->node_count + 1, sizeof *nodes),
              *node = nodes;
  if (!nodes) return CUDA_ERROR_OUT_OF_MEMORY;
  *created_nodes = nodes;
  TRY(instance->driver.cuGraphCreate(graph, 0));
  FOR_EACH_ENTRY(entry, &recording->entries) {
    if (entry->kind != NODE) continue;
    size_t count = entry->dependency_count;
    CUgraphNode dependencies[count + 1];
    for (size_t i = 0; i < count; i++) dependencies[i] = nodes[((uint32_t *)entry->data)[i]];
    const struct entry *launch = get_node_launch(recording, entry);
    TRY(launch ? set_kernel_node(instance, launch, node++, *graph, dependencies, count, NULL)
               : instance->driver.cuGraphAddEmptyNode(node++, *graph, dependencies, count));
  }
  return CUDA_SUCCESS;
}

// Gives an executable the parameters of its own recording, through its source graph's nodes.
CUresult configure_nodes(struct instance *instance, const struct recording *recording,
                         CUgraphExec executable, CUgraphNode *node) {
  FOR_EACH_ENTRY(entry, &recording->entries) {
    if (entry->kind != NODE) continue;
    const struct entry *launch = get_node_launch(recording, entry);
    if (launch) TRY(set_kernel_node(instance, launch, node, NULL, NULL, 0, executable));
    node++;
  }
  return CUDA_SUCCESS;
}
