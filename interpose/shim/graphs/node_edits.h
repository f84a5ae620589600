// Records the nodes that the program adds to a graph, changes or lists.
#pragma once

#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"

CUresult record_node(struct instance *instance, CUgraphNode virtual_handle, CUgraph graph,
                     const CUgraphNode *dependencies, size_t count,
                     const CUDA_KERNEL_NODE_PARAMS *kernel);
CUresult record_node_parameters(struct instance *instance, CUgraphExec executable,
                                CUgraphNode virtual_handle, const CUDA_KERNEL_NODE_PARAMS *kernel);
CUresult record_listed_nodes(struct instance *instance, CUgraph virtual_handle, CUgraphNode *nodes,
                             size_t count);
