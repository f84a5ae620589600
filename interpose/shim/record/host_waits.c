#include "record/host_waits.h"

#include <stdint.h>

#include "base/driver.gen.h"
#include "core/dispatch.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "objects/streams.h"

// Under the big lock. A slot's stream writes `write_count` to the shared page, behind its waits.
// Only one such write is queued at a time: more could fill the queue before the host releases it.
static struct {
  CUstream virtual_handle;
  uint64_t stream_serial;
  uint32_t write_count;
  bool needs_write;  // the stream has a wait behind the last write
} slots[HOST_WAIT_SLOTS];

static bool is_write_queued(unsigned index) {
  return slots[index].write_count != shared_page->passed_host_waits[index];
}

static bool is_slot_pending(unsigned index) {
  return slots[index].needs_write || is_write_queued(index);
}

// Call after the wait is enqueued. If it cannot be tracked, a barrier behind it only times out.
void track_host_wait(const struct stream *stream) {
  unsigned index = HOST_WAIT_SLOTS;
  for (unsigned i = 0; i < HOST_WAIT_SLOTS; i++) {
    if (is_slot_pending(i) && slots[i].stream_serial != stream->serial) continue;
    index = i;
    if (is_slot_pending(i)) break;
  }
  if (index == HOST_WAIT_SLOTS) return;
  slots[index].virtual_handle = stream->object.virtual_handle;
  slots[index].stream_serial = stream->serial;
  slots[index].needs_write = true;
}

static void enqueue_write(struct instance *instance, unsigned index) {
  const struct stream *stream = find_stream(slots[index].virtual_handle);
  slots[index].needs_write = false;
  if (stream && stream->serial == slots[index].stream_serial &&
      !instance->driver.cuStreamWriteValue32_v2(stream->object.driver_handles[instance->slot],
                                                (CUdeviceptr)&shared_page->passed_host_waits[index],
                                                slots[index].write_count + 1, 0))
    slots[index].write_count++;
}

// No capture may be open.
bool has_pending_host_wait(void) {
  bool is_pending = false;
  for (unsigned i = 0; i < HOST_WAIT_SLOTS; i++) {
    if (slots[i].needs_write && !is_write_queued(i)) enqueue_write(active_instance, i);
    is_pending |= is_slot_pending(i);
  }
  return is_pending;
}
