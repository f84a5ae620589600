#include "journal/recording.h"

#include <stdlib.h>

#include "core/epoch.h"
#include "journal/entry.h"

_Atomic unsigned open_capture_count;                    // counted even without protection
static LIST_HEAD(, recording) unreferenced_recordings;  // the journal may still launch them

void collect_recordings(void) {
  for (struct recording *recording = LIST_FIRST(&unreferenced_recordings), *next; recording;
       recording = next) {
    next = LIST_NEXT(recording, link);
    if (journal.size && recording->needed_until > committed_barrier_id) continue;
    LIST_REMOVE(recording, link);
    free(recording->entries.bytes);
    free(recording->totals);
    free(recording);
  }
}

void release_recording(struct recording *recording) {
  if (--recording->reference_count) return;
  LIST_INSERT_HEAD(&unreferenced_recordings, recording, link);
  collect_recordings();
}

struct recording *create_recording(void) {
  static uint64_t recording_count;
  struct recording *recording = malloc(sizeof *recording);
  if (recording) *recording = (struct recording){.id = ++recording_count, .reference_count = 1};
  return recording;
}
