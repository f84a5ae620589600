// User objects. The driver counts their references, in a separate object for each instance. Only
// that of the active instance runs the program's destructor, so it runs once, and not when a dead
// instance is shut down. All functions are called under the big lock.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/recording.h"

CUresult create_user_object(struct instance *instance, CUuserObject *virtual_handle, void *data,
                            CUhostFn destroy, unsigned reference_count, unsigned flags);
CUresult change_program_references(struct instance *instance, CUuserObject virtual_handle,
                                   unsigned count, bool is_release);

struct graph_reference_change {
  CUgraph graph;                // a driver handle
  struct recording *recording;  // of `graph`, or NULL if it cannot be changed
  unsigned count, flags;
  bool is_release;
};

CUresult change_graph_references(struct instance *instance, CUuserObject virtual_handle,
                                 struct graph_reference_change change);

// The steps of a recovery, in order. The last is called once `instance` is active.
CUresult migrate_user_objects(struct instance *instance);
CUresult recreate_graph_references(struct instance *instance, const struct recording *recording,
                                   CUgraph graph);
void release_migration_references(struct instance *instance);
