// The persistent worker and the handlers, natively. They use the same layout as the real ones,
// and take their hash from the xxhash module that the process has loaded.
#include <dlfcn.h>
#include <link.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "device.h"
#include "jit_handlers/layout.h"

// INCREMENT ("tally") represents a user-defined operator: it increments the word at its argument.
enum { DELTA = 1, COMPARE, RESTORE, PUBLISH, DENSE, SHADOW, MARK, LISTED, AUDIT, INCREMENT };

static struct fingerprint (*xxh3_128)(const void *, size_t, uint64_t);

static int find_hash(struct dl_phdr_info *library, size_t size __attribute__((unused)),
                     void *unused __attribute__((unused))) {
  if (!strstr(library->dlpi_name, "_xxhash")) return 0;
  xxh3_128 = dlsym(dlopen(library->dlpi_name, RTLD_LAZY), "XXH3_128bits_withSeed");
  return 1;
}

static struct fingerprint compute_fingerprint(const struct scan *scan, const void *page) {
  struct fingerprint hash = xxh3_128(page, PAGE_BYTES, scan->keys.seed);
  return (struct fingerprint){hash.low ^ scan->keys.zero.low, hash.high ^ scan->keys.zero.high};
}

static bool is_equal(struct fingerprint a, struct fingerprint b) {
  return a.low == b.low && a.high == b.high;
}

static void *get_item(uint64_t base, size_t index, size_t size) {
  return fake_memory(base + index * size, size);
}

static int claim_record(struct scan *scan, uint64_t *count, uint64_t records, struct record entry) {
  uint64_t slot_index = (*count)++;
  if (slot_index >= scan->capacity) {
    ++*(uint32_t *)get_item(scan->overflow_counts, entry.page / SPAN_PAGES, sizeof(uint32_t));
    return -1;
  }
  *(struct record *)get_item(records, slot_index, sizeof entry) = entry;
  return slot_index;
}

// A span, in this process's addresses.
struct mapped_span {
  char *data, *shadow;
  struct fingerprint *fingerprints;
  uint64_t size, pages;
};

static bool map_span(const struct scan *scan, uint64_t index, struct mapped_span *out) {
  const struct span *span = get_item(scan->spans, index, sizeof *span);
  out->size = span->size;
  out->pages = (span->size + PAGE_BYTES - 1) / PAGE_BYTES;
  out->data = fake_memory(span->data, span->size);
  out->fingerprints = fake_memory(span->fingerprints, out->pages * sizeof *out->fingerprints);
  out->shadow = span->shadow ? fake_memory(span->shadow, out->pages * PAGE_BYTES) : NULL;
  return out->data && out->fingerprints;
}

static size_t get_page_size(const struct mapped_span *span, uint64_t number) {
  uint64_t remaining = span->size - number % SPAN_PAGES * PAGE_BYTES;
  return remaining < PAGE_BYTES ? remaining : PAGE_BYTES;
}

static CUresult visit_page(struct scan *scan, const struct mapped_span *span, uint64_t number,
                           uint64_t operation) {
  char page[PAGE_BYTES];
  size_t offset = number % SPAN_PAGES * PAGE_BYTES, size = get_page_size(span, number);
  memcpy(page, span->data + offset, size);
  memset(page + size, 0, PAGE_BYTES - size);
  struct fingerprint found = compute_fingerprint(scan, page),
                     *known = &span->fingerprints[number % SPAN_PAGES];
  struct counts *counts = &scan->counts;
  if (operation == SHADOW) {
    if (!memcmp(span->shadow + offset, page, PAGE_BYTES)) return CUDA_SUCCESS;
    memcpy(span->shadow + offset, page, PAGE_BYTES);
  } else if (operation != DENSE && is_equal(found, *known)) {
    return CUDA_SUCCESS;
  }
  if (operation == AUDIT) {
    if (~number > counts->audit_failure_page) counts->audit_failure_page = ~number;
  } else if (operation == RESTORE) {
    uint64_t source = *(uint64_t *)get_item(scan->staging, number, 8);
    if (!source) return CUDA_SUCCESS;
    const void *saved = fake_memory(source, PAGE_BYTES);
    if (!saved) return CUDA_ERROR_ILLEGAL_ADDRESS;
    memcpy(span->data + offset, saved, size);
    counts->restored++;
    counts->mismatched += !is_equal(compute_fingerprint(scan, saved), *known);
  } else if (operation == COMPARE) {
    claim_record(scan, &counts->staged, scan->staged_records, (struct record){number, *known});
  } else {
    struct record entry = {number, found};
    bool is_zero = is_equal(found, (struct fingerprint){0, 0});
    int slot_index = is_zero ? claim_record(scan, &counts->zeroed, scan->zeroed_records, entry)
                             : claim_record(scan, &counts->staged, scan->staged_records, entry);
    if (slot_index < 0) return CUDA_SUCCESS;
    if (!is_zero) memcpy(get_item(scan->staging, slot_index, PAGE_BYTES), page, PAGE_BYTES);
    *known = found;
  }
  return CUDA_SUCCESS;
}

