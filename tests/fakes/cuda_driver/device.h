// The interface for native kernels. Images are never interpreted: every module holds every
// kernel and global that a file in this directory has added from a constructor.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#define FAKE_MAX_PARAMS 16

typedef struct {
  const char *name;
  // Ends at the first zero. Packed as C packs a struct: each is aligned to the largest power of
  // two, up to 8, that divides its size.
  size_t param_sizes[FAKE_MAX_PARAMS];
  // Runs once per launch, whatever the grid. Any error that it returns becomes sticky, but
  // CUDA_ERROR_NOT_READY means that it has not finished: other streams continue, and it is run
  // again.
  CUresult (*run)(const void *packed_params);
} FakeKernel;

typedef struct {
  const char *name;
  size_t size;
  const void *initial;
} FakeGlobal;

// Both store the pointer without copying its target.
void fake_add_kernel(const FakeKernel *kernel);
void fake_add_global(const FakeGlobal *global);

// For a running kernel: the bytes at a device address, or NULL unless all of them are mapped. The
// pointer is valid until the kernel returns.
void *fake_memory(CUdeviceptr address, size_t size);

// For a running kernel: the device address of a global of its own module, or 0.
CUdeviceptr fake_global(const char *name);
