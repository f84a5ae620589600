// Macros and helpers that every layer uses.
#pragma once

#include <stddef.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define ARRAY_LENGTH(array) (sizeof(array) / sizeof *(array))
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)

static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
static inline size_t get_page_size(void) { return sysconf(_SC_PAGESIZE); }
