// The exports for user objects; see objects/user_objects.h.
#include "objects/user_objects.h"

#include "base/driver.gen.h"
#include "core/dispatch.h"
#include "core/handle_table.h"
#include "graphs/graph.h"

CUresult cuUserObjectCreate(CUuserObject *object, void *data, CUhostFn destroy,
                            unsigned reference_count, unsigned flags) {
  return LOCKED(create_user_object(instance, object, data, destroy, reference_count, flags));
}

CUresult cuUserObjectRetain(CUuserObject object, unsigned count) {
  return LOCKED(change_program_references(instance, object, count, false));
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  return LOCKED(change_program_references(instance, object, count, true));
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count,
                                 unsigned flags) {
  return LOCKED(change_graph_references(
      instance, object,
      (struct graph_reference_change){TO_DRIVER_HANDLE(graph), find_unshared_recording(graph),
                                      count, flags, false}));
}

CUresult cuGraphReleaseUserObject(CUgraph graph, CUuserObject object, unsigned count) {
  return LOCKED(change_graph_references(
      instance, object,
      (struct graph_reference_change){TO_DRIVER_HANDLE(graph), find_unshared_recording(graph),
                                      count, 0, true}));
}
