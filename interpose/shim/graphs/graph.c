#include "graphs/graph.h"

#include <stdlib.h>

#include "core/collective_ops.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "graphs/capture.h"
#include "graphs/graph_object.h"
#include "graphs/nodes.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "journal/journal.h"
#include "journal/recording.h"
#include "journal/stream.h"
#include "objects/pass.gen.h"
#include "objects/streams.h"
#include "objects/user_objects.h"
#include "record/captured_copies.h"
#include "record/host_memory.h"
#include "record/pinned_arguments.h"
#include "record/pinned_search.h"
#include "record/pointer_tables.h"

static CUresult create_graph(struct instance *instance, struct object *object,
                             void **driver_handle) {
  struct graph *graph = (struct graph *)object;
  if (graph->recording->is_built_by_node) {
    TRY(recreate_node_graph(instance, graph->recording, (CUgraph *)driver_handle,
                            &graph->driver_nodes));
  } else {
    TRY(recreate_captured_graph(instance, graph->recording, (CUgraph *)driver_handle));
    TRY(recreate_node_list(instance, graph, *driver_handle));
  }
  return recreate_graph_references(instance, graph->recording, *driver_handle);
}

// The program can edit an executable through the nodes of `source`, so it must be instantiated from
// that graph.
static CUresult instantiate_from_source(struct instance *instance, struct graph *source,
                                        struct graph *executable, CUgraphExec *driver_handle) {
  TRY(instance->driver.cuGraphInstantiateWithFlags(
      driver_handle, source->object.driver_handles[instance->slot], executable->flags));
  return configure_nodes(instance, executable->recording, *driver_handle, source->driver_nodes);
}

static CUresult create_executable(struct instance *instance, struct object *object,
                                  void **driver_handle) {
  struct graph *executable = (struct graph *)object;
  struct graph *source = executable->source ? find_graph(executable->source) : NULL;
  if (source && source->recording->is_built_by_node && executable->recording->is_built_by_node &&
      source->recording->id == executable->recording->id)
    return instantiate_from_source(instance, source, executable, (CUgraphExec *)driver_handle);
  CUgraph graph;
  TRY(create_graph(instance, object, (void **)&graph));
  CUresult result = instance->driver.cuGraphInstantiateWithFlags((CUgraphExec *)driver_handle,
                                                                 graph, executable->flags);
  instance->driver.cuGraphDestroy(graph);
  return result;
}

static void destroy_executable(struct instance *instance, struct object *object,
                               void *driver_handle) {
  (void)object;
  instance->driver.cuGraphExecDestroy(driver_handle);
}

void release_graph(struct object *object) {
  struct launch_order order = ((struct graph *)object)->launch_order;
  if (order.instance == active_instance) order.instance->driver.cuEventDestroy_v2(order.event);
  remove_nodes((struct graph *)object);
  free(((struct graph *)object)->pinned_search);
  release_recording(((struct graph *)object)->recording);
}

// Not prebuilt: most programs destroy a graph as soon as they have instantiated it.
static const struct object_kind graph_kind = {.create = create_graph, .release = release_graph};
static const struct object_kind executable_kind = {.is_prebuilt = true,
                                                   .create = create_executable,
                                                   .destroy = destroy_executable,
                                                   .release = release_graph};
// For executables that are not prebuilt. One that has been updated, or was built by node, changes
// too often. One with NCCL operations needs communicators, which a standby may not have yet. Nor
// does a standby have pinned memory or user objects.
static const struct object_kind deferred_executable_kind = {.create = create_executable,
                                                            .release = release_graph};

// Does nothing unless `object` is a prebuilt executable that `instance` has.
void destroy_prebuilt_executable(struct instance *instance, struct object *object) {
  void **driver_handle = &object->driver_handles[instance->slot];
  if (object->kind != &executable_kind || !*driver_handle) return;
  destroy_executable(instance, object, *driver_handle);
  *driver_handle = NULL;
}

static unsigned count_entries(const struct recording *recording, enum entry_kind kind) {
  unsigned count = 0;
  FOR_EACH_ENTRY(entry, &recording->entries) count += entry->kind == kind;
  return count;
}

struct retired_executable {
  CUgraphExec driver_handle;
  struct retired_executable *next;
};

// Under the big lock. Lists the executables with NCCL operations that `instance` has, since the
// standby thread cannot walk `deferred_objects`. Destroying one with a user object of the program
// could run its destructor.
void retire_collective_executables(struct instance *instance) {
  for (struct object *object = deferred_objects.first; object; object = object->next) {
    CUgraphExec driver_handle = object->driver_handles[instance->slot];
    if (object->kind != &deferred_executable_kind || !driver_handle) continue;
    const struct recording *recording = ((struct graph *)object)->recording;
    if (!recording->totals || count_entries(recording, USER_OBJECT)) continue;
    struct retired_executable *retired = malloc(sizeof *retired);
    if (!retired) return;
    *retired = (struct retired_executable){driver_handle, instance->retired_executables};
    instance->retired_executables = retired;
  }
}

