#include "control/control_word.h"

#include <stdlib.h>

#include "control/pause.h"
#include "core/address_space.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/hook_state.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/supervisor_client.h"
#include "memory/chunks.h"
#include "objects/vmm.h"

// A library is loaded on every GPU that runs its kernels, so each needs access to CONTROL_WORD.
static bool share_with_peers(struct instance *instance) {
  int device_count = 0;
  bool has_all_peers = !instance->driver.cuDeviceGetCount(&device_count);
  for (CUdevice peer = 0; peer < device_count; peer++)
    if (peer != instance->device && set_memory_access(instance, CONTROL_WORD, GRANULE, peer, true))
      has_all_peers = false;
  return has_all_peers;
}

static CUresult create_control_word(struct instance *instance, struct object *object,
                                    void **driver_handle) {
  (void)object;
  CUmemAllocationProp properties = {
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = instance->device}};
  CUmemGenericAllocationHandle memory;
  TRY(instance->driver.cuMemCreate(&memory, GRANULE, &properties, 0));
  CUresult result = instance->driver.cuMemMap(CONTROL_WORD, GRANULE, 0, memory, 0);
  instance->driver.cuMemRelease(memory);
  TRY(result);
  result = set_memory_access(instance, CONTROL_WORD, GRANULE, instance->device, true)
               ?: instance->driver.cuStreamWriteValue32_v2(instance->priority_stream, CONTROL_WORD, CONTROL_RUN, 0)
               ?: instance->driver.cuStreamSynchronize(instance->priority_stream);
  if (result) return instance->driver.cuMemUnmap(CONTROL_WORD, GRANULE), result;
  bool has_all_peers = share_with_peers(instance);
  if (instance == &first_instance) is_control_word_on_all_devices = has_all_peers;
  *driver_handle = instance;
  return CUDA_SUCCESS;
}

static void destroy_control_word(struct instance *instance, struct object *object,
                                 void *driver_handle) {
  (void)object;
  if (driver_handle == instance) instance->driver.cuMemUnmap(CONTROL_WORD, GRANULE);
}

static const struct object_kind control_word_kind = {.is_prebuilt = true,
                                                     .outlives_context = true,
                                                     .maps_memory = true,
                                                     .create = create_control_word,
                                                     .destroy = destroy_control_word};

static const char *init_hooks(struct instance *instance) {
  CUdeviceptr reserved = 0;  // so that the program cannot reserve CONTROL_WORD
  reserve_address_range(&reserved, GRANULE, 0, CONTROL_WORD, 0);
  struct object *control_word =
      reserved == CONTROL_WORD ? allocate_object(&control_word_kind, sizeof *control_word) : NULL;
  if (!control_word ||
      create_control_word(instance, control_word, &control_word->driver_handles[instance->slot]))
    return free(control_word), "the driver cannot map their control word";
  add_object(instance, control_word, NULL);
  return start_pause_thread() ? NULL : "no thread can be started";
}

// Under the big lock, as protection starts. A failure disables only the hooks.
void start_hooks(struct instance *instance) {
  const char *failure_reason = init_hooks(instance);
  if (failure_reason) {
    struct message message = {.kind = HOOKS_READY};
    COPY_TEXT(message.hooks_ready.reason, failure_reason);
    send_notification(message, -1);
  }
  hooks_enabled = !failure_reason;
}
