// The kernel entry point. The first `vector_count` threads each process a vector, and the others a
// byte.

extern "C" __global__ void combine(const Shards shards, Offset vector_count, Offset thread_count) {
  const Offset thread = Offset{blockIdx.x} * blockDim.x + threadIdx.x;
  if (thread < vector_count) {
    program(Cells<Vector>(shards, thread * sizeof(Vector)));
  } else if (thread < thread_count) {
    program(Cells<Byte>(shards, vector_count * sizeof(Vector) + thread - vector_count));
  }
}
