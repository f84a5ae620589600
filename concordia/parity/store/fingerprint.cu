// One level of a shard's fingerprint (see fingerprint.py). Each warp hashes one row.

using Word = unsigned long long;

constexpr unsigned ROW_WORDS = 1024, WARP = 32;

// Loads a word bytewise, for the zero-padded last row and for unaligned data.
static __device__ int load_word_bytewise(const unsigned char *data, Word offset, Word size) {
  unsigned value = 0;
  for (unsigned i = 0; i < 4 && offset + i < size; i++)
    value |= unsigned{data[offset + i]} << 8 * i;
  return static_cast<int>(value);
}

extern "C" __global__ void hash_rows(const unsigned char *__restrict__ data, Word size,
                                     const Word *__restrict__ keys, Word *sums) {
  const Word row = (Word{blockIdx.x} * blockDim.x + threadIdx.x) / WARP;
  const Word start = row * ROW_WORDS * 4;
  if (start >= size) return;
  const unsigned lane = threadIdx.x % WARP;
  Word first = 0, second = 0;
  const auto add = [&](unsigned index, long long value) {
    first += value * keys[index];
    second += value * keys[ROW_WORDS + index];
  };
  if (start + ROW_WORDS * 4 <= size && reinterpret_cast<Word>(data) % 4 == 0) {
    const int *words = reinterpret_cast<const int *>(data + start);
#pragma unroll
    for (unsigned i = 0; i < ROW_WORDS; i += WARP) add(i + lane, words[i + lane]);
  } else {
    for (unsigned i = lane; i < ROW_WORDS; i += WARP)
      add(i, load_word_bytewise(data, start + 4 * i, size));
  }
  for (unsigned lane_delta = WARP / 2; lane_delta; lane_delta /= 2) {
    first += __shfl_down_sync(~0u, first, lane_delta);
    second += __shfl_down_sync(~0u, second, lane_delta);
  }
  if (lane == 0) sums[2 * row] = first, sums[2 * row + 1] = second;
}
