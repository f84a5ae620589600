// Host memory that kernels can reach and a recovery cannot restore. A recovery is refused if a
// launch may have corrupted such memory, or if its replay would use it a second time.
#pragma once

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/stream.h"

CUresult track_launch_start(struct instance *instance, struct stream *stream, struct entry *entry);
void track_launch_end(struct instance *instance, struct stream *stream, const struct entry *entry);
const char *check_host_memory(struct instance *instance);
