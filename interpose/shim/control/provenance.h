// Finds which file loaded code comes from. NVIDIA's proprietary libraries must not be patched, and
// an image does not identify its owner. So the supervisor checks the file that contains the image,
// and each file on the call stack: those libraries also load code that they have unpacked or
// compiled.
#pragma once

#include <stdbool.h>

#include "base/module_image.h"
#include "ipc/message.h"

bool is_hooking_allowed(const struct load_request *load, struct hook_report *report);
void record_link_provenance(const void *image, const char *path);
