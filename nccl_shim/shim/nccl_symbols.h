// The exports whose signatures are unknown, and the look-up of all NCCL exports by name.
#pragma once

#include <stdbool.h>

bool find_nccl_function(void *library, const char *name, void **result);
