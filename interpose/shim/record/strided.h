// Copies and fills in two and three dimensions. Each row is recorded as a one-dimensional entry.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/stream.h"

struct copy_operand {
  CUdeviceptr address;
  size_t pitch, height;
};

#define COPY_OPERAND(copy, end, z, height)                                        \
  (struct copy_operand) {                                                         \
    (copy->end##MemoryType == CU_MEMORYTYPE_HOST ? (CUdeviceptr)copy->end##Host   \
                                                 : copy->end##Device) +           \
        ((z) * (height) + copy->end##Y) * copy->end##Pitch + copy->end##XInBytes, \
        copy->end##Pitch, height                                                  \
  }

CUresult record_attributed_copy(struct instance *instance, struct stream *stream,
                                CUdeviceptr destination, CUdeviceptr source, size_t size,
                                const CUmemcpyAttributes *attributes);
CUresult record_attributed_copy_3d(struct instance *instance, struct stream *stream,
                                   const CUDA_MEMCPY3D_BATCH_OP *copy);
CUresult record_copy_2d(struct instance *instance, struct stream *stream, const CUDA_MEMCPY2D *copy,
                        bool is_async);
CUresult record_copy_3d(struct instance *instance, struct stream *stream, const CUDA_MEMCPY3D *copy,
                        bool is_async);
CUresult record_fill_2d(struct stream *stream, CUdeviceptr destination, size_t pitch,
                        unsigned value, unsigned width, size_t count, size_t height);
CUresult drop_entries_on_error(CUresult result, size_t previous_size);
bool needs_synchronization(const CUDA_MEMCPY3D_BATCH_OP *copy);
bool has_pointer_operands(const CUDA_MEMCPY3D_BATCH_OP *copy);
CUDA_MEMCPY3D_BATCH_OP describe_copy(CUdeviceptr destination, CUdeviceptr source, size_t size,
                                     const CUmemcpyAttributes *attributes);
