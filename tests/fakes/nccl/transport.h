// The driver resources that a communicator holds, acquired with the calls that NCCL makes. They
// carry no data.
#pragma once

#include <stdbool.h>

#include "../cuda_driver/device.h"

#define DRIVER(name) ((__typeof__(name) *)get_driver_function(#name))

typedef struct {
  CUdeviceptr buffer, host_buffer;
  CUmemGenericAllocationHandle multicast;
} Transport;

void *get_driver_function(const char *name);
CUresult open_transport(Transport *transport);
CUresult close_transport(Transport *transport);
