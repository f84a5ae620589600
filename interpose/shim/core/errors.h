// Classifies and propagates the driver's errors.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"

#define TRY(call)                                \
  do {                                           \
    CUresult failure = (call);                   \
    if (failure != CUDA_SUCCESS) return failure; \
  } while (0)

bool is_sticky_error(CUresult error);
