#include "core/device.h"

#include <string.h>

#include "core/instance.h"
#include "ipc/supervisor_client.h"

struct primary_context primary_context;
_Atomic CUdevice claimed_device = NO_DEVICE;
CUcontext _Atomic context_handles[MAX_DEVICES];

CUdevice selected_device;
static char model[128];

void init_device_selection(struct instance *instance) {
  selected_device = instance->device = primary_context.device;
  instance->driver.cuDeviceGetName(model, sizeof model, primary_context.device);
}

// Returns a failure reason, or NULL. Loaded code and the libraries' kernel choices are valid only
// on the same GPU model. `first_instance` can describe devices even when it is dead.
const char *select_device(CUdevice device) {
  char other_model[sizeof model];
  if (first_instance.driver.cuDeviceGetName(other_model, sizeof other_model, device))
    return "the program cannot see that GPU";
  if (strcmp(other_model, model)) return "that GPU is of another model";
  selected_device = device;
  return NULL;
}

bool select_spare_device(void) {
  return shim_config->spare_device != NO_DEVICE && shim_config->spare_device != selected_device &&
         !select_device(shim_config->spare_device);
}

// Any handle that is not in `context_handles` counts as that of the protected context.
CUdevice get_context_device(CUcontext virtual_handle) {
  for (CUdevice device = 0; virtual_handle && device < MAX_DEVICES; device++)
    if (context_handles[device] == virtual_handle) return device;
  return primary_context.device;
}

// Returns 0 if the driver does not support `attribute`.
int get_device_attribute(struct instance *instance, CUdevice_attribute attribute) {
  int value = 0;
  instance->driver.cuDeviceGetAttribute(&value, attribute, instance->device);
  return value;
}
