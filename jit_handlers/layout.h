// Memory that the host and the worker share. NVRTC and cffi both read this file, so it holds plain
// declarations only.

#define RING_TASKS 1024
#define OPERATOR_SLOTS 64
#define TAG_SHIFT 56
#define PAGE_BYTES 4096
#define SPAN_PAGES 512
#define MAX_PUBLISHED_PAGES 64  // changed pages that `publish` copies to the host
#define MAX_PASSES 64

// The top byte of each word is a phase tag that alternates between 1 and 2 on each wrap of the
// ring. So one read both detects a task and fetches it.
struct task {
  uint64_t function;
  uint64_t argument;
};

// In host memory. One producer and one consumer, each with its own counter, so it needs no lock.
// Each group has a cache line to itself.
struct ring {
  struct task tasks[RING_TASKS];
  uint64_t operators[OPERATOR_SLOTS];  // read as each task is submitted: a store swaps one
  uint64_t submitted, seen_completed, producer_padding[6];
  uint64_t completed, heartbeat, consumer_padding[6];
  uint64_t resident;  // set at a launch with a lease; cleared before the worker's last poll
};

// In device memory: the first block passes each task to the other blocks through it.
struct mailbox {
  struct task task;   // a null function makes them exit
  uint64_t turn;      // this and the next are zero between launches
  uint64_t finished;  // blocks, summed over all turns
  uint64_t next;      // the ring's first task that no launch has taken
};

// A fingerprint is kept XORed with that of a page of zeros, so zeroed memory needs no
// initialization.
struct fingerprint {
  uint64_t low, high;
};

// What XXH3 derives from the seed.
struct keys {
  uint64_t secret[24];      // XXH3's, with the seed folded in
  uint64_t last_secret[8];  // the parts of it that XXH3 reads at odd offsets
  uint64_t merge_low[8];
  uint64_t merge_high[8];
  struct fingerprint zero;
  uint64_t seed;
};

struct span {
  uint64_t data;
  uint64_t fingerprints;  // one for each page
  uint64_t size;    // in bytes, up to SPAN_PAGES pages; a short page counts as padded with zeros
  uint64_t shadow;  // a padded, aligned copy, for the shadow handler
};

// A paged KV pool: `planes` rows of `blocks` blocks.
struct pool {
  uint64_t first_span, planes, blocks, block_bytes;
  uint64_t flags, entries;      // a byte for each entry; not zero if its block is dirty
  uint64_t table, table_width;  // each entry's block, or 0 if entry i is block i
};

struct record {
  uint64_t page;  // counted from the start of the scan's spans
  struct fingerprint fingerprint;
};

struct counts {
  uint64_t staged, zeroed;      // may exceed the capacity
  uint64_t listed;              // pages that `mark` listed
  uint64_t restored;            // pages that `restore` rewrote
  uint64_t mismatched;          // those whose source did not match its fingerprint
  uint64_t audit_failure_page;  // the complement of the first page that `audit` found changed, or 0
};

// The argument of every handler. For `mark` it counts pools.
struct pass {
  uint64_t scan;
  uint64_t first, count;  // spans
};

struct scan {
  struct keys keys;
  uint64_t spans;
  uint64_t capacity;  // of each of the next three, in pages
  uint64_t staging, staged_records, zeroed_records;
  uint64_t overflow_counts;     // a uint32_t for each span: its pages that overflowed
  uint64_t scratch;             // a page for each warp
  uint64_t pools, marks, list;  // the marks are a bit for each page, and the list uint32_t
  uint64_t host_counts, host_staging, host_staged_records, host_zeroed_records;  // for `publish`
  struct counts counts;
  struct pass passes[MAX_PASSES];
};
