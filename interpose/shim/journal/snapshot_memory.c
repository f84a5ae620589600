#include "journal/snapshot_memory.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/macros.h"
#include "core/dispatch.h"
#include "core/epoch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "journal/budget.h"

#define RING_BYTES (16 * MIB)
#define SEGMENT_UNIT_BYTES (16 * MIB)

static char *ring;
static size_t ring_head, ring_tail;  // monotonic; used modulo RING_BYTES
static size_t barrier_ring_head;     // `ring_head` at the last barrier

// A replay uses a segment as pageable memory, so only an instance that writes to one registers it.
static struct segment {
  char *start;
  size_t size, used_bytes;
  uint64_t barrier_id;  // the last barrier before its snapshots
  struct instance *registered_instance;
  struct segment *next;
} *segments, *current_segment;

// MAP_SHARED, so that a fork does not make pinned pages copy-on-write.
bool init_snapshot_ring(void) {
  ring = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  return ring != MAP_FAILED;
}

CUresult register_snapshot_ring(struct instance *instance) {
  return instance->driver.cuMemHostRegister_v2(ring, RING_BYTES, CU_MEMHOSTREGISTER_DEVICEMAP);
}

static void *allocate_from_ring(size_t size) {
  size_t head = ring_head;
  if (head % RING_BYTES + size > RING_BYTES) head = round_up(head, RING_BYTES);
  if (head + size - ring_tail > RING_BYTES) return NULL;
  ring_head = head + size;
  return ring + head % RING_BYTES;
}

// In relaxed mode, so that the call cannot invalidate an open capture.
static CUresult register_segment(struct instance *instance, struct segment *segment) {
  if (segment->registered_instance == instance) return CUDA_SUCCESS;
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool is_relaxed = !instance->driver.cuThreadExchangeStreamCaptureMode(&mode);
  CUresult result = instance->driver.cuMemHostRegister_v2(segment->start, segment->size,
                                                          CU_MEMHOSTREGISTER_DEVICEMAP);
  if (is_relaxed) instance->driver.cuThreadExchangeStreamCaptureMode(&mode);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  if (!result) segment->registered_instance = instance;
  return result;
}

static struct segment *find_smallest_unused_segment(size_t min_size) {
  struct segment *smallest = NULL;
  for (struct segment *segment = segments; segment; segment = segment->next)
    if (!segment->used_bytes && segment->size >= min_size &&
        (!smallest || segment->size < smallest->size))
      smallest = segment;
  return smallest;
}

// The program waits while a segment is pinned, which is several times faster with huge pages. By
// default only private memory gets them, so MADV_DONTFORK prevents copy-on-write instead.
static void *map_segment(size_t size) {
  void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  if (madvise(start, size, MADV_DONTFORK)) return munmap(start, size), NULL;
  madvise(start, size, MADV_HUGEPAGE);
  return start;
}

static struct segment *add_segment(size_t min_size) {
  size_t size = round_up(min_size, SEGMENT_UNIT_BYTES);
  if (journal_usage.entry_bytes + journal_usage.segment_bytes + size > get_journal_limit())
    return NULL;
  struct segment *segment = malloc(sizeof *segment);
  char *start = segment ? map_segment(size) : NULL;
  if (!start) return free(segment), NULL;
  *segment = (struct segment){.start = start, .size = size, .next = segments};
  journal_usage.segment_bytes += size;
  return segments = segment;
}

// Under the big lock. Returns NULL if the budget is exhausted, or the driver cannot pin more. After
// a sticky error the memory is not registered, and the caller's next driver call returns that
// error.
void *allocate_snapshot_memory(size_t size) {
  void *start = allocate_from_ring(size);
  if (start) return start;
  struct segment *segment = current_segment;
  if (!segment || segment->used_bytes + size > segment->size)
    segment = find_smallest_unused_segment(size) ?: add_segment(size);
  if (!segment) return NULL;
  CUresult result = register_segment(active_instance, segment);
  if (result && !is_sticky_error(result)) return NULL;
  if (!segment->used_bytes) {
    journal_usage.live_segment_bytes += segment->size;
    segment->barrier_id = last_barrier_id;
    report_journal_usage();
  }
  start = segment->start + segment->used_bytes;
  segment->used_bytes += size;
  if (!current_segment ||
      segment->size - segment->used_bytes > current_segment->size - current_segment->used_bytes)
    current_segment = segment;
  return start;
}

void mark_snapshot_barrier(void) {
  barrier_ring_head = ring_head;
  current_segment = NULL;
}

// Releases the snapshots from before the last barrier, which has become a checkpoint.
void commit_snapshots(void) {
  ring_tail = barrier_ring_head;
  for (struct segment *segment = segments; segment; segment = segment->next) {
    if (!segment->used_bytes || segment->barrier_id >= committed_barrier_id) continue;
    segment->used_bytes = 0;
    journal_usage.live_segment_bytes -= segment->size;
  }
}

// Unregistering waits for the GPU, so no work may be queued. The context must be current.
void free_unused_segments(struct instance *instance) {
  for (struct segment **link = &segments, *segment; (segment = *link);) {
    if (segment->used_bytes || (segment->registered_instance == instance &&
                                instance->driver.cuMemHostUnregister(segment->start))) {
      link = &segment->next;
      continue;
    }
    *link = segment->next;
    journal_usage.segment_bytes -= segment->size;
    munmap(segment->start, segment->size);
    free(segment);
  }
}
