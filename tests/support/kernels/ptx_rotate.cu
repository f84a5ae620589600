// Threads exchange values between barriers, so a block that is split gives a wrong result.
extern "C" __global__ void k(unsigned *out, int rounds) {
  __shared__ unsigned ring[4];
  unsigned value = threadIdx.x + 10 * blockIdx.x;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    ring[threadIdx.x] = value;
    __syncthreads();
    value = 3 * ring[(threadIdx.x + 1) % 4] + round;
    __syncthreads();
  }
  out[4 * blockIdx.x + threadIdx.x] = value;
}
