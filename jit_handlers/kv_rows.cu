// Fingerprints a paged KV pool as it is written, and verifies it after a fault. Between faults, a
// scrub checks the pool and the weights. Rows are also copied to and from a buffer, for parity.
//
// A slot holds one token. Its row is that token's bytes in every layer, and has one record. The
// pool's layout comes as macros, with strides and sizes in 16-byte vectors:
//   LAYER_COUNT, HEAD_COUNT, HEAD_VECTORS   the shape of a row
//   HEAD_STRIDE, TOKEN_STRIDE, BLOCK_STRIDE  within a layer
//   BLOCK_TOKENS                            the slots in one block of that layout
//
// A row's hash is a sum over its vectors, each mixed with its position, so threads can add their
// parts in any order. It detects accidental damage, and is not cryptographic.

typedef unsigned long long uint64;

#define THREAD_COUNT 512  // in each block of each kernel
#define MAX_OUTPUT_COUNT 5
#define MAX_COPIED_BLOCK_COUNT 128
#define ROW_VECTORS (LAYER_COUNT * HEAD_COUNT * HEAD_VECTORS)

// A step number of zero marks a slot that no step has written. Its row must be all zeros.
struct Record {
  uint64 hash, step_number;
};

struct Pool {
  Record *records;
  uint64 slot_count;
  ulonglong2 *layers[LAYER_COUNT];
};

struct Buffer {
  const unsigned char *bytes;
  uint64 size;
};

struct Step {
  const long long *slots;  // for each KV cache group and token; a negative one is padding
  uint64 group_stride, token_count, number;
  unsigned *checksums;  // in host memory, one for each output
  Buffer outputs[MAX_OUTPUT_COUNT];
};

// A part of the weights. Its address is aligned to a vector.
struct Chunk {
  Buffer buffer;
  uint64 hash;
};

struct Scrub {
  Chunk *chunks;
  uint64 chunk_count, first_slot, is_recording;
  unsigned *mismatch_flags;  // in host memory: for the weights, and for the pool
};

// The ids are of the scheduler's blocks, which have `block_size` slots. A negative one is skipped.
struct Copy {
  ulonglong2 *buffer;  // for each block and slot, its row and then its record
  uint64 block_size, is_write;
  long long block_ids[MAX_COPIED_BLOCK_COUNT];
};

enum SlotState : unsigned char { WRITTEN = 1, EMPTY = 2, DAMAGED = 3 };

struct Digest {
  uint64 sum;
  bool is_nonzero;
};

__device__ inline ulonglong2 *get_vector(const Pool &pool, uint64 slot, unsigned index) {
  const unsigned layer = index / (HEAD_COUNT * HEAD_VECTORS);
  const unsigned head = index / HEAD_VECTORS % HEAD_COUNT;
  return pool.layers[layer] + slot / BLOCK_TOKENS * BLOCK_STRIDE +
         slot % BLOCK_TOKENS * TOKEN_STRIDE + (uint64)head * HEAD_STRIDE + index % HEAD_VECTORS;
}

// A bijection, so a change to one word always changes the hash.
__device__ inline uint64 mix_word(uint64 word) {
  word = (word ^ word >> 32) * 0xD6E8FEB86659FD93;
  word = (word ^ word >> 32) * 0xD6E8FEB86659FD93;
  return word ^ word >> 32;
}

__device__ inline uint64 hash_vector(ulonglong2 vector, uint64 index) {
  const uint64 key = (index + 1) * 0x9E3779B97F4A7C15;
  return mix_word(vector.x + key) + mix_word(vector.y + ~key);
}

// Every thread of the block calls it, and gets the same result.
__device__ inline uint64 sum_over_block(uint64 value) {
  __shared__ uint64 warp_sums[THREAD_COUNT / 32];
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  uint64 sum = 0;
  for (uint64 warp_sum : warp_sums) sum += warp_sum;
  return sum;
}

__device__ inline Digest digest_row(const Pool &pool, uint64 slot) {
  uint64 sum = 0, bits = 0;
#pragma unroll 8
  for (unsigned index = threadIdx.x; index < ROW_VECTORS; index += THREAD_COUNT) {
    const ulonglong2 vector = *get_vector(pool, slot, index);
    sum += hash_vector(vector, index);
    bits |= vector.x | vector.y;
  }
  return {sum_over_block(sum), __syncthreads_or(bits != 0) != 0};
}

// A record is valid only for its own slot and step number.
__device__ inline uint64 get_record_hash(Digest digest, uint64 slot, uint64 step_number) {
  return digest.sum + mix_word(mix_word(slot + 1) + step_number);
}

