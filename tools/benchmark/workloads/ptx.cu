// The kernels of ptx.py and tests/gpu/test_ptx.py.

extern "C" __global__ void one_store(unsigned *out, unsigned value) {
  out[blockIdx.x * 256 + threadIdx.x] = value;
}

// Almost nothing but barriers: the worst case for their hooks.
extern "C" __global__ void barrier_loop(unsigned *progress, unsigned rounds) {
  for (unsigned round = 0; round < rounds; ++round) {
    if (threadIdx.x == 0) __stcg(progress + blockIdx.x, round);
    __syncthreads();
  }
}

extern "C" __global__ void short_blocks(unsigned *progress, unsigned) {
  if (threadIdx.x == 0) __stcg(progress + blockIdx.x % 512, blockIdx.x);
}

// ptxas fuses these two across the barrier unless something is put between them.
extern "C" __global__ void fused(float *out) {
  float x = blockIdx.x * 256 + threadIdx.x;
  asm volatile("mul.f32 %0, %0, 0f3FAAAAAB;" : "+f"(x));
  __syncthreads();
  asm volatile("add.f32 %0, %0, 0f3DCCCCCD;" : "+f"(x));
  out[blockIdx.x * 256 + threadIdx.x] = x;
}

// Shared memory of both kinds, local memory, a generic pointer, and threads that leave early.
extern "C" __global__ void mixed_state(unsigned *out, unsigned rounds) {
  __shared__ unsigned ring[256];
  extern __shared__ unsigned extra[];
  unsigned history[8], t = threadIdx.x, value = blockIdx.x * 256 + t;
  out += value;
  for (int i = 0; i < 8; ++i) history[i] = i * t;
  ring[t] = extra[t] = t;
  __syncthreads();
  if (t == 0 || t >= 220) return;
  unsigned *generic = &ring[255 - t];
  asm("mov.b64 %0, %0;" : "+l"(generic));
  for (unsigned round = 0; round < rounds; ++round) {
    value = value * 747796405 + *generic + extra[t ^ 1] + history[value >> 29];
    history[round % 8] = value;
    __syncthreads();
    ring[t] = value;
    extra[t] += value >> 3;
    __syncthreads();
  }
  *out = value;
}

// Both hangs end 3 seconds after the first block began. words[0] is never set.
__device__ unsigned long long get_time_ns() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

__device__ unsigned long long get_deadline(unsigned long long *words) {
  unsigned long long own = get_time_ns() + 3000000000, first = atomicCAS(words + 1, 0, own);
  return first ? first : own;
}

extern "C" __global__ void hang_at_barrier(unsigned long long *words) {
  unsigned long long end = get_deadline(words);
  while (__syncthreads_and(get_time_ns() < end)) {
  }
}

extern "C" __global__ void hang_in_spin(unsigned long long *words) {
  unsigned long long end = get_deadline(words);
  while (!*(volatile unsigned long long *)words && get_time_ns() < end) {
  }
}
