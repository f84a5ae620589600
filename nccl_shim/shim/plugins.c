#include "plugins.h"

#include <stdio.h>
#include <string.h>

#include "base/macros.h"
#include "coordinator_client.h"

// Tuner and environment plugins only supply values, so they can be shared.
static const struct {
  const char *symbol_prefix, *variable;
} unsupported_plugins[] = {
    {"ncclNetPlugin_v", "NCCL_NET_PLUGIN"},
    {"ncclGinPlugin_v", "NCCL_GIN_PLUGIN"},
    {"ncclRmaPlugin_v", "NCCL_RMA_PLUGIN"},
    {"ncclProfiler_v", "NCCL_PROFILER_PLUGIN"},
};

_Atomic bool is_plugin_loaded;

// Call when dlsym has found `name`. NCCL loads its plugins while it creates a communicator, so the
// job's protection ends before a standby communicator is built.
void check_plugin_symbol(const char *name) {
  if (strstr(name, "Plugin_v")) is_plugin_loaded = true;
  for (size_t i = 0; i < ARRAY_LENGTH(unsupported_plugins); i++) {
    const char *prefix = unsupported_plugins[i].symbol_prefix;
    if (strncmp(name, prefix, strlen(prefix))) continue;
    char reason[200];
    snprintf(reason, sizeof reason,
             "NCCL loads a plugin (%.32s) that a standby cannot share; if the job does not need "
             "it, set %s=none for protection",
             name, unsupported_plugins[i].variable);
    disable_job_protection(reason);
  }
}
