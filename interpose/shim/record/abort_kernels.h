// A launch that finds its stream's queue full, at about a thousand entries, waits with the driver's
// lock held. Nothing else can be launched then, not even a fault that would end the wait.
//
// So if the shim may have to force a fault, a deep queue gets an abort kernel in advance. The
// stream writes a marker every ENTRIES_PER_MARKER entries. The abort kernel waits for that marker
// on `abort_stream`, and then faults only if it was triggered, which needs only stores to host
// memory. It waits only for work that the program has queued, so it does not delay
// cuCtxSynchronize.
#pragma once

#include <stddef.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/stream.h"

CUresult launch_urgent_fault(struct instance *instance, CUstream stream);
CUresult force_fault(struct instance *instance);
void count_parameter_entries(struct stream *stream, size_t parameter_bytes);
CUresult arm_abort_kernels(struct instance *instance, struct stream *stream);
void trigger_abort_kernels(struct instance *instance);
void release_abort_kernels(void);
void expire_abort_kernels(void);
