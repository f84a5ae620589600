// The kernels of faults.py, scan.py and suspension.py.

typedef unsigned long long u64;

static __device__ u64 get_time_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void read_clock(u64 *out) { *out = get_time_ns(); }

static __device__ void overwrite_until(u64 deadline, unsigned char *target, u64 size) {
  if (!__syncthreads_and(get_time_ns() < deadline)) return;
  for (u64 i = threadIdx.x; i < size; i += blockDim.x) target[i] = 0x7F - i;
  __threadfence_system();
  __syncthreads();
  *reinterpret_cast<volatile int *>(8) = 0;
}

extern "C" __global__ void overwrite_and_fault(u64 deadline, unsigned char *target, u64 size) {
  overwrite_until(deadline, target, size);
}

extern "C" __global__ void overwrite_and_fault_when(u64 *deadline, unsigned char *target,
                                                    u64 size) {
  overwrite_until(*deadline, target, size);
}

extern "C" __global__ void misaligned_once(u64 deadline, char *words) {
  if (get_time_ns() < deadline) *reinterpret_cast<volatile u64 *>(words + threadIdx.x) = 1;
}

extern "C" __global__ void trap_once(u64 deadline, u64 *words) {
  if (get_time_ns() < deadline) words[1] = 0, __trap();
}

extern "C" __global__ void hang_once(u64 deadline, u64 *words) {
  if (get_time_ns() >= deadline) return;
  words[1] = 0;
  while (get_time_ns() < deadline + 6'000'000'000) continue;
}

extern "C" __global__ void add_indices(u64 *words, u64 count) {
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    words[i] += i;
}

extern "C" __global__ void always_faults(volatile int *address) { *address = 0; }

extern "C" __global__ void fill_with_noise(u64 *words, u64 count) {
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    u64 mixed = (i + 1) * 0x9E3779B97F4A7C15;
    words[i] = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9;
  }
}

// The ceiling for a scan: it reads every word and does almost no arithmetic.
extern "C" __global__ void read_all(uint4 *words, u64 count) {
  unsigned folded = 0;
#pragma unroll 8
  for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    const uint4 word = __ldcs(words + i);
    folded ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  if (folded == 0x5EED5EED && count == 1) words->x = folded;
}
