// Streams and events. Replay runs on one stream in submission order, which keeps every order that
// events or the host imposed, so neither needs a journal entry.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "journal/stream.h"

struct event {
  struct object object;
  uint64_t serial;  // unique, unlike a handle, which can be reused
  unsigned flags;
  bool is_recorded;
  uint64_t capture_id;   // the capture in which it was last recorded, or 0
  uint32_t event_index;  // the index of that record in the capture
};

struct stream *find_stream(CUstream virtual_handle);
struct event *find_event(CUevent virtual_handle);
CUresult record_stream(struct instance *instance, CUstream virtual_handle, unsigned flags,
                       int priority);
CUresult record_stream_attribute(CUstream virtual_handle, CUstreamAttrID id,
                                 const CUstreamAttrValue *value);
CUresult record_copied_attributes(struct instance *instance, CUstream destination);
CUresult record_stream_id(CUstream virtual_handle, unsigned long long *id);
CUresult configure_streams(struct instance *instance);
CUresult record_event(struct instance *instance, CUevent virtual_handle, unsigned flags);
struct event *prebuild_event(struct instance *instance, struct event *event);
CUresult get_external_event(struct instance *instance, CUevent virtual_handle, uint64_t serial,
                            CUevent *driver_handle);
