// Live across the barriers: pointers into two buffers, offsets and a generic pointer into shared
// memory, a local array and predicates. One thread exits immediately and one half-way.
struct Job {
  int rounds;
  const unsigned *weights;
};
extern "C" __global__ void k(unsigned *out, Job job) {
  __shared__ unsigned ring[8];
  extern __shared__ unsigned short extra[];
  unsigned history[8], t = threadIdx.x + blockDim.x * threadIdx.y;
  unsigned block = blockIdx.x + gridDim.x * blockIdx.y, value = t + 100 * block;
  out += 8 * block + t;
  for (int i = 0; i < 8; ++i) history[i] = i * t;
  ring[t] = extra[t] = t;
  if (t == 0) return;
  unsigned *generic = &ring[7 - t];
  asm("mov.b64 %0, %0;" : "+l"(generic));
  const unsigned *weight = job.weights;
#pragma unroll 1
  for (int round = 0; round < job.rounds; ++round) {
    __syncthreads();
    value = value * *weight++ + *generic + extra[t ^ 1] + history[value % 8];
    history[round % 8] = value;
    __syncthreads();
    ring[t] = value;
    extra[t] += value >> 3;
    *out += value;
    if (t == 5 && round == 4) return;
  }
}
