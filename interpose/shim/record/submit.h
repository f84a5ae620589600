// Submits the entries that need nothing from the host, for a replay or a new capture.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "objects/functions.h"
#include "record/staging.h"

void unpack_launch(struct instance *instance, const struct entry *entry,
                   const struct function *function, const struct staging *staging, void *bytes,
                   void **parameters);
CUresult submit_entry(struct instance *instance, const struct entry *entry, CUstream stream,
                      bool allows_overlap);
CUresult submit_launch(struct instance *instance, const struct entry *entry,
                       const struct staging *staging, CUstream stream, bool allows_overlap);
