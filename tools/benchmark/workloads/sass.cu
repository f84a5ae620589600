// The kernels of sass.py and tests/gpu/test_sass.py.

typedef unsigned long long u64;
#define KERNEL extern "C" __global__ void
__device__ u64 get_time_ns() {
  u64 t;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));
  return t;
}
__device__ unsigned mix(unsigned x) {
#pragma unroll
  for (int i = 0; i < 16; i++) x = (x ^ x >> 15) * 2654435761u + i;
  return x;
}
__device__ unsigned get_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ __noinline__ unsigned exchange(unsigned x) {
  __shared__ unsigned cell[256];
  cell[threadIdx.x] = x;
  __syncthreads();
  x = cell[(threadIdx.x * 7 + 33) % 256];
  __syncthreads();
  return x;
}

KERNEL store(unsigned *out, u64 n) { out[get_index()] = n; }
KERNEL guarded_store(unsigned *out, u64 n) {
  if (get_index() < n) out[get_index()] = n;
}

// Keeps as many predicates as it can alive across its barriers, and calls out to assert.
KERNEL predicates(unsigned *out, u64 rounds) {
  __shared__ unsigned cell[2][256];
  unsigned x = get_index();
  for (unsigned i = 0; i < rounds; i++) {
    bool p[7];
#pragma unroll
    for (int k = 0; k < 7; k++) p[k] = x * (2 * k + 3) > 0x80000000u;
    x += i;
#pragma unroll
    for (int k = 0; k < 14; k++) {
      cell[k % 2][threadIdx.x] = x;
      __syncthreads();
      x = cell[k % 2][255 - threadIdx.x];
      x = p[k % 7] ? x * 5 + k : x ^ x >> 3;
    }
  }
  assert(rounds != 999);
  out[get_index()] = x;
}
KERNEL callee(unsigned *out, u64 rounds) {
  unsigned x = get_index();
  for (unsigned i = 0; i < rounds; i++) x += __shfl_xor_sync(~0u, exchange(mix(x)), 5);
  out[get_index()] = x;
}
KERNEL divergent(unsigned *out, u64 rounds) {
  unsigned x = get_index();
  for (unsigned i = 0; i < rounds; i++) {
    x = mix(x);
    if (x % 4096 == 0) return;
    if (x % 4096 == 1) {
      out[get_index()] = i;
      return;
    }
  }
  out[get_index()] = x;
}

// Each block records when its longest stop began and ended.
KERNEL long_blocks(unsigned *out, u64 *stops, u64 rounds) {
  unsigned x = get_index();
  u64 last = get_time_ns(), from = 0, to = 0;
#pragma unroll 1
  for (unsigned i = 0; i < rounds; i++) {
    x = mix(x);
    __syncthreads();
    u64 t = get_time_ns();
    if (t - last > to - from) from = last, to = t;
    last = t;
  }
  out[get_index()] = x;
  if (threadIdx.x == 0) stops[2 * blockIdx.x] = from, stops[2 * blockIdx.x + 1] = to;
}
KERNEL short_blocks(u64 *timestamps) {
  if (threadIdx.x == 0) timestamps[blockIdx.x] = get_time_ns();
}
// Not hooked. It pauses the others after 3 ms and for 20, timed by the clock that they read.
KERNEL pause_others(volatile unsigned *control, u64 *times) {
  u64 start = get_time_ns();
  while (get_time_ns() < start + 3000000) {
  }
  times[0] = get_time_ns(), *control = 1;
  while (get_time_ns() < start + 23000000) {
  }
  times[1] = get_time_ns(), *control = 0;
}

KERNEL hang_at_barrier(unsigned *out) {
  unsigned x = get_index();
  __shared__ unsigned is_late;
  for (u64 deadline = get_time_ns() + 3000000000ull;; x = mix(x)) {
    if (threadIdx.x == 0) is_late = get_time_ns() > deadline;
    __syncthreads();
    if (is_late) break;
    __syncthreads();
  }
  out[get_index()] = x;
}
KERNEL hang_on_flag(volatile unsigned *flag) {
  for (u64 deadline = get_time_ns() + 3000000000ull; !*flag && get_time_ns() < deadline;) {
  }
}
