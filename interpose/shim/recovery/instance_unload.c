#include "recovery/instance_unload.h"

#include <pthread.h>

#include "clones/isolated_clone.h"
#include "core/collective_ops.h"
#include "core/dispatch.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"

_Atomic bool is_unloading;
static struct instance *queued_instances;  // newest first
static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;

static const char *get_reference_reason(const struct instance *instance) {
  return instance->has_shared_pointers ? "the program may hold pointers into it" : NULL;
}

static void keep_loaded(struct instance *instance, const char *reason) {
  trim_isolated_clone(instance->isolated_clone);
  struct message message = {.kind = NOT_UNLOADED};
  COPY_TEXT(message.not_unloaded.reason, reason);
  send_notification(message, -1);
}

// Call after `shut_down_instance` has succeeded.
void queue_unload(struct instance *instance) {
  if (!instance->isolated_clone) return;
  const char *reason = get_reference_reason(instance);
  if (reason) return keep_loaded(instance, reason);
  disable_driver_functions(instance);
  pthread_mutex_lock(&queue_lock);
  instance->next_queued = queued_instances;
  queued_instances = instance;
  pthread_mutex_unlock(&queue_lock);
}

static void unload_instance(struct instance *instance) {
  const char *reason = is_instance_in_use(instance) || instance->direct_call_count
                           ? "a thread is blocked in it"
                           : get_reference_reason(instance)
                                 ?: unload_isolated_clone(instance->isolated_clone);
  if (reason) keep_loaded(instance, reason);
  if (!reason) collective_ops.unregister_nccl(instance);
  instance->isolated_clone = NULL;
}

// It takes the loader's lock, so the caller must hold no lock that a recovery needs.
void unload_queued_instances(bool should_skip_newest) {
  pthread_mutex_lock(&queue_lock);
  struct instance **link =
      should_skip_newest && queued_instances ? &queued_instances->next_queued : &queued_instances;
  struct instance *instance = *link;
  *link = NULL;
  pthread_mutex_unlock(&queue_lock);
  is_unloading = true;
  for (; instance && !is_exiting; instance = instance->next_queued) unload_instance(instance);
  is_unloading = false;
}
