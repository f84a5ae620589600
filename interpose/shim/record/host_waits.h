// Streams that wait for a word in host memory.
//
// The host may change any buffer before it releases the stream, so such a wait opens a gap. No
// barrier is inserted until the stream has passed it, since the barrier could block work that the
// host needs first.
#pragma once

#include <stdbool.h>

#include "journal/stream.h"

#define HOST_WAIT_REASON \
  "a stream waits for a word in host memory; block it with cuLaunchHostFunc or an event"

void track_host_wait(const struct stream *stream);
bool has_pending_host_wait(void);
