// What the handlers share: XXH3-128 of a 4 KiB page, one warp per page, and staging it.
//
// A page is 64 stripes of 64 bytes. Four lanes share a stripe, two of XXH3's eight accumulators
// each, so a warp covers eight stripes with one load and the page with eight. The page stays in
// registers, so what is staged is exactly what was hashed, even if the program is writing to it.
//
// ALIGNMENT divides the address of every span. FULL_SPANS says that it is 16, and that none is
// short.

#include "operator.cuh"

constexpr uint32_t ALL_LANES = 0xFFFFFFFF;
constexpr int LOADS = PAGE_BYTES / 32 / sizeof(ulonglong2);
constexpr uint64_t PRIME32_1 = 0x9E3779B1, PRIME32_2 = 0x85EBCA77, PRIME32_3 = 0xC2B2AE3D;
constexpr uint64_t PRIME64_1 = 0x9E3779B185EBCA87, PRIME64_2 = 0xC2B2AE3D27D4EB4F,
                   PRIME64_3 = 0x165667B19E3779F9, PRIME64_4 = 0x85EBCA77C2B2AE63,
                   PRIME64_5 = 0x27D4EB2F165667C5, AVALANCHE = 0x165667919E3779F9;

#define INLINE static __device__ __forceinline__

INLINE uint32_t get_lane_index() { return threadIdx.x % 32; }

struct Page {
  ulonglong2 part[LOADS];

  __device__ __forceinline__ explicit Page(uint64_t address) {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      part[i] = __ldcs(reinterpret_cast<const ulonglong2 *>(address) + 32 * i + get_lane_index());
  }

  __device__ __forceinline__ void store(uint64_t address) const {
#pragma unroll
    for (int i = 0; i < LOADS; i++)
      __stcs(reinterpret_cast<ulonglong2 *>(address) + 32 * i + get_lane_index(), part[i]);
  }
};

INLINE uint64_t sum_over_lanes(uint64_t value, int first_mask, int last_mask) {
#pragma unroll
  for (int mask = first_mask; mask <= last_mask; mask *= 2)
    value += __shfl_xor_sync(ALL_LANES, value, mask);
  return value;
}

INLINE uint64_t multiply_halves(uint64_t value) {
  return static_cast<uint64_t>(static_cast<uint32_t>(value)) * static_cast<uint32_t>(value >> 32);
}

INLINE void accumulate(ulonglong2 &sum, ulonglong2 data, const uint64_t *key) {
  sum.x += data.y + multiply_halves(data.x ^ __ldg(key));
  sum.y += data.x + multiply_halves(data.y ^ __ldg(key + 1));
}

INLINE uint64_t scramble(uint64_t value, const uint64_t *key) {
  return (value ^ value >> 47 ^ __ldg(key)) * PRIME32_1;
}

INLINE uint64_t merge(ulonglong2 accumulators, const uint64_t *key, uint64_t start) {
  uint64_t a = accumulators.x ^ __ldg(key), b = accumulators.y ^ __ldg(key + 1);
  uint64_t hash = start + sum_over_lanes(a * b ^ __umul64hi(a, b), 1, 2);
  hash = (hash ^ hash >> 37) * AVALANCHE;
  return hash ^ hash >> 32;
}

INLINE fingerprint compute_fingerprint(const Page &page, const keys *keys) {
  const uint32_t stripe = get_lane_index() / 4, word = get_lane_index() % 4 * 2;
  ulonglong2 total = word == 0   ? ulonglong2{PRIME32_3, PRIME64_1}
                     : word == 2 ? ulonglong2{PRIME64_2, PRIME64_3}
                     : word == 4 ? ulonglong2{PRIME64_4, PRIME32_2}
                                 : ulonglong2{PRIME64_5, PRIME32_1};
  // XXH3 scrambles after each block of 16 stripes but the last, whose last stripe has its own key.
#pragma unroll
  for (int i = 0; i < LOADS; i += 2) {
    const bool last = i == LOADS - 2;
    const uint64_t *key = keys->secret + stripe + word;
    ulonglong2 sum = {0, 0};
    accumulate(sum, page.part[i], key);
    accumulate(sum, page.part[i + 1], last && stripe == 7 ? keys->last_secret + word : key + 8);
    total.x += sum_over_lanes(sum.x, 4, 16);
    total.y += sum_over_lanes(sum.y, 4, 16);
    if (last) break;
    total = {scramble(total.x, keys->secret + 16 + word),
             scramble(total.y, keys->secret + 17 + word)};
  }
  return {
      merge(total, keys->merge_low + word, PAGE_BYTES * PRIME64_1) ^ __ldg(&keys->zero.low),
      merge(total, keys->merge_high + word, ~(PAGE_BYTES * PRIME64_2)) ^ __ldg(&keys->zero.high)};
}

INLINE bool is_equal(fingerprint a, fingerprint b) { return a.low == b.low && a.high == b.high; }

INLINE uint32_t get_warp_index() { return (blockIdx.x * blockDim.x + threadIdx.x) / 32; }
INLINE uint32_t get_warp_count() { return gridDim.x * blockDim.x / 32; }

INLINE const span *get_span(const scan *scan, uint32_t page) {
  return reinterpret_cast<const span *>(__ldg(&scan->spans)) + page / SPAN_PAGES;
}

