// What core/state.c needs from the rest of the shim, so that it can be loaded alone.
#include "core/callbacks.h"
#include "core/dispatch.h"
#include "ipc/supervisor_client.h"

static void ignore_event(void) {}

const struct core_callbacks core_callbacks = {.on_protection_lost = ignore_event};
struct instance *_Atomic active_instance;

void lock(void) {}
void unlock(void) {}
void send_notification(struct message message, int fd) {}
