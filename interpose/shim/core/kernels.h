// The shim's own kernels. They are PTX, so that building it takes no CUDA compiler.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"

struct copy_range {
  CUdeviceptr address;
  uint32_t size, offset;
};

enum { RANGES_PER_LAUNCH = 240 };

CUresult load_shim_kernels(struct instance *instance);
CUresult launch_fault(struct instance *instance, CUstream stream);
CUresult launch_abort_kernel(struct instance *instance);
CUresult create_priority_stream(struct instance *instance, CUstream *stream);
CUresult launch_gather(struct instance *instance, CUstream stream, CUdeviceptr shadow,
                       bool is_restore, struct copy_range ranges[RANGES_PER_LAUNCH],
                       unsigned count);
