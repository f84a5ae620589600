// A fake for libibverbs.so.1. Each open device has two descriptors, and never has an event.
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define API __attribute__((visibility("default")))

struct ibv_context {
  void *device, *ops[32];
  int cmd_fd, async_fd;
};

API struct ibv_context *ibv_open_device(void *device) {
  struct ibv_context *context = malloc(sizeof *context);
  *context = (struct ibv_context){device, .cmd_fd = eventfd(1, 0), .async_fd = eventfd(0, 0)};
  return context;
}

API int ibv_close_device(struct ibv_context *context) {
  close(context->cmd_fd), close(context->async_fd);
  return free(context), 0;
}

API int ibv_get_async_event(struct ibv_context *context, void *event) {
  return eventfd_read(context->async_fd, event);
}