INLINE uint32_t get_page_offset(uint32_t page) { return page % SPAN_PAGES * PAGE_BYTES; }

INLINE uint64_t get_page_address(const scan *scan, uint32_t page) {
  return __ldg(&get_span(scan, page)->data) + get_page_offset(page);
}

// Not positive past the end of a short span.
INLINE int get_page_size(const scan *scan, uint32_t page) {
  if (FULL_SPANS) return PAGE_BYTES;
  return min(PAGE_BYTES,
             static_cast<int>(__ldg(&get_span(scan, page)->size) - get_page_offset(page)));
}

INLINE ulonglong2 *get_fingerprint_address(const scan *scan, uint32_t page) {
  return reinterpret_cast<ulonglong2 *>(__ldg(&get_span(scan, page)->fingerprints)) +
         page % SPAN_PAGES;
}

INLINE fingerprint load_fingerprint(const scan *scan, uint32_t page) {
  const ulonglong2 stored = __ldcs(get_fingerprint_address(scan, page));
  return {stored.x, stored.y};
}

INLINE bool is_full_aligned_page(uint64_t data, int size) {
  return FULL_SPANS || (size == PAGE_BYTES && (ALIGNMENT == 16 || data % 16 == 0));
}

template <typename Word>
INLINE int copy_words(uint64_t to, uint64_t from, int start, int size) {
  const int end = size / sizeof(Word);
#pragma unroll 4
  for (int i = start / sizeof(Word) + get_lane_index(); i < end; i += 32)
    reinterpret_cast<Word *>(to)[i] = reinterpret_cast<const Word *>(from)[i];
  return end * sizeof(Word);
}

// Copies with the widest words that the alignment allows, and touches no byte outside the range.
INLINE void copy_unaligned(uint64_t to, uint64_t from, int size) {
  const int done = ALIGNMENT >= 4   ? copy_words<uint32_t>(to, from, 0, size)
                   : ALIGNMENT == 2 ? copy_words<unsigned short>(to, from, 0, size)
                                    : 0;
  copy_words<unsigned char>(to, from, done, size);
}

// A short or misaligned page goes through the warp's scratch page, so one hash serves all.
INLINE Page read_page(const scan *scan, uint32_t number) {
  uint64_t data = get_page_address(scan, number);
  const int size = get_page_size(scan, number);
  if (!is_full_aligned_page(data, size)) {
    const uint64_t scratch =
        __ldg(&scan->scratch) + static_cast<uint64_t>(get_warp_index()) * PAGE_BYTES;
    __syncwarp();
    for (int word = size / 8 + get_lane_index(); word < PAGE_BYTES / 8; word += 32)
      reinterpret_cast<uint64_t *>(scratch)[word] = 0;
    __syncwarp();
    copy_unaligned(scratch, data, size);
    __syncwarp();
    data = scratch;
  }
  return Page(data);
}

// Writes a record if there is space, and returns its index, or -1.
INLINE int claim_record(scan *scan, uint64_t *count, uint64_t records, record entry) {
  int index = -1;
  if (get_lane_index() == 0) {
    uint64_t next = atomicAdd(count, 1);
    if (next < scan->capacity) {
      reinterpret_cast<record *>(records)[index = next] = entry;
    } else {
      atomicAdd(reinterpret_cast<uint32_t *>(scan->overflow_counts) + entry.page / SPAN_PAGES, 1);
    }
  }
  return __shfl_sync(ALL_LANES, index, 0);
}

// Stages a page and stores its fingerprint, unless the buffer is full. A zero page needs only a
// record.
INLINE void stage_page(scan *scan, uint32_t number, const Page &page, fingerprint actual) {
  const bool is_zero_page = is_equal(actual, {0, 0});
  const int index =
      claim_record(scan, is_zero_page ? &scan->counts.zeroed : &scan->counts.staged,
                   is_zero_page ? scan->zeroed_records : scan->staged_records, {number, actual});
  if (index < 0) return;
  if (!is_zero_page) page.store(scan->staging + static_cast<uint64_t>(index) * PAGE_BYTES);
  if (get_lane_index() == 0) *get_fingerprint_address(scan, number) = {actual.low, actual.high};
}

INLINE const pass &get_pass(uint64_t argument) { return *reinterpret_cast<const pass *>(argument); }
INLINE scan *get_scan(uint64_t argument) {
  return reinterpret_cast<scan *>(get_pass(argument).scan);
}

template <typename Handle>
INLINE void for_each_page(uint64_t argument, Handle handle) {
  scan *scan = get_scan(argument);
  const uint32_t first = get_pass(argument).first * SPAN_PAGES;
  const uint32_t end = first + get_pass(argument).count * SPAN_PAGES;
  for (uint32_t number = first + get_warp_index(); number < end; number += get_warp_count())
    if (get_page_size(scan, number) > 0) handle(scan, number, read_page(scan, number));
}

INLINE void stage_if_changed(scan *scan, uint32_t number, const Page &page) {
  const fingerprint stored = load_fingerprint(scan, number),
                    actual = compute_fingerprint(page, &scan->keys);
  if (!is_equal(actual, stored)) stage_page(scan, number, page, actual);
}
