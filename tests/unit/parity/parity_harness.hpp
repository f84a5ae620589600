// Enough of CUDA to run a parity kernel's own source on the host, one thread after another.

#include <stdint.h>

#define __device__
#define __global__
#define __forceinline__ inline

static struct {
  unsigned x;
} gridDim, blockIdx, blockDim, threadIdx;

// Takes its arguments as cuLaunchKernel does. Blocks run backwards, since a GPU promises no order.
template <class Shards, class Offset>
void launch(void (*kernel)(Shards, Offset, Offset), unsigned blocks, unsigned threads,
            void **arguments) {
  blockDim.x = threads;
  for (blockIdx.x = blocks; blockIdx.x--;) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
      kernel(*static_cast<Shards *>(arguments[0]), *static_cast<Offset *>(arguments[1]),
             *static_cast<Offset *>(arguments[2]));
    }
  }
}

// A call of `name` has every thread of a small worker run the operator.
#define OPERATOR(name)                                                                        \
  static void name##_thread(uint64_t argument);                                               \
  extern "C" void name(uint64_t argument) {                                                   \
    gridDim.x = 3, blockDim.x = 8;                                                            \
    for (blockIdx.x = gridDim.x; blockIdx.x--;)                                               \
      for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) name##_thread(argument); \
  }                                                                                           \
  static void name##_thread(uint64_t argument)

#define LAUNCHER(name, kernel)                                                \
  extern "C" void name(unsigned blocks, unsigned threads, void **arguments) { \
    launch(kernel, blocks, threads, arguments);                               \
  }
