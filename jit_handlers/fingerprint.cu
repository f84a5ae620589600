// The fingerprint handler, and the operators that every scan and restore needs.

#include "pages.cuh"

// Stages each page whose fingerprint has changed.
OPERATOR(delta) {
  for_each_page(argument, [](scan *scan, uint32_t number, const Page &page) {
    stage_if_changed(scan, number, page);
  });
}

// Lists each changed page, with the fingerprint that it should have.
OPERATOR(compare) {
  for_each_page(argument, [](scan *scan, uint32_t number, const Page &page) {
    const fingerprint stored = load_fingerprint(scan, number);
    if (!is_equal(compute_fingerprint(page, &scan->keys), stored))
      claim_record(scan, &scan->counts.staged, scan->staged_records, {number, stored});
  });
}

// Rewrites changed pages from host memory. The staging buffer has each page's address there, or 0.
OPERATOR(restore) {
  for_each_page(argument, [](scan *scan, uint32_t number, const Page &page) {
    const uint64_t source = __ldcg(reinterpret_cast<const uint64_t *>(scan->staging) + number);
    const fingerprint stored = load_fingerprint(scan, number);
    if (!source || is_equal(compute_fingerprint(page, &scan->keys), stored)) return;
    const uint64_t data = get_page_address(scan, number);
    const int size = get_page_size(scan, number);
    if (!is_full_aligned_page(data, size)) copy_unaligned(data, source, size);
    const Page saved(source);
    if (is_full_aligned_page(data, size)) saved.store(data);
    const bool is_intact = is_equal(compute_fingerprint(saved, &scan->keys), stored);
    if (get_lane_index() != 0) return;
    atomicAdd(&scan->counts.restored, 1);
    if (!is_intact) atomicAdd(&scan->counts.mismatched, 1);
  });
}

template <typename Item>
INLINE void copy_items(uint64_t to, uint64_t from, uint32_t bytes) {
  for (uint32_t i = threadIdx.x; i < bytes / sizeof(Item); i += blockDim.x)
    reinterpret_cast<Item *>(to)[i] = __ldcg(reinterpret_cast<const Item *>(from) + i);
}

// Ends a scan: copies its counts to the host and clears them. It also copies up to
// MAX_PUBLISHED_PAGES pages, which saves the host a round trip.
OPERATOR(publish) {
  if (blockIdx.x) return;
  scan *scan = get_scan(argument);
  const counts totals = scan->counts;
  if (max(totals.staged, totals.zeroed) <= MAX_PUBLISHED_PAGES) {
    copy_items<ulonglong2>(scan->host_staging, scan->staging, totals.staged * PAGE_BYTES);
    copy_items<uint64_t>(scan->host_staged_records, scan->staged_records,
                         totals.staged * sizeof(record));
    copy_items<uint64_t>(scan->host_zeroed_records, scan->zeroed_records,
                         totals.zeroed * sizeof(record));
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *reinterpret_cast<counts *>(scan->host_counts) = totals;
    scan->counts = {};
  }
}
