// Compiles to a wide range of PTX syntax: initialisers, calls, strings and vectors.
extern "C" int printf(const char *, ...);
__device__ int table[2][2] = {{1, 2}, {3, 4}};
__device__ int *pointer = &table[1][0];
__device__ __noinline__ int twice(int x) {
  __syncthreads();
  return 2 * x;
}
__device__ int (*chosen)(int) = twice;
extern "C" __global__ __launch_bounds__(128, 2) void k(float4 *out, int n) {
  __shared__ float tile[128];
  tile[threadIdx.x] = chosen(n) + *pointer;
  __syncthreads();
  if (n < 0) printf("bad; {%d}\n", n);
  out[threadIdx.x] = make_float4(tile[n], 1.5f, 0, 0);
}
