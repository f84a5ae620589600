// A kernel for each kind of site, and for each reason to decline one.
#define KERNEL extern "C" __global__ void

__device__ __noinline__ int exchange(int x) {
  __shared__ int cell[256];
  cell[threadIdx.x] = x;
  __syncthreads();
  return cell[255 - threadIdx.x];
}

KERNEL nothing() {}

KERNEL guarded(int *data, unsigned count) {
  if (threadIdx.x < count) data[threadIdx.x] = 1;
}

KERNEL calls(int *data) { data[threadIdx.x] = exchange(data[threadIdx.x]) + 1; }

KERNEL asserts(int *data) {
  assert(data);
  __syncthreads();
  data[threadIdx.x] = 1;
}

KERNEL waits(volatile int *flag) {
  while (!*flag) {
  }
}

KERNEL hangs() {
  for (;;) asm volatile("");
}

KERNEL works(int *data, int count) {
#pragma unroll 1
  for (int i = 0; i < count; i++) data[i] += i;
}

struct Wide {
  int values[1000];
};
KERNEL wide(int *data, Wide from) { data[threadIdx.x] = from.values[999]; }

// Has all seven predicates live at a barrier.
KERNEL crowded(unsigned *data, unsigned rounds) {
  unsigned x = data[threadIdx.x];
  bool p[7];
  for (int k = 0; k < 7; k++) p[k] = x * (2 * k + 3) > 0x80000000u;
#pragma unroll 1
  for (unsigned i = 0; i < rounds; i++) {
    __syncthreads();
    for (int k = 0; k < 7; k++) x = p[k] ? x * 5 + k : x ^ x >> 3;
  }
  data[threadIdx.x] = x;
}

KERNEL votes(int *data) { data[threadIdx.x] = __syncthreads_count(data[threadIdx.x]); }

KERNEL numbered(int barrier) { asm volatile("bar.sync %0;" : : "r"(barrier + threadIdx.x / 32)); }

KERNEL stacked(int *data) {
  int local[64];
  for (int i = 0; i < 64; i++) local[data[i] & 63] = i;
  data[0] = local[data[64] & 63];
}

KERNEL allocates(int **out, int size) {
  unsigned long long local;
  asm volatile("alloca.u64 %0, %1;" : "=l"(local) : "l"((unsigned long long)size));
  *out = (int *)local;
}

#if __CUDA_ARCH__ >= 900
KERNEL asynchronous() {
  __shared__ unsigned long long barrier;
  asm volatile("mbarrier.init.b64 [%0], 1;" : : "l"(&barrier));
  __syncthreads();
}
#endif
