// The substitute for the per-thread default stream, on which no other thread can enqueue a wait.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"

CUstream get_per_thread_stream(void);

static inline bool is_per_thread(CUstream stream, bool by_default) {
  return stream == CU_STREAM_PER_THREAD || (by_default && !stream);
}
