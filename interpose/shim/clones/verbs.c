#include "clones/verbs.h"

#include <dlfcn.h>
#include <stdatomic.h>

#include "base/dynamic_library.h"

// The start of `struct ibv_context`.
struct verbs_context {
  void *device, *operations[32];
  int command_fd, event_fd;
};

static void *find_verbs_function(const char *name) {
  return call_next_dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), name);
}

static void replace_context(struct clone_verbs *verbs, struct verbs_context *old_context,
                            struct verbs_context *new_context) {
  for (unsigned i = 0; i < MAX_VERBS_DEVICES; i++)
    if (atomic_compare_exchange_strong(&verbs->contexts[i], &(struct verbs_context *){old_context},
                                       new_context))
      return;
}

struct verbs_context *open_verbs_device(struct clone_verbs *verbs, void *device) {
  struct verbs_context *(*open_device)(void *) = find_verbs_function("ibv_open_device");
  struct verbs_context *context = open_device(device);
  return replace_context(verbs, NULL, context), context;
}

int close_verbs_device(struct clone_verbs *verbs, struct verbs_context *context) {
  int (*close_device)(struct verbs_context *) = find_verbs_function("ibv_close_device");
  return replace_context(verbs, context, NULL), close_device(context);
}

int get_verbs_event(struct clone_verbs *verbs, struct verbs_context *context, void *event) {
  int (*get_event)(struct verbs_context *, void *) = find_verbs_function("ibv_get_async_event");
  wait_until_readable(verbs->threads, context->event_fd);
  return get_event(context, event);
}

void close_verbs_devices(struct clone_verbs *verbs) {
  for (unsigned i = 0; i < MAX_VERBS_DEVICES; i++)
    if (verbs->contexts[i]) close_verbs_device(verbs, verbs->contexts[i]);
}
