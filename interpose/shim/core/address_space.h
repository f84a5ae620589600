// The arena is one address range, the same in every instance. Its first part holds all chunks; the
// rest is for the program's own reservations.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "base/macros.h"

#ifndef ARENA  // overridden for ThreadSanitizer, which restricts the address space
#define ARENA ((CUdeviceptr)0x200000000000)
#define ARENA_BYTES ((size_t)8 << 40)
#define CHUNK_SPACE_BYTES ((size_t)1 << 40)
#endif
#define GRANULE (2 * MIB)

static inline bool is_in_arena(CUdeviceptr address) { return address - ARENA < ARENA_BYTES; }
static inline bool is_chunk_address(CUdeviceptr address) {
  return address - ARENA < CHUNK_SPACE_BYTES;
}

struct mapped_range {
  CUdeviceptr address, base_address;
  size_t size;
};
