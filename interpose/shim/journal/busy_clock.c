#include "journal/busy_clock.h"

#include "base/clock.h"
#include "core/dispatch.h"
#include "ipc/process_state.h"
#include "journal/entry.h"
#include "journal/recording.h"
#include "journal/stream.h"

#define SAMPLE_INTERVAL_NS (100 * MILLISECOND)

// All under the big lock.
static uint64_t idle_ns;        // the total before `idle_start_ns`
static uint64_t idle_start_ns;  // the time of the last sample if it found the GPU idle, else 0
static uint64_t sampled_count;  // `submission_count` at the last sample

static bool is_still_idle(void) { return idle_start_ns && submission_count == sampled_count; }

// Under the big lock. Monotonic.
uint64_t get_busy_time_ns(void) {
  return (is_still_idle() ? idle_start_ns : get_time_ns()) - idle_ns;
}

// An interval is idle if all work had finished at its start, and none was submitted during it. The
// driver is queried only while the journal has entries and the program submits nothing.
void *measure_idle_time(void *unused) {
  for (; is_protecting(); sleep_ns(SAMPLE_INTERVAL_NS)) {
    lock();
    bool was_idle = is_still_idle();
    bool can_query = submission_count == sampled_count && journal.size && is_protecting() &&
                     !is_exiting && !open_capture_count;
    bool is_idle = was_idle || (can_query && !has_pending_work(active_instance));
    uint64_t time_ns = get_time_ns();
    if (was_idle) idle_ns += time_ns - idle_start_ns;
    idle_start_ns = is_idle ? time_ns : 0;
    sampled_count = submission_count;
    unlock();
  }
  return unused;
}
