// The alternatives to the fingerprint handler. The immutable handler has no operator: its pages are
// only audited.

#include "pages.cuh"

OPERATOR(dense) {
  for_each_page(argument, [](scan *scan, uint32_t number, const Page &page) {
    stage_page(scan, number, page, compute_fingerprint(page, &scan->keys));
  });
}

// A page that overflows the staging buffer keeps its old fingerprint, so the `delta` pass that
// follows an overflow saves it.
OPERATOR(shadow) {
  for_each_page(argument, [](scan *scan, uint32_t number, const Page &page) {
    const uint64_t copy = __ldg(&get_span(scan, number)->shadow) + get_page_offset(number);
    uint64_t difference = 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
      const ulonglong2 shadow_part =
          __ldcs(reinterpret_cast<const ulonglong2 *>(copy) + 32 * i + get_lane_index());
      difference |= (shadow_part.x ^ page.part[i].x) | (shadow_part.y ^ page.part[i].y);
    }
    if (!__any_sync(ALL_LANES, difference != 0)) return;
    page.store(copy);
    stage_page(scan, number, page, compute_fingerprint(page, &scan->keys));
  });
}

// Lists pages `first` to `last`, except those that a neighbouring or shared block has listed.
INLINE void list_pages(scan *scan, uint32_t first, uint32_t last) {
  for (uint32_t word = first / 32; word <= last / 32; word++) {
    const uint32_t base = word * 32;
    uint32_t bits =
        (~0u << (max(first, base) - base)) & (~0u >> (base + 31 - min(last, base + 31)));
    bits &= ~atomicOr(reinterpret_cast<uint32_t *>(scan->marks) + word, bits);
    if (!bits) continue;
    uint32_t *out = reinterpret_cast<uint32_t *>(scan->list) +
                    atomicAdd(&scan->counts.listed, static_cast<uint64_t>(__popc(bits)));
    for (; bits; bits &= bits - 1) *out++ = base + __ffs(bits) - 1;
  }
}

INLINE void list_block(scan *scan, const pool &pool, uint64_t entry) {
  uint64_t block = entry;
  if (pool.table)  // a negative entry becomes too large, and so names no block
    block = pool.table_width == 4 ? reinterpret_cast<const int *>(pool.table)[entry]
                                  : reinterpret_cast<const long long *>(pool.table)[entry];
  if (block >= pool.blocks) return;
  for (uint64_t plane = 0; plane < pool.planes; plane++) {
    const uint64_t start = pool.first_span * SPAN_PAGES * PAGE_BYTES +
                           (plane * pool.blocks + block) * pool.block_bytes;
    list_pages(scan, start / PAGE_BYTES, (start + pool.block_bytes - 1) / PAGE_BYTES);
  }
}

// The paged KV handler's first half: from dirty flags to a list of distinct pages.
OPERATOR(mark) {
  constexpr int FLAGS_PER_ITERATION = 8;
  scan *scan = get_scan(argument);
  const uint32_t threads = gridDim.x * blockDim.x;
  uint32_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  for (uint32_t index = 0; index < get_pass(argument).count; index++) {
    const pool &pool = reinterpret_cast<const struct pool *>(scan->pools)[index];
    const unsigned char *flags = reinterpret_cast<const unsigned char *>(pool.flags);
    const uint64_t entries = pool.entries;
    for (uint64_t first = thread; first < entries; first += FLAGS_PER_ITERATION * threads) {
      uint32_t dirty = 0;
#pragma unroll
      for (int i = 0; i < FLAGS_PER_ITERATION; i++) {
        const uint64_t entry = first + i * threads;
        dirty |= (entry < entries && __ldg(flags + entry)) << i;
      }
      for (; dirty; dirty &= dirty - 1)
        list_block(scan, pool, first + (__ffs(dirty) - 1) * threads);
    }
    // The next pool starts with the threads that this one left idle.
    thread = (thread + threads - static_cast<uint32_t>(entries) % threads) % threads;
  }
}

// Its second half: stages the listed pages that really changed.
OPERATOR(listed) {
  scan *scan = get_scan(argument);
  const uint32_t count = __ldcg(&scan->counts.listed);
  for (uint32_t index = get_warp_index(); index < count; index += get_warp_count()) {
    const uint32_t number = __ldcg(reinterpret_cast<const uint32_t *>(scan->list) + index);
    if (get_lane_index() == 0) reinterpret_cast<uint32_t *>(scan->marks)[number / 32] = 0;
    stage_if_changed(scan, number, read_page(scan, number));
  }
}

// Finds a write to an immutable region, or to a block that is not marked dirty.
OPERATOR(audit) {
  for_each_page(argument, [](scan *scan, uint32_t number, const Page &page) {
    const fingerprint stored = load_fingerprint(scan, number);
    if (!is_equal(compute_fingerprint(page, &scan->keys), stored) && get_lane_index() == 0)
      atomicMax(&scan->counts.audit_failure_page, ~static_cast<uint64_t>(number));
  });
}
