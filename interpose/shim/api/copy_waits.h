// Waits, outside the big lock, for the work ahead of a copy that would block.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "record/batch.h"

CUresult wait_before_copy(CUstream stream, CUdeviceptr destination, CUdeviceptr source,
                          bool is_async);
CUresult wait_before_copy_2d(CUstream stream, const CUDA_MEMCPY2D *copy, bool is_async);
CUresult wait_before_attributed_copy(CUstream stream, CUdeviceptr destination, CUdeviceptr source,
                                     size_t size, const CUmemcpyAttributes *attributes);
CUresult wait_before_attributed_copy_3d(CUstream stream, const CUDA_MEMCPY3D_BATCH_OP *copy);
CUresult wait_before_copy_3d(CUstream stream, const CUDA_MEMCPY3D *copy, bool is_async);
CUresult wait_before_batch(CUstream stream, const struct copy_batch *batch);
