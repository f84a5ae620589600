// Turns the program's fills and copies into entries.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/stream.h"

CUresult record_fill(struct stream *stream, CUdeviceptr destination, unsigned value, unsigned width,
                     size_t count);
CUresult record_copy(struct instance *instance, struct stream *stream, CUdeviceptr destination,
                     CUdeviceptr source, size_t size, bool is_async);
CUresult record_step_write(CUdeviceptr destination);
CUresult drop_copy(CUdeviceptr destination, size_t size);
bool is_device_address(CUdeviceptr address);
