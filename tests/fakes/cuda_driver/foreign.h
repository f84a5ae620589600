#pragma once

#include "device.h"

typedef void *Resolver(CUdeviceptr address, size_t size);

typedef struct {
  CUresult (*run)(const void *arguments, Resolver *memory);
  char arguments[512];
} ForeignLaunch;
