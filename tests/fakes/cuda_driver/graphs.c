// Stream capture and graphs. A graph is the captured ops in order, each with a stream index: 0 for
// the stream that began the capture, and a new index for each stream that joined it.
#include "driver.h"

#define MAX_STREAMS 64

typedef struct CUgraphNode_st {
  Op op;
  size_t stream_index;
  size_t record_index;  // for a WAIT, the index of a RECORD
} Step;

struct CUgraph_st {
  Object object;
  Step *steps;
  const Step *original;  // of an executable's copy
  size_t step_count;
  Stream *streams[MAX_STREAMS];
  size_t stream_count;
  CUstreamCaptureMode mode;
  unsigned thread;
  cuuint64_t id;
  bool capturing, invalidated;
  Graph *next_capture;
  References references;
};

struct CUgraphExec_st {
  Object object;
  Graph *graph;
  Stream *streams[MAX_STREAMS];
  SyncPoint last_launch;
};

static Graph *captures;
static __thread CUstreamCaptureMode thread_mode;

static bool is_node(const Step *step) {
  return step->op.external_event || (step->op.kind != RECORD && step->op.kind != WAIT);
}

static CUresult invalidate(Graph *graph, CUresult error) {
  graph->invalidated = true;
  return error;
}

CUresult allow_unsafe_call(void) {
  CUresult result = CUDA_SUCCESS;
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return result;
  for (Graph *g = captures; g; g = g->next_capture) {
    bool is_own = g->thread == get_thread_id() && g->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    bool is_global = g->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == g->mode;
    if (is_own || is_global) result = invalidate(g, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return result;
}

CUresult allow_context_wait(Context *context) {
  CUresult result = CUDA_SUCCESS;
  for (Graph *g = captures; g; g = g->next_capture)
    if (g->streams[0]->context == context)
      result = invalidate(g, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  return result;
}

// The capture that work on the legacy stream would have to wait for.
static Graph *find_implicit_capture(const Stream *stream) {
  for (Graph *g = captures; g && stream->legacy; g = g->next_capture)
    for (size_t i = 0; i < g->stream_count; i++)
      if (g->streams[i]->blocking && g->streams[i]->context == stream->context) return g;
  return NULL;
}

static CUresult require_no_capture(Stream *stream) {
  if (stream->capture) return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Graph *implicit = find_implicit_capture(stream);
  return implicit ? invalidate(implicit, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

CUresult allow_stream_wait(Stream *stream) {
  TRY(require_no_capture(stream));
  return allow_unsafe_call();
}

CUresult allow_event_wait(Event *event) {
  REQUIRE_HANDLE(event, EVENT);
  if (event->capture) return invalidate(event->capture, CUDA_ERROR_CAPTURED_EVENT);
  return allow_unsafe_call();
}

static CUresult add_step(Stream *stream, Op op, size_t record_index) {
  Graph *graph = stream->capture;
  if (graph->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  op.owned = NULL;  // shared by every launch of the graph
  graph->steps = reallocarray(graph->steps, graph->step_count + 1, sizeof(Step));
  graph->steps[graph->step_count++] = (Step){op, stream->stream_index, record_index};
  return CUDA_SUCCESS;
}

static CUresult add_stream(Graph *graph, Stream *stream) {
  if (graph->stream_count == MAX_STREAMS) return invalidate(graph, CUDA_ERROR_NOT_SUPPORTED);
  stream->capture = graph;
  stream->stream_index = graph->stream_count++;
  graph->streams[stream->stream_index] = stream;
  return CUDA_SUCCESS;
}

CUresult submit(Stream *stream, Op op) {
  if (stream->capture) return add_step(stream, op, 0);
  TRY(require_no_capture(stream));
  if (wait_for_queue_space(stream)) return free(op.owned), sticky_error;
  enqueue(stream, op);
  return CUDA_SUCCESS;
}

CUresult record_event(Stream *stream, Event *event) {
  REQUIRE_HANDLE(event, EVENT);
  if (event->object.parent != &stream->context->object) return CUDA_ERROR_INVALID_HANDLE;
  TRY(submit(stream, (Op){.kind = RECORD, .event = stream->capture ? NULL : event}));
  event->capture = stream->capture;
  if (stream->capture)
    event->step = stream->capture->step_count - 1;
  else
    event->sync_point = get_stream_sync_point(stream);
  return CUDA_SUCCESS;
}

CUresult wait_event(Stream *stream, Event *event) {
  REQUIRE_HANDLE(event, EVENT);
  Graph *graph = event->capture;
  if (!graph) {
    if (!stream->capture)
      return submit(stream, (Op){.kind = WAIT, .sync_point = event->sync_point});
    if (!event->sync_point.stream) return CUDA_SUCCESS;
    return invalidate(stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
  }
  REQUIRE(graph->capturing);
  if (stream->legacy) return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
  if (!stream->capture) TRY(add_stream(graph, stream));
  if (stream->capture != graph) return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_MERGE);
  return add_step(stream, (Op){.kind = WAIT}, event->step);
}

CUresult capture_external_event(Stream *stream, OpKind kind, Event *event) {
  REQUIRE_HANDLE(event, EVENT);
  if (!stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  return add_step(stream, (Op){.kind = kind, .external_event = event}, 0);
}

CUresult begin_capture(Stream *stream, CUstreamCaptureMode mode) {
  static cuuint64_t last_id;
  if (stream->legacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  Graph *graph = create_object(GRAPH, sizeof *graph, NULL);
  graph->mode = mode;
  graph->thread = get_thread_id();
  graph->id = ++last_id;
  graph->capturing = true;
  graph->next_capture = captures;
  captures = graph;
  return add_stream(graph, stream);
}

// Whether the end of stream 0 comes after every node.
static bool is_joined(const Graph *graph) {
  size_t joined_steps[MAX_STREAMS] = {graph->step_count};
  for (size_t i = graph->step_count; i--;) {
    const Step *step = &graph->steps[i];
    if (i > joined_steps[step->stream_index]) {
      if (is_node(step)) return false;
    } else if (step->op.kind == WAIT && !is_node(step)) {
      size_t *other = &joined_steps[graph->steps[step->record_index].stream_index];
      if (*other < step->record_index) *other = step->record_index;
    }
  }
  return true;
}

CUresult end_capture(Stream *stream, Graph **out) {
  Graph *graph = stream->capture;
  if (!graph) return CUDA_ERROR_ILLEGAL_STATE;
  if (stream->stream_index) return invalidate(graph, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  if (graph->mode != CU_STREAM_CAPTURE_MODE_RELAXED && graph->thread != get_thread_id())
    return CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
  Graph **link = &captures;
  while (*link != graph) link = &(*link)->next_capture;
  *link = graph->next_capture;
  graph->capturing = false;
  for (size_t i = 0; i < graph->stream_count; i++) graph->streams[i]->capture = NULL;
  *out = NULL;
  if (graph->invalidated) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (!is_joined(graph)) return CUDA_ERROR_STREAM_CAPTURE_UNJOINED;
  *out = graph;
  return CUDA_SUCCESS;
}

CUresult get_capture_info(Stream *stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                          Graph **out) {
  if (find_implicit_capture(stream)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  Graph *graph = stream->capture;
  *status = !graph               ? CU_STREAM_CAPTURE_STATUS_NONE
            : graph->invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                 : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  if (graph && id) *id = graph->id;
  if (graph && out) *out = graph;
  return CUDA_SUCCESS;
}

CUresult launch_graph(CUgraphExec exec, Stream *stream) {
  REQUIRE_HANDLE(exec, GRAPH_EXEC);
  TRY(require_no_capture(stream));
  const Graph *graph = exec->graph;
  exec->streams[0] = stream;
  // Launches of one graph never overlap.
  enqueue(stream, (Op){.kind = WAIT, .sync_point = exec->last_launch});
  uint64_t first = get_stream_sync_point(stream).serial + 1;
  for (const Step *step = graph->steps; step < graph->steps + graph->step_count; step++) {
    Op op = step->op;
    Event *event = op.external_event;
    if (event && op.kind == RECORD) {
      op.event = event;
    } else if (event) {
      op.sync_point = event->sync_point;
    } else if (op.kind == WAIT) {
      op.sync_point.stream = exec->streams[graph->steps[step->record_index].stream_index];
      op.sync_point.serial = first + step->record_index;
    }
    enqueue(exec->streams[step->stream_index], op);
    if (event && op.kind == RECORD)
      event->sync_point = get_stream_sync_point(exec->streams[step->stream_index]);
  }
  exec->last_launch = get_stream_sync_point(stream);
  return CUDA_SUCCESS;
}

API(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode *mode) {
  CUstreamCaptureMode old_mode = thread_mode;
  thread_mode = *mode;
  *mode = old_mode;
  return CUDA_SUCCESS;
}

API(cuGraphGetNodes, CUgraph graph, CUgraphNode *nodes, size_t *count) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(graph, GRAPH);
  size_t found = 0;
  for (size_t i = 0; i < graph->step_count && (!nodes || found < *count); i++) {
    if (!is_node(&graph->steps[i])) continue;
    if (nodes) nodes[found] = &graph->steps[i];
    found++;
  }
  *count = found;
  return CUDA_SUCCESS;
}

static Graph *copy_graph(const Graph *graph) {
  Graph *copy = memcpy(malloc(sizeof *graph), graph, sizeof *graph);
  size_t size = graph->step_count * sizeof(Step);
  copy->steps = memcpy(malloc(size + 1), graph->steps, size);
  copy->original = graph->steps;
  copy_references(&copy->references, &graph->references);
  return copy;
}

// A graph that is built node by node runs its nodes sequentially, in the order of addition.
#define MAX_BUILT_NODES 64

API(cuGraphCreate, CUgraph *graph, unsigned flags __attribute__((unused))) {
  ENTER(HEALTHY);
  *graph = create_object(GRAPH, sizeof **graph, NULL);
  (*graph)->steps = calloc(MAX_BUILT_NODES, sizeof(Step));
  (*graph)->stream_count = 1;
  return CUDA_SUCCESS;
}

static CUresult set_kernel(Step *step, const CUDA_KERNEL_NODE_PARAMS *kernel) {
  TRY(prepare_launch(kernel->func ?: (CUfunction)kernel->kern, kernel->sharedMemBytes,
                     kernel->kernelParams, kernel->extra, &step->op));
  step->op.owned = NULL;
  return CUDA_SUCCESS;
}

API(cuGraphAddKernelNode, CUgraphNode *node, CUgraph graph, const CUgraphNode *dependencies,
    size_t count, const CUDA_KERNEL_NODE_PARAMS *kernel) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(graph, GRAPH);
  REQUIRE(graph->step_count < MAX_BUILT_NODES);
  for (size_t i = 0; i < count; i++)
    REQUIRE((size_t)(dependencies[i] - graph->steps) < graph->step_count);
  TRY(set_kernel(*node = &graph->steps[graph->step_count], kernel));
  graph->step_count++;
  return CUDA_SUCCESS;
}

// Only the first parameter is returned.
API(cuGraphKernelNodeGetParams, CUgraphNode node, CUDA_KERNEL_NODE_PARAMS *kernel) {
  ENTER(IN_CONTEXT);
  kernel->kernelParams = (void **)&node->op.launch.params;
  return CUDA_SUCCESS;
}

API(cuGraphKernelNodeSetParams, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *kernel) {
  ENTER(IN_CONTEXT);
  return set_kernel(node, kernel);
}

API(cuGraphExecKernelNodeSetParams, CUgraphExec exec, CUgraphNode node,
    const CUDA_KERNEL_NODE_PARAMS *kernel) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(exec, GRAPH_EXEC);
  size_t index = node - exec->graph->original;
  REQUIRE(index < exec->graph->step_count);
  return set_kernel(&exec->graph->steps[index], kernel);
}

API(cuGraphInstantiateWithFlags, CUgraphExec *exec, CUgraph graph,
    unsigned long long flags __attribute__((unused))) {
  ENTER(IN_CONTEXT);
  REQUIRE_HANDLE(graph, GRAPH);
  REQUIRE(!graph->capturing);
  *exec = create_object(GRAPH_EXEC, sizeof **exec, get_current_context());
  (*exec)->graph = copy_graph(graph);
  for (size_t i = 1; i < graph->stream_count; i++)
    (*exec)->streams[i] = create_stream(get_current_context(), false);
  return CUDA_SUCCESS;
}

API(cuGraphDestroy, CUgraph graph) {
  ENTER(HEALTHY);
  TRY(destroy_object(graph, GRAPH));
  release_references(&graph->references, (SyncPoint){0});
  return CUDA_SUCCESS;
}

__attribute__((visibility("default"))) _Atomic int fake_destroyed_executables;

API(cuGraphExecDestroy, CUgraphExec exec) {
  ENTER(INITIALISED);  // it works after a fault, until the context is reset
  TRY(destroy_object(exec, GRAPH_EXEC));
  fake_destroyed_executables++;
  release_references(&exec->graph->references, exec->last_launch);
  return CUDA_SUCCESS;
}

API(cuGraphExecUpdate, CUgraphExec exec, CUgraph graph,
    CUgraphExecUpdateResultInfo *info __attribute__((unused))) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(exec, GRAPH_EXEC);
  REQUIRE_HANDLE(graph, GRAPH);
  if (graph->step_count != exec->graph->step_count) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
  Graph *previous = exec->graph;
  exec->graph = copy_graph(graph);
  release_references(&previous->references, exec->last_launch);
  return CUDA_SUCCESS;
}

API(cuGraphRetainUserObject, CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(graph, GRAPH);
  return add_references(&graph->references, object, count, flags & CU_GRAPH_USER_OBJECT_MOVE);
}

API(cuGraphReleaseUserObject, CUgraph graph, CUuserObject object, unsigned count) {
  ENTER(HEALTHY);
  REQUIRE_HANDLE(graph, GRAPH);
  return remove_references(&graph->references, object, count);
}
