// The primary context, and the GPU that new instances use. After a migration the program keeps its
// original device ordinal, and every call swaps the two ordinals.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"

struct primary_context {
  _Atomic CUdevice device;  // this and the next change if protection moves to another GPU
  _Atomic CUcontext virtual_handle;

  bool has_pageable_access;  // with HMM or ATS
  unsigned retain_count;
  _Atomic unsigned generation;     // incremented when the program destroys the context
  _Atomic bool has_second_device;  // the program has created state on another GPU
};

extern struct primary_context primary_context;

// The first GPU on which the program created state, or NO_DEVICE. See api/device_claim.h.
extern _Atomic CUdevice claimed_device;
// The virtual handle of each primary context that the program has retained, by ordinal.
extern CUcontext _Atomic context_handles[MAX_DEVICES];

CUdevice get_context_device(CUcontext virtual_handle);
int get_device_attribute(struct instance *instance, CUdevice_attribute attribute);

extern CUdevice selected_device;

void init_device_selection(struct instance *instance);
const char *select_device(CUdevice device);
bool select_spare_device(void);

// Translates a device ordinal from the program's to the instance's, or back.
static inline CUdevice swap_device(const struct instance *instance, CUdevice device) {
  return device == primary_context.device ? instance->device
         : device == instance->device     ? primary_context.device
                                          : device;
}

static inline void swap_location(const struct instance *instance, CUmemLocation *location) {
  if (location->type == CU_MEM_LOCATION_TYPE_DEVICE)
    location->id = swap_device(instance, location->id);
}
