// The operator entry point, which runs on any number of worker threads.

struct Task {
  Shards shards;
  Offset size;
};

// Processes the whole stripes from byte `start` on, and returns the offset after the last. A
// program with several rows always runs first, so `start` is also a column index.
__device__ __forceinline__ Offset process_stripes(Offset argument, Offset start) {
  const Task &task = *reinterpret_cast<const Task *>(argument);
  const Offset end = ROWS == 1 ? task.size : task.size / (ROWS * CELL) * CELL;
  Offset address_bits = 0;
  for (unsigned i = 0; i < SHARDS; i++)
    address_bits |= reinterpret_cast<Offset>(task.shards.start[i]);
  const Offset vector_end = address_bits % sizeof(Vector) ? start : end - end % sizeof(Vector);
  const Offset thread = Offset{blockIdx.x} * blockDim.x + threadIdx.x;
  const Offset thread_count = Offset{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (Offset column = start + thread * sizeof(Vector); column < vector_end;
       column += thread_count * sizeof(Vector))
    program(Cells<Vector>(task.shards, column));
#pragma unroll 1
  for (Offset column = vector_end + thread; column < end; column += thread_count)
    program(Cells<Byte>(task.shards, column));
  return end * ROWS;
}
