// The object for a graph or an executable.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "journal/recording.h"

struct node;
struct pinned_search;

// The driver orders the launches of one executable, even across streams. `event` extends that order
// to the snapshots around each launch.
struct launch_order {
  struct instance *instance;  // that owns `event`, or NULL
  CUevent event;
  uint64_t stream_serial;  // of the last launch
};

struct graph {
  struct object object;
  struct recording *recording;
  uint64_t flags;                       // of an executable
  CUgraph source;                       // of an executable that was built by node
  bool is_instantiated;                 // if so, adding a node is unsupported
  unsigned transfer_count;              // of an executable: its UPLOAD and DOWNLOAD entries
  bool needs_stepping;                  // see `entry.graph`
  struct launch_order launch_order;     // used only by launches that take snapshots
  struct pinned_search *pinned_search;  // cached for an executable, or NULL
  struct node *nodes;                   // those that the program holds
  size_t listed_node_count;   // of a captured graph, once the program has listed its nodes
  CUgraphNode *driver_nodes;  // in the instance that last created it
};
