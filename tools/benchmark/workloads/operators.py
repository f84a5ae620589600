"""Sources of operators for the resident worker. The first two are format strings."""

COUNTER_SOURCE = """OPERATOR(tally) {
  if (blockIdx.x == 0 && threadIdx.x == 0) *reinterpret_cast<uint64_t *>(argument) += %d;
}"""
MANY_REGISTERS_SOURCE = """OPERATOR(tally) {
  volatile uint32_t *words = reinterpret_cast<volatile uint32_t *>(argument) + threadIdx.x * %(n)d;
  uint32_t held[%(n)d];
  _Pragma("unroll") for (int i = 0; i < %(n)d; i++) held[i] = words[i];
  _Pragma("unroll") for (int i = 0; i < %(n)d; i++) words[i] = held[%(n)d - 1 - i];
}"""
MATH_SOURCE = """__device__ float scale = 2;
__device__ __noinline__ float scaled(float x, uint64_t n) { return x * scale * ((n + 1) / n); }
OPERATOR(waves) {
  float &value = reinterpret_cast<float *>(argument)[blockIdx.x * blockDim.x + threadIdx.x];
  switch (threadIdx.x % 4) {
    case 0: value = sinf(value * 65536 * 16); break;
    case 1: value = pow(1.1, static_cast<double>(value)); break;
    case 2: value = scaled(value, argument); break;
  }
}"""