// Call before the communicators are aborted: ncclCommAbort waits for these executables.
void destroy_retired_executables(struct instance *instance) {
  for (struct retired_executable *retired; (retired = instance->retired_executables);) {
    instance->driver.cuGraphExecDestroy(retired->driver_handle);
    instance->retired_executables = retired->next;
    free(retired);
  }
}

struct graph *find_graph(CUgraph virtual_handle) {
  return find_object(virtual_handle, &graph_kind);
}

struct graph *find_executable(CUgraphExec virtual_handle) {
  return find_object(virtual_handle, &executable_kind)
             ?: find_object(virtual_handle, &deferred_executable_kind);
}

static unsigned count_transfers(const struct recording *recording) {
  return count_entries(recording, UPLOAD) + count_entries(recording, DOWNLOAD);
}

// An update replaces the object, but not the driver's executable.
static void init_executable(struct graph *executable, struct graph *replaced) {
  const char *reason = check_captured_transfers(executable->recording);
  if (reason) disable_protection(reason);
  executable->transfer_count = count_transfers(executable->recording);
  // The program may destroy an external event after a launch, and before that is replayed.
  executable->needs_stepping =
      executable->transfer_count || has_external_order(executable->recording);
  if (replaced)
    executable->launch_order = replaced->launch_order, replaced->launch_order.instance = NULL;
}

static CUresult add_graph_object(struct instance *instance, const struct object_kind *kind,
                                 void *virtual_handle, struct recording *recording, uint64_t flags,
                                 CUgraph source) {
  struct graph *graph = is_protecting() ? allocate_object(kind, sizeof *graph) : NULL;
  if (!graph) return CUDA_SUCCESS;
  graph->recording = recording;
  graph->flags = flags;
  graph->source = recording->is_built_by_node ? source : NULL;
  recording->reference_count++;
  if (kind != &graph_kind) init_executable(graph, find_executable(virtual_handle));
  add_object(instance, &graph->object, virtual_handle);
  return CUDA_SUCCESS;
}

void record_graph(struct instance *instance, CUgraph virtual_handle, struct recording *recording) {
  add_graph_object(instance, &graph_kind, virtual_handle, recording, 0, NULL);
}

CUresult record_empty_graph(struct instance *instance, CUgraph virtual_handle) {
  struct recording *recording = create_recording();
  if (!recording) return disable_protection("the host is out of memory");
  recording->is_built_by_node = true;
  record_graph(instance, virtual_handle, recording);
  release_recording(recording);
  return CUDA_SUCCESS;
}

CUresult record_executable(struct instance *instance, CUgraphExec virtual_handle, CUgraph source,
                           uint64_t flags) {
  struct graph *graph = find_graph(source);
  if (!graph) return disable_protection("the program uses an untracked graph");
  graph->is_instantiated = true;
  if (flags & CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH)
    return disable_protection("a graph can be launched from the GPU");
  bool is_deferred = graph->recording->is_built_by_node || graph->recording->totals ||
                     count_transfers(graph->recording) ||
                     count_entries(graph->recording, USER_OBJECT);
  return add_graph_object(instance, is_deferred ? &deferred_executable_kind : &executable_kind,
                          virtual_handle, graph->recording,
                          flags & ~CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD, source);
}

CUresult record_executable_update(struct instance *instance, CUgraphExec virtual_handle,
                                  CUgraph source) {
  struct graph *graph = find_graph(source), *executable = find_executable(virtual_handle);
  if (!graph || !executable) return disable_protection("the program uses an untracked graph");
  graph->is_instantiated = true;
  if (executable->source && executable->source != source && find_graph(executable->source))
    return disable_protection("a graph that was built by node is updated from another");
  return add_graph_object(instance, &deferred_executable_kind, virtual_handle, graph->recording,
                          executable->flags, source);
}

// The graph of an open capture has a recording too. Returns NULL if `virtual_handle` is untracked,
// or if an executable shares its recording.
struct recording *find_unshared_recording(CUgraph virtual_handle) {
  struct graph *graph = find_graph(virtual_handle);
  return !graph                   ? find_open_recording(virtual_handle)
         : graph->is_instantiated ? NULL
                                  : graph->recording;
}

static CUresult wait_for_previous_launch(struct instance *instance, const struct stream *stream,
                                         struct launch_order *order) {
  if (order->instance == instance)
    return order->stream_serial == stream->serial
               ? CUDA_SUCCESS
               : instance->driver.cuStreamWaitEvent(stream->object.driver_handles[instance->slot],
                                                    order->event, 0);
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUresult result = instance->driver.cuEventCreate(&order->event, CU_EVENT_DISABLE_TIMING);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  if (!result) order->instance = instance;
  return result;
}

// Passes on a sticky error. Any other must not fail the program's launch.
static CUresult check_launch_order(CUresult result) {
  if (!result || is_sticky_error(result)) return result;
  return disable_protection("the launches of a graph that uses pinned memory cannot be ordered");
}

static void finish_snapshots(struct instance *instance, struct stream *stream,
                             const struct entry *entry, struct graph *executable) {
  if (entry && executable->transfer_count) snapshot_graph_destinations(instance, stream, entry);
  if (entry && entry->graph.pinned_arguments)
    snapshot_arguments_after_launch(instance, stream, entry->graph.pinned_arguments);
  executable->launch_order.stream_serial = stream->serial;
  check_launch_order(instance->driver.cuEventRecord(executable->launch_order.event,
                                                    stream->object.driver_handles[instance->slot]));
}

