// Detects hooks in an image, and extracts the address of their control word.
#pragma once

#include <stdbool.h>

#include "device.h"

typedef struct {
  CUdeviceptr control_address;  // 0 if the image has no hooks
  bool is_rejected;             // the image has hooks and a kernel named `refuses_hooks`
  bool has_few_registers;       // no hooks, and a kernel named `frugal`, whose register count hooks
                                // would raise
} Hooks;

CUresult find_hooks(const void *image, Hooks *hooks);

// For a running kernel.
CUdeviceptr fake_control_word(void);
CUresult poll_hook(void);  // the kernel must return any result other than CUDA_SUCCESS
