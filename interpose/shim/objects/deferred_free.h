// Frees an allocation after queued work has finished, or after open captures have ended.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"

CUresult free_allocation(CUdeviceptr address, bool waits_during_capture);
CUresult run_deferred_frees(void);