static CUresult visit_spans(struct scan *scan, const struct pass *pass, uint64_t operation) {
  for (uint64_t index = pass->first; index < pass->first + pass->count; index++) {
    struct mapped_span span;
    if (!map_span(scan, index, &span)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    for (uint64_t i = 0; i < span.pages; i++) {
      CUresult result = visit_page(scan, &span, index * SPAN_PAGES + i, operation);
      if (result) return result;
    }
  }
  return CUDA_SUCCESS;
}

static void mark_block(struct scan *scan, const struct pool *pool, uint64_t block) {
  for (uint64_t plane = 0; plane < pool->planes; plane++) {
    uint64_t start = pool->first_span * SPAN_PAGES * PAGE_BYTES +
                     (plane * pool->blocks + block) * pool->block_bytes;
    for (uint64_t page = start / PAGE_BYTES; page * PAGE_BYTES < start + pool->block_bytes;
         page++) {
      uint32_t *word = get_item(scan->marks, page / 32, 4), bit = 1u << page % 32;
      if (!(*word & bit)) *(uint32_t *)get_item(scan->list, scan->counts.listed++, 4) = page;
      *word |= bit;
    }
  }
}

static CUresult mark_pools(struct scan *scan, const struct pass *pass) {
  for (uint64_t index = 0; index < pass->count; index++) {
    const struct pool *pool = get_item(scan->pools, index, sizeof *pool);
    const char *flags = fake_memory(pool->flags, pool->entries);
    for (uint64_t entry = 0; entry < pool->entries; entry++) {
      if (!flags[entry]) continue;
      const void *table_entry =
          pool->table ? get_item(pool->table, entry, pool->table_width) : NULL;
      int64_t block = !table_entry             ? (int64_t)entry
                      : pool->table_width == 4 ? *(const int32_t *)table_entry
                                               : *(const int64_t *)table_entry;
      if ((uint64_t)block < pool->blocks) mark_block(scan, pool, block);
    }
  }
  return CUDA_SUCCESS;
}

static CUresult visit_listed(struct scan *scan) {
  for (uint64_t index = 0; index < scan->counts.listed; index++) {
    uint32_t number = *(uint32_t *)get_item(scan->list, index, 4);
    struct mapped_span span;
    if (!map_span(scan, number / SPAN_PAGES, &span)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    *(uint32_t *)get_item(scan->marks, number / 32, 4) = 0;
    visit_page(scan, &span, number, DELTA);
  }
  return CUDA_SUCCESS;
}

static void copy_bytes(uint64_t to, uint64_t from, size_t size) {
  if (size) memcpy(fake_memory(to, size), fake_memory(from, size), size);
}

static CUresult publish_results(struct scan *scan) {
  struct counts found = scan->counts;
  if (found.staged <= MAX_PUBLISHED_PAGES && found.zeroed <= MAX_PUBLISHED_PAGES) {
    copy_bytes(scan->host_staging, scan->staging, found.staged * PAGE_BYTES);
    copy_bytes(scan->host_staged_records, scan->staged_records,
               found.staged * sizeof(struct record));
    copy_bytes(scan->host_zeroed_records, scan->zeroed_records,
               found.zeroed * sizeof(struct record));
  }
  *(struct counts *)fake_memory(scan->host_counts, sizeof found) = found;
  scan->counts = (struct counts){0};
  return CUDA_SUCCESS;
}

static CUresult run_task(uint64_t function, uint64_t argument) {
  void *target = fake_memory(argument, function == INCREMENT ? 8 : sizeof(struct pass));
  if (!target) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (function == INCREMENT) return ++*(uint64_t *)target, CUDA_SUCCESS;
  const struct pass *pass = target;
  struct scan *scan = fake_memory(pass->scan, sizeof *scan);
  return function == PUBLISH  ? publish_results(scan)
         : function == MARK   ? mark_pools(scan, pass)
         : function == LISTED ? visit_listed(scan)
                              : visit_spans(scan, pass, function);
}

// A lease expires immediately.
static CUresult worker(const void *packed) {
  const uint64_t *params = packed;
  if (!xxh3_128) dl_iterate_phdr(find_hash, NULL);
  volatile struct ring *ring = fake_memory(params[0], sizeof *ring);
  uint64_t last = params[2];
  if (params[3]) {
    __atomic_store_n(&ring->resident, 0, __ATOMIC_SEQ_CST);
    last = ring->submitted;
  }
  for (uint64_t next = ring->completed; next < last; ring->completed = ++next) {
    struct task task = ring->tasks[next % RING_TASKS];
    uint64_t tag = (next / RING_TASKS % 2 + 1) << TAG_SHIFT;
    CUresult result = run_task(task.function ^ tag, task.argument ^ tag);
    if (result) return result;
  }
  return CUDA_SUCCESS;
}

__attribute__((constructor)) static void add_worker(void) {
  static const FakeKernel kernel = {"worker", {8, 8, 8, 8}, worker};
  static const char *const operators[] = {"delta",  "compare", "restore", "publish", "dense",
                                          "shadow", "mark",    "listed",  "audit",   "tally"};
  static struct {
    char variable_name[32], anchor_name[32];
    uint64_t address;
    FakeGlobal variable;
    FakeKernel anchor_kernel;
  } symbols[INCREMENT], *each;
  fake_add_kernel(&kernel);
  for (each = symbols; each < symbols + INCREMENT; each++) {
    snprintf(each->variable_name, 32, "%s_address", operators[each - symbols]);
    snprintf(each->anchor_name, 32, "%s_anchor", operators[each - symbols]);
    each->address = DELTA + (each - symbols);
    each->variable = (FakeGlobal){each->variable_name, 8, &each->address};
    each->anchor_kernel = (FakeKernel){each->anchor_name, {8}, NULL};
    fake_add_global(&each->variable);
    fake_add_kernel(&each->anchor_kernel);
  }
}
