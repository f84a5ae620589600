#include "objects/streams.h"

#include <stdlib.h>
#include <string.h>

#include "base/macros.h"
#include "core/device.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/process_state.h"
#include "journal/stream.h"
#include "objects/context.h"
#include "objects/pass.gen.h"

struct stream_attribute {
  CUstreamAttrID id;
  CUstreamAttrValue value;
  struct stream_attribute *next;
};

static CUresult create_stream(struct instance *instance, struct object *object,
                              void **driver_handle) {
  struct stream *stream = (struct stream *)object;
  return instance->driver.cuStreamCreateWithPriority((CUstream *)driver_handle, stream->flags,
                                                     stream->priority);
}

static void destroy_stream(struct instance *instance, struct object *object, void *driver_handle) {
  (void)object;
  instance->driver.cuStreamDestroy_v2(driver_handle);
}

static void release_stream(struct object *object) {
  struct stream *stream = (struct stream *)object;
  leave_capture(stream);
  for (struct stream_attribute *attribute; (attribute = stream->attributes); free(attribute))
    stream->attributes = attribute->next;
}

static const struct object_kind stream_kind = {.is_prebuilt = true,
                                               .create = create_stream,
                                               .destroy = destroy_stream,
                                               .release = release_stream};

// A timing event that was recorded is recorded again, or cuEventElapsedTime would fail on it.
static CUresult create_event(struct instance *instance, struct object *object,
                             void **driver_handle) {
  struct event *event = (struct event *)object;
  TRY(instance->driver.cuEventCreate((CUevent *)driver_handle, event->flags));
  bool has_timestamp = (object->kind->is_prebuilt || event->is_recorded) &&
                       !(event->flags & CU_EVENT_DISABLE_TIMING);
  return has_timestamp ? instance->driver.cuEventRecord(*driver_handle, instance->stream)
                       : CUDA_SUCCESS;
}

static void destroy_event(struct instance *instance, struct object *object, void *driver_handle) {
  (void)object;
  instance->driver.cuEventDestroy_v2(driver_handle);
}

static const struct object_kind event_kind = {.create = create_event};
// For an event that graphs record or wait for, since the standby builds those graphs.
static const struct object_kind external_event_kind = {
    .is_prebuilt = true, .create = create_event, .destroy = destroy_event};

struct stream *find_stream(CUstream virtual_handle) {
  static struct stream legacy_stream;
  return !virtual_handle || virtual_handle == CU_STREAM_LEGACY
             ? &legacy_stream
             : find_object(virtual_handle, &stream_kind);
}

CUresult record_stream(struct instance *instance, CUstream virtual_handle, unsigned flags,
                       int priority) {
  struct stream *stream = is_protecting() ? allocate_object(&stream_kind, sizeof *stream) : NULL;
  if (!stream) return CUDA_SUCCESS;
  static uint64_t stream_count;
  stream->serial = ++stream_count;
  stream->flags = flags;
  stream->priority = priority;
  add_object(instance, &stream->object, virtual_handle);
  return CUDA_SUCCESS;
}

CUresult record_stream_attribute(CUstream virtual_handle, CUstreamAttrID id,
                                 const CUstreamAttrValue *value) {
  struct stream *stream = is_protecting() ? find_stream(virtual_handle) : NULL;
  if (!stream) return CUDA_SUCCESS;
  struct stream_attribute **link = &stream->attributes;
  while (*link && (*link)->id != id) link = &(*link)->next;
  if (!*link && !(*link = calloc(1, sizeof **link)))
    return disable_protection("the host is out of memory");
  (*link)->id = id;
  (*link)->value = *value;
  return CUDA_SUCCESS;
}

