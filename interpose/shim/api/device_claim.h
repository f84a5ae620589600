// Decides which GPU is protected. Protection starts on the first whose context is retained. The
// first call that creates state on a GPU claims it, and protection moves there if necessary. State
// on any other GPU then ends protection.
#pragma once

#include "base/driver.gen.h"
#include "core/device.h"
#include "core/dispatch.h"

void claim_device(CUdevice device);

// Call before any driver call that creates state in the current context, outside `enter`.
static inline void claim_current_device(void) {
  if (__builtin_expect(thread.current_device != claimed_device, 0) && thread.context_depth)
    claim_device(thread.current_device);
}
