// Synchronizes the context outside the big lock, unless a capture is open.
#pragma once

#include "base/driver.gen.h"

CUresult wait_for_gpu(void);
CUresult wait_before_capture(void);
CUresult wait_before_release(void);
