// Recreates graphs of kernels that the program built node by node. The recording has a NODE entry
// for each node, followed by its launch. Dependencies refer only to earlier nodes, so the entries
// are in topological order.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "graphs/graph_object.h"
#include "journal/recording.h"

struct node {
  struct object object;
  struct graph *graph;
  uint32_t index;
  size_t offset;  // of its launch in the recording
  struct node *next;
};

extern const struct object_kind node_kind;

CUresult recreate_node_list(struct instance *instance, struct graph *graph, CUgraph driver_handle);
void remove_nodes(struct graph *graph);
CUresult recreate_node_graph(struct instance *instance, const struct recording *recording,
                             CUgraph *graph, CUgraphNode **created_nodes);
CUresult configure_nodes(struct instance *instance, const struct recording *recording,
                         CUgraphExec executable, CUgraphNode *node);