__device__ inline uint64 hash_buffer(Buffer buffer) {
  const uint64 vector_count = buffer.size / sizeof(ulonglong2);
  uint64 sum = 0;
#pragma unroll 8
  for (uint64 index = threadIdx.x; index < vector_count; index += THREAD_COUNT)
    sum += hash_vector(reinterpret_cast<const ulonglong2 *>(buffer.bytes)[index], index);
  const uint64 tail_index = vector_count * sizeof(ulonglong2) + threadIdx.x;
  if (tail_index < buffer.size) sum += mix_word(tail_index << 8 | buffer.bytes[tail_index]);
  return sum_over_block(sum);
}

// Adler-32, which the host can check with zlib.
__device__ inline void checksum_buffer(Buffer buffer, unsigned *checksum) {
  constexpr unsigned MODULUS = 65521;
  uint64 low = 0, high = 0;
  for (uint64 index = threadIdx.x; index < buffer.size; index += THREAD_COUNT) {
    low += buffer.bytes[index];
    high += (buffer.size - index) % MODULUS * buffer.bytes[index];
  }
  low = sum_over_block(low);
  high = sum_over_block(high);
  if (threadIdx.x == 0) *checksum = (high + buffer.size) % MODULUS << 16 | (low + 1) % MODULUS;
}

// The grid is (token_count + outputs, KV cache groups). The step's outputs get their checksums in
// the same launch, since a second one would double the cost to the host.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
    concordia_fingerprint_step(const __grid_constant__ Pool pool,
                               const __grid_constant__ Step step) {
  if (blockIdx.x >= step.token_count) {
    const unsigned index = blockIdx.x - step.token_count;
    if (blockIdx.y == 0) checksum_buffer(step.outputs[index], &step.checksums[index]);
    return;
  }
  const uint64 slot = step.slots[blockIdx.y * step.group_stride + blockIdx.x];
  if (slot >= pool.slot_count) return;
  const Digest digest = digest_row(pool, slot);
  if (threadIdx.x == 0)
    pool.records[slot] = {get_record_hash(digest, slot, step.number), step.number};
}

// One block for each slot. A row is cleared if it is damaged, or was written by a step after
// `accepted_step_number`: attention reads whole blocks, and a NaN would pass through its mask.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
    concordia_verify_kv(const __grid_constant__ Pool pool, SlotState *states,
                        uint64 accepted_step_number) {
  const uint64 slot = blockIdx.x;
  const Record record = pool.records[slot];
  const Digest digest = digest_row(pool, slot);
  const bool is_intact = record.step_number
                             ? record.hash == get_record_hash(digest, slot, record.step_number)
                             : !digest.is_nonzero;
  const bool is_kept =
      is_intact && record.step_number && record.step_number <= accepted_step_number;
  if (threadIdx.x == 0) states[slot] = is_kept ? WRITTEN : is_intact ? EMPTY : DAMAGED;
  if (is_kept) return;
  if (threadIdx.x == 0) pool.records[slot] = {};
  if (!digest.is_nonzero) return;
  for (unsigned index = threadIdx.x; index < ROW_VECTORS; index += THREAD_COUNT)
    *get_vector(pool, slot, index) = {};
}

// One block for each chunk, and then one for each slot from `first_slot` on. It changes no row.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
    concordia_scrub(const __grid_constant__ Pool pool, const __grid_constant__ Scrub scrub) {
  if (blockIdx.x < scrub.chunk_count) {
    Chunk &chunk = scrub.chunks[blockIdx.x];
    const uint64 hash = hash_buffer(chunk.buffer);
    if (threadIdx.x) return;
    if (scrub.is_recording) chunk.hash = hash;
    if (hash != chunk.hash) scrub.mismatch_flags[0] = 1;
    return;
  }
  const uint64 slot = scrub.first_slot + blockIdx.x - scrub.chunk_count;
  const Record record = pool.records[slot];
  if (!record.step_number) return;
  const uint64 hash = get_record_hash(digest_row(pool, slot), slot, record.step_number);
  if (threadIdx.x == 0 && hash != record.hash) scrub.mismatch_flags[1] = 1;
}

// The grid is (block_size, blocks). It copies from the pool to the buffer, or back if `is_write`.
extern "C" __global__ void __launch_bounds__(THREAD_COUNT)
    concordia_copy_rows(const __grid_constant__ Pool pool, const __grid_constant__ Copy copy) {
  const long long block_id = copy.block_ids[blockIdx.y];
  const uint64 slot = block_id * copy.block_size + blockIdx.x;
  if (block_id < 0 || slot >= pool.slot_count) return;
  ulonglong2 *row = copy.buffer + (blockIdx.y * copy.block_size + blockIdx.x) * (ROW_VECTORS + 1);
  for (unsigned index = threadIdx.x; index <= ROW_VECTORS; index += THREAD_COUNT) {
    ulonglong2 *vector = index < ROW_VECTORS ? get_vector(pool, slot, index)
                                             : reinterpret_cast<ulonglong2 *>(&pool.records[slot]);
    if (copy.is_write) {
      *vector = row[index];
    } else {
      row[index] = *vector;
    }
  }
}