// Returns NULL if the host is out of memory.
static const struct pinned_search *search_executable(struct graph *executable) {
  struct pinned_search *search = executable->pinned_search ?: calloc(1, sizeof *search);
  if (!search || search->generation == get_pinned_generation()) return search;
  search_recording(executable->recording, search);
  // Snapshots around the graph would miss what its copies, or the host, change in between.
  search->is_unsupported |= has_external_order(executable->recording) ||
                            has_transfer_in(executable->recording, &search->found);
  return executable->pinned_search = search;
}

static CUresult record_pinned_arguments(struct instance *instance, struct stream *stream,
                                        struct graph *executable, struct entry *entry) {
  const struct pinned_search *search = search_executable(executable);
  if (!search) return disable_protection("the host is out of memory");
  if (can_snapshot(search) && !executable->transfer_count)
    TRY(check_launch_order(wait_for_previous_launch(instance, stream, &executable->launch_order)));
  CUresult result =
      snapshot_arguments_before_launch(instance, stream, search, &entry->graph.pinned_arguments);
  if (is_sticky_error(result)) return result;
  if (!search->has_untracked_address && (entry->graph.pinned_arguments || !search->found.count))
    return CUDA_SUCCESS;
  flag_possible_pinned_use();
  return track_launch_start(instance, stream, entry);
}

// Called before the launch, since snapshots must be enqueued ahead of it.
CUresult record_graph_launch(struct instance *instance, struct stream *stream,
                             CUgraphExec virtual_handle, struct entry **created_entry) {
  struct graph *executable = is_protecting() ? find_executable(virtual_handle) : NULL;
  if (!executable || stream->recording) return CUDA_SUCCESS;
  if (executable->transfer_count)
    TRY(check_launch_order(wait_for_previous_launch(instance, stream, &executable->launch_order)));
  struct entry *entry = *created_entry =
      append_entry(stream, GRAPH, executable->transfer_count * sizeof(struct snapshot *));
  if (!entry) return CUDA_SUCCESS;
  entry->graph = (__typeof__(entry->graph)){virtual_handle, executable->recording,
                                            executable->needs_stepping, NULL};
  executable->recording->needed_until = last_barrier_id + 1;
  CUresult result =
      executable->transfer_count ? snapshot_graph_sources(instance, stream, entry) : CUDA_SUCCESS;
  if (is_sticky_error(result)) return result;
  if (result) return *created_entry = NULL, CUDA_SUCCESS;
  return executable->recording->uses_pinned_memory || pointer_table_count
             ? record_pinned_arguments(instance, stream, executable, entry)
             : CUDA_SUCCESS;
}

// `result` is the driver's, and is returned.
CUresult finish_graph_launch(struct instance *instance, struct stream *stream,
                             CUgraphExec virtual_handle, struct entry *entry, CUresult result) {
  if (entry && result) cancel_entry(stream, entry);
  if (result || !is_protecting()) return result;
  struct graph *executable = find_executable(virtual_handle);
  if (!executable || stream->recording)
    return disable_protection("a graph launch cannot be tracked");
  if (executable->recording->totals)
    collective_ops.count_graph_launch(executable->recording->totals);
  if (entry && entry->progress) track_launch_end(instance, stream, entry);
  if (executable->transfer_count || (entry && entry->graph.pinned_arguments))
    finish_snapshots(instance, stream, entry, executable);
  return CUDA_SUCCESS;
}

// Returns the driver handle of the entry's executable, or NULL if that was updated or destroyed.
CUgraphExec get_entry_executable(struct instance *instance, const struct entry *entry) {
  struct graph *executable = find_executable(entry->graph.virtual_handle);
  bool is_unchanged = executable && executable->recording == entry->graph.recording;
  return is_unchanged ? executable->object.driver_handles[instance->slot] : NULL;
}

static bool is_capturing(struct instance *instance, CUstream virtual_handle) {
  CUstreamCaptureStatus status;
  return !pass_cuStreamIsCapturing(instance, virtual_handle, &status) &&
         status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// Only some failures of cuStreamEndCapture end the capture, so its status is queried afterwards.
CUresult end_capture(struct instance *instance, CUstream virtual_handle, CUgraph *graph) {
  CUstreamCaptureStatus previous_status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUresult result = pass_cuStreamIsCapturing(instance, virtual_handle, &previous_status);
  if (!is_sticky_error(result)) result = pass_cuStreamEndCapture(instance, virtual_handle, graph);
  if (!previous_status || is_sticky_error(result) || is_capturing(instance, virtual_handle) ||
      !remove_capture_origin(virtual_handle))
    return result;
  struct stream *stream = find_stream(virtual_handle);
  struct recording *recording = stream ? stream->recording : NULL;
  if (!recording) return result;
  close_recording(recording);
  if (!result && graph) record_graph(instance, *graph, recording);
  release_recording(recording);
  return result;
}