// The driver does not document which attributes it copies, so each is read back.
CUresult record_copied_attributes(struct instance *instance, CUstream destination) {
  static const CUstreamAttrID ids[] = {
      CU_STREAM_ATTRIBUTE_ACCESS_POLICY_WINDOW, CU_STREAM_ATTRIBUTE_SYNCHRONIZATION_POLICY,
      CU_STREAM_ATTRIBUTE_PRIORITY, CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN_MAP,
      CU_STREAM_ATTRIBUTE_MEM_SYNC_DOMAIN};
  for (size_t i = 0; i < ARRAY_LENGTH(ids) && is_protecting(); i++) {
    CUstreamAttrValue value = {0};
    CUresult result = pass_cuStreamGetAttribute(instance, destination, ids[i], &value);
    if (is_sticky_error(result)) return result;
    if (!result) record_stream_attribute(destination, ids[i], &value);
  }
  return CUDA_SUCCESS;
}

// Each instance numbers its streams from the start, so the recovery count keeps new ids unique.
CUresult record_stream_id(CUstream virtual_handle, unsigned long long *id) {
  *id ^= recovery_count << 40;
  struct stream *stream = find_stream(virtual_handle);
  // Any other context has a legacy stream of its own.
  bool is_foreign =
      stream == find_stream(NULL) && (primary_context.generation || !is_in_primary_context());
  if (!stream || is_foreign) return CUDA_SUCCESS;
  if (!stream->has_id) stream->id = *id;
  stream->has_id = true;
  *id = stream->id;
  return CUDA_SUCCESS;
}

// A default that was read back may not be a value that can be set, so equal values are skipped.
static CUresult configure_stream(struct instance *instance, const struct stream *stream) {
  CUstream driver_handle = stream->object.driver_handles[instance->slot];
  for (struct stream_attribute *attribute = stream->attributes; attribute;
       attribute = attribute->next) {
    CUstreamAttrValue current = {0};
    if (instance->driver.cuStreamGetAttribute(driver_handle, attribute->id, &current) ||
        memcmp(&current, &attribute->value, sizeof current))
      TRY(instance->driver.cuStreamSetAttribute(driver_handle, attribute->id, &attribute->value));
  }
  return CUDA_SUCCESS;
}

// Under the big lock. Sets the attributes of all of the program's streams in a new instance.
CUresult configure_streams(struct instance *instance) {
  for (struct object *object = prebuilt_objects.first; object; object = object->next)
    if (object->kind == &stream_kind) TRY(configure_stream(instance, (struct stream *)object));
  return configure_stream(instance, find_stream(NULL));
}

CUresult record_event(struct instance *instance, CUevent virtual_handle, unsigned flags) {
  struct event *event = is_protecting() ? allocate_object(&event_kind, sizeof *event) : NULL;
  if (!event) return CUDA_SUCCESS;
  static uint64_t event_count;
  event->serial = ++event_count;
  event->flags = flags;
  add_object(instance, &event->object, virtual_handle);
  return CUDA_SUCCESS;
}

struct event *find_event(CUevent virtual_handle) {
  return find_object(virtual_handle, &event_kind)
             ?: find_object(virtual_handle, &external_event_kind);
}

// Returns the object that replaces `event`, or NULL if the host is out of memory.
struct event *prebuild_event(struct instance *instance, struct event *event) {
  if (event->object.kind == &external_event_kind) return event;
  struct event *replacement = allocate_object(&external_event_kind, sizeof *replacement);
  if (!replacement) return NULL;
  replacement->serial = event->serial;
  replacement->flags = event->flags;
  add_object(instance, &replacement->object, event->object.virtual_handle);
  return replacement;
}

// If the program has destroyed the event, this creates a substitute that lives as long as the
// context. The standby thread calls this without the big lock.
CUresult get_external_event(struct instance *instance, CUevent virtual_handle, uint64_t serial,
                            CUevent *driver_handle) {
  struct event *event = find_prebuilt_object(virtual_handle, &external_event_kind);
  *driver_handle =
      event && event->serial == serial ? event->object.driver_handles[instance->slot] : NULL;
  return *driver_handle ? CUDA_SUCCESS
                        : instance->driver.cuEventCreate(driver_handle, CU_EVENT_DISABLE_TIMING);
}
