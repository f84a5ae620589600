// The journal: all work since the last checkpoint, in submission order. A stream capture keeps the
// same entries in a recording of its own.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/address_space.h"

struct host_callback;
struct recording;

enum entry_kind {
  LAUNCH,             // data: attributes, then parameters
  GRAPH,              // data: a snapshot pointer for each UPLOAD and DOWNLOAD of its recording
  COLLECTIVES,        // data: one of NCCL's operations, or a group
  MEMORY_OPERATIONS,  // data: CUstreamBatchMemOpParams
  FILL,
  COPY,      // within the device
  UPLOAD,    // data or snapshot: the bytes that were read
  DOWNLOAD,  // data or snapshot: the bytes that the program got
  CALLBACK,
  MAP,
  UNMAP,
  NODE,             // in a recording; data: the indices of its dependencies
  EVENT_RECORD,     // in a recording: an event is recorded
  EVENT_WAIT,       // in a recording: a stream waits for an EVENT_RECORD
  EXTERNAL_RECORD,  // in a recording: each launch records an event
  EXTERNAL_WAIT,    // in a recording: each launch waits for an event
  USER_OBJECT,      // in a recording: the graph gains or loses references
};

// A copy, made by the GPU, of the bytes of a transfer that was still queued when its call returned.
struct snapshot {
  _Atomic uint32_t done;
  _Alignas(64) char bytes[];
};

enum { MAX_PINNED_ARGUMENTS = 128, MAX_TABLE_ARGUMENTS = 16 };

struct device_range {
  CUdeviceptr address;
  size_t size;
};

// An entry's copy ends after its last item.
struct pinned_arguments {
  unsigned count, table_count;
  struct device_range tables[MAX_TABLE_ARGUMENTS];  // see record/pointer_tables.h
  struct pinned_argument {
    char *start;
    size_t size;
    struct snapshot *before, *after;
  } items[MAX_PINNED_ARGUMENTS];
};

struct entry {
  uint32_t size;  // including `data`
  uint16_t kind;
  uint16_t stream_index;
  struct snapshot *progress;  // of a launch that may use pinned memory; see host_memory.c
  union {
    struct {
      CUfunction function;
      unsigned grid[3], block[3], shared_memory, attribute_count;
      struct pinned_arguments *pinned_arguments;
    } launch;
    struct {
      CUgraphExec virtual_handle;
      const struct recording *recording;
      bool needs_stepping;  // replay must run the recording's entries, and not the executable
      struct pinned_arguments *pinned_arguments;
    } graph;
    struct {
      CUdeviceptr destination;
      size_t count;
      unsigned value, width;
    } fill;
    struct {
      CUdeviceptr destination, source;
      size_t size;
      struct snapshot *snapshot;
    } copy;
    struct {
      uint32_t event_index;
      CUevent event;
    } event_record;
    struct {
      CUevent virtual_handle;
      uint64_t serial;
    } external_event;
    struct {
      uint64_t serial;
      int reference_count;  // negative for a release
    } user_object;
    struct {
      unsigned count;
      struct snapshot *host_writes;  // tracks their progress, if there are any
    } memory_operations;
    uint32_t dependency_count, op_count;
    struct mapped_range range;
    struct host_callback *callback;
  };
  char data[];
};

struct entries {
  char *bytes;
  size_t size;
};

#define FOR_EACH_ENTRY(entry, entries)                         \
  for (struct entry *entry = (struct entry *)(entries)->bytes; \
       (char *)entry < (entries)->bytes + (entries)->size;     \
       entry = (struct entry *)((char *)entry + entry->size))

extern struct entries journal;

static inline const char *get_launch_parameters(const struct entry *entry) {
  return entry->data + entry->launch.attribute_count * sizeof(CUlaunchAttribute);
}
