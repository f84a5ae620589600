// Unloads a module whose kernels may be in graphs that the standby is building.
#pragma once

#include "base/driver.gen.h"

CUresult record_module_unload(void *module);
