// Retries an allocation after releasing memory that the shim holds.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "core/dispatch.h"

void wait_for_standby_memory(size_t size);
bool reclaim_memory(size_t size, int failure_count);

// Evaluates `call` under the big lock, and retries it while `reclaim_memory` can release memory.
#define ALLOCATE_WITH_RETRY(size, call)                                                  \
  ({                                                                                     \
    CUresult allocated;                                                                  \
    wait_for_standby_memory(size);                                                       \
    for (int failure_count = 0; (allocated = LOCKED(call)) == CUDA_ERROR_OUT_OF_MEMORY;) \
      if (!reclaim_memory(size, failure_count++)) break;                                 \
    allocated;                                                                           \
  })

void wait_until_memory_stable(void);
