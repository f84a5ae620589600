// The shared declarations of the fake libcuda.so.1.
//
// All state is static, so each loaded copy is a separate driver instance. One lock guards it.
// Entry points take the lock, and everything declared here requires it to be held. Objects are
// never freed, so a stale handle is never mistaken for a new one.
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "device.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define TRY(call)                \
  do {                           \
    CUresult failure = (call);   \
    if (failure) return failure; \
  } while (0)
#define REQUIRE(condition) TRY((condition) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE)

// entry.c

// Starts the definition of an entry point, under the name that cuda.h maps `name` to, and registers
// it for cuGetProcAddress.
#define API(name, ...) EXPORT(name, __VA_ARGS__)
#define EXPORT(symbol, ...)                                            \
  __attribute__((visibility("default"))) CUresult symbol(__VA_ARGS__); \
  __attribute__((constructor)) static void register_##symbol(void) {   \
    register_entry_point(#symbol, (void *)symbol);                     \
  }                                                                    \
  CUresult symbol(__VA_ARGS__)
void register_entry_point(const char *symbol, void *address);

extern pthread_mutex_t lock;
static inline void unlock(int *scope __attribute__((unused))) { pthread_mutex_unlock(&lock); }
#define LOCK() __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)

typedef struct CUctx_st Context;
typedef struct CUstream_st Stream;
typedef struct CUevent_st Event;
typedef struct CUgraph_st Graph;
typedef struct CUmod_st Module;

typedef enum {
  CONTEXT,
  STREAM,
  EVENT,
  GRAPH,
  GRAPH_EXEC,
  PHYSICAL,
  MODULE,
  LIBRARY,
  FUNCTION,
  KERNEL,
  LINK,
  LOG_CALLBACK,
  POOL,
  USER_OBJECT
} Kind;

// The first member of each type that has a handle. An object becomes invalid when its parent is
// destroyed or reset.
typedef struct Object {
  Kind kind;
  bool is_destroyed;
  unsigned reset_count;
  struct Object *parent;
  unsigned parent_reset_count;
} Object;

void *create_object(Kind kind, size_t size, void *parent);
bool is_live(const void *handle, Kind kind);
#define REQUIRE_HANDLE(handle, kind) \
  TRY(is_live(handle, kind) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE)
CUresult destroy_object(void *handle, Kind kind);
uint64_t get_setting(const char *name, uint64_t otherwise);

// context.c

struct CUctx_st {
  Object object;
  CUdevice device;
  bool active;
  unsigned flags;
  size_t limits[CU_LIMIT_MAX];
  CUfunc_cache cache_config;
  CUsharedconfig bank_config;
  Stream *default_streams;
};

// Each precondition implies the previous one.
typedef enum { INITIALISED, HEALTHY, IN_CONTEXT } Precondition;
CUresult check_precondition(Precondition precondition);
#define ENTER(precondition) \
  LOCK();                   \
  TRY(check_precondition(precondition))
extern unsigned visible_count, first_visible;  // a physical device is `first_visible` + ordinal
Context *get_current_context(void);
unsigned get_thread_id(void);

// executor.c

// The work submitted up to `serial`: to a stream, or else to all of a context.
typedef struct {
  Stream *stream;
  Context *context;
  uint64_t serial;
} SyncPoint;

// A copy's source or destination. Only pageable memory is absent from the table of ranges.
typedef struct {
  CUdeviceptr address;
  size_t pitch;
  bool pageable;
} CopyOperand;

// In a graph, a RECORD or WAIT that has an `external_event` is a node.
typedef enum { RECORD, WAIT, WAIT_VALUE, WRITE_VALUE, COPY, MEMSET, LAUNCH, HOST_CALL } OpKind;

typedef struct Op {
  OpKind kind;
  void *owned;  // freed when the op is done
  union {
    Event *event;
    SyncPoint sync_point;
    struct {
      CUdeviceptr address;
      uint64_t value;
      size_t size;
      unsigned condition;
    } word;
    struct {
      CopyOperand to, from;
      size_t width, height;
    } copy;
    struct {
      CUdeviceptr address;
      uint32_t value;
      size_t width, count;
    } set;
    struct {
      const FakeKernel *kernel;
      Module *module;
      const void *params;
    } launch;
    struct {
      CUhostFn function;
      CUstreamCallback callback;
      CUstream stream;
      void *data;
    } host;
  };
  Event *external_event;
  uint64_t serial;
  struct Op *next;
} Op;

