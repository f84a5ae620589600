// Checkpointable kernels with calls, constant memory, an asynchronous copy, or no parameters.
extern "C" int printf(const char *, ...);
__constant__ double table[64];
__device__ __noinline__ float helper(float x) { return x * x; }
extern "C" __global__ __launch_bounds__(64) void k(double *out, char n) {
  __shared__ float4 tile[64];
  double sum = 0;
  const double *next = table + threadIdx.x;
  for (char i = 0; i < n; ++i) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(
                     (unsigned)__cvta_generic_to_shared(tile + i)),
                 "l"(out));
    __syncthreads();
    sum += helper(tile[i].x) * *next++;
  }
  printf("%f", sum);
}
extern "C" __global__ void bare() { __syncthreads(); }
