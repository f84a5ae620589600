// Loads code with hooks. The supervisor patches the image. After any failure, the caller loads the
// original image instead.
#pragma once

#include <stdbool.h>

#include "base/module_image.h"

bool load_with_hooks(const struct load_request *load);
