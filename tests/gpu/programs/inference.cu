// The kernels of inference.py. Each runs as one thread, and does what its namesake in
// tests/fakes/cuda_driver/kernels.c does, so that the programs also run on the fake driver.

typedef unsigned long long u64;

extern "C" {
__device__ unsigned counter = 100, idle0 = 100;

__global__ void fill(unsigned *destination, u64 count, u64 value) {
  for (u64 i = 0; i < count; i++) destination[i] = value + i;
}

__global__ void mix(unsigned *destination, const unsigned *source, u64 count, u64 key) {
  for (u64 i = 0; i < count; i++)
    destination[i] =
        (destination[i] << 5 | destination[i] >> 27) * 2654435761u + source[i] + key + 1;
}

__global__ void publish_addresses(unsigned **table) { table[0] = &counter, table[1] = &idle0; }

__global__ void follow_address(unsigned *destination, unsigned **table, u64 index) {
  *destination = *destination * 31 + (*table[index] += 3);
}
}
