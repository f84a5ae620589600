// The NVML calls that deliver Xids, for the fake driver's first GPU. The number in the file that
// FAKE_XID names is delivered once. The file FAKE_XID_READY is created when events are registered.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#pragma GCC visibility push(default)

enum { SUCCESS = 0, TIMEOUT = 10, XID_CRITICAL_ERROR = 8 };
struct event_data {
  void *device;
  unsigned long long type, data;
};
static char device;

int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlEventSetCreate(void **set) { return *set = &device, SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  return *handle = &device + index, SUCCESS;
}
int nvmlDeviceRegisterEvents(void) { return SUCCESS; }

int nvmlDeviceGetUUID(void *handle, char *uuid, unsigned size) {
  snprintf(uuid, size, "GPU-66616b65-2d67-7075-2d64-657669636530");  // "fake-gpu-device0"
  return handle != &device;
}

int nvmlEventSetWait_v2(void *set, struct event_data *event) {
  fclose(fopen(getenv("FAKE_XID_READY"), "w"));
  FILE *file = fopen(getenv("FAKE_XID"), "r");
  if (!file) return usleep(1000), TIMEOUT;
  *event = (struct event_data){set, XID_CRITICAL_ERROR, 0};
  int field_count = fscanf(file, "%llu", &event->data);
  fclose(file);
  return field_count == 1 ? unlink(getenv("FAKE_XID")) : TIMEOUT;
}
