// The prelude of the worker and of every operator. All threads of the grid call an operator
// together. An operator is in its own module but runs in the worker's kernel, so it has the
// worker's registers and stack, and no shared or constant memory of its own.
//
// An operator lives in a module of its own but runs in the worker's kernel. So it has the worker's
// registers and stack, and no shared or constant memory of its own.

#pragma once

typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;

#include "layout.h"

typedef void (*Operator)(uint64_t argument);

// The host reads NAME_address to put the operator in the table. NAME_anchor is never launched, but
// the linker and the driver drop any callee that no kernel leads to.
#define OPERATOR(name)                                                 \
  __device__ __noinline__ void name(uint64_t argument);                \
  extern "C" {                                                         \
  __device__ Operator name##_address = name;                           \
  __global__ void name##_anchor(uint64_t argument) { name(argument); } \
  }                                                                    \
  __device__ void name(uint64_t argument)
