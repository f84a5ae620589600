// Copies large buffers with several threads, since one reaches a fraction of the memory bandwidth.
#pragma once

#include <stddef.h>

void copy_in_parallel(char *destination, const char *source, size_t size);