struct CUstream_st {
  Object object;
  Context *context;
  bool legacy, blocking;
  int priority;
  bool shares_queue;
  unsigned long long id;
  CUstreamAttrValue attributes[CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN + 1];
  unsigned thread;  // the thread whose default stream this is, or 0
  Stream *next_default;
  Op *head, *tail;  // the head stays queued while it runs
  unsigned depth;
  bool in_host_call;
  Stream *next_busy;
  Graph *capture;
  size_t stream_index;  // in `capture`
};

extern CUresult sticky_error;
extern Module *running_module;
extern Context *running_context;
void set_context_active(Context *context, bool is_active);
void acquire_leaked_resources(void);
void set_thread_value(void);
void start_thread(void *(*function)(void *), void *argument);
CUresult wait_for_queue_space(Stream *stream);  // releases the lock while it waits
void enqueue(Stream *stream, Op op);
SyncPoint get_stream_sync_point(Stream *stream);
CUresult query_sync_point(SyncPoint sync_point);
CUresult wait_for_sync_point(SyncPoint sync_point);  // releases the lock while it waits
CUresult drain_context(Context *context);
void unmap_when_idle(void *host, size_t size);

// streams.c

struct CUevent_st {
  Object object;
  unsigned flags;
  SyncPoint sync_point;
  double milliseconds;
  Graph *capture;  // if it was last recorded in one, at `step`
  size_t step;
};

Stream *create_stream(Context *context, bool blocking);
CUresult find_stream(CUstream handle, Stream **stream);

// graphs.c

CUresult submit(Stream *stream, Op op);  // captures the op, or else enqueues it
CUresult record_event(Stream *stream, Event *event);
CUresult wait_event(Stream *stream, Event *event);
CUresult capture_external_event(Stream *stream, OpKind kind, Event *event);
CUresult begin_capture(Stream *stream, CUstreamCaptureMode mode);
CUresult end_capture(Stream *stream, Graph **graph);
CUresult get_capture_info(Stream *stream, CUstreamCaptureStatus *status, cuuint64_t *id,
                          Graph **graph);
CUresult launch_graph(CUgraphExec exec, Stream *stream);
// Each of these invalidates the captures that forbid the call, and fails if there are any.
CUresult allow_unsafe_call(void);
CUresult allow_context_wait(Context *context);
CUresult allow_stream_wait(Stream *stream);
CUresult allow_event_wait(Event *event);

// memory.c

typedef enum { PAGEABLE, DEVICE, MANAGED, MAPPED, PINNED, REGISTERED } MemoryKind;

typedef struct {
  CUdeviceptr base;
  size_t size;
  char *host;
  MemoryKind memory;
  Object *owner;  // a context or a module; for MAPPED, the physical allocation
  bool no_access;
  unsigned excluded_devices;  // a bit for each ordinal whose work cannot reach the range
} Range;

size_t get_capacity(void);
CUresult reserve_capacity(size_t size);
void release_capacity(size_t size);
void poison_memory(void *host, size_t size);
void *map_placeholder(CUdeviceptr hint, size_t size, size_t alignment);
void add_range(Range range);
void remove_range(Range *range);
Range *find_range(CUdeviceptr address, size_t size);  // the first that overlaps
void *resolve_address(CUdeviceptr address, size_t size);
MemoryKind get_memory_kind(CUdeviceptr address);
CUresult allocate(CUdeviceptr *address, size_t size, MemoryKind memory, void *owner);
void free_owned_memory(void *owner);

// user_objects.c

#define MAX_REFERENCES 16

// The user objects of a graph or an executable, one element for each reference.
typedef struct {
  CUuserObject objects[MAX_REFERENCES];
  size_t count;
} References;

CUresult add_references(References *references, CUuserObject object, unsigned count, bool is_move);
CUresult remove_references(References *references, CUuserObject object, unsigned count);
void copy_references(References *references, const References *source);
void release_references(References *references, SyncPoint last_use);
void destroy_user_objects(void);

// private_tables.c

void destroy_private_state(Context *context);

// vmm.c

bool is_reserved(CUdeviceptr address, size_t size);

// code.c

CUresult prepare_launch(CUfunction function, unsigned shared, void **params, void **extra, Op *op);
