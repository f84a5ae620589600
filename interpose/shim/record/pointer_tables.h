// Pointer tables: device memory to which the program has uploaded pinned addresses. A launch that
// has a table as a parameter may use the buffers in it.
//
// A kernel can overwrite a table, as when an allocator reuses its memory. So the first such launch
// after each commit downloads the table, and the next commit updates or removes it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/stream.h"

#define MAX_POINTER_TABLE_BYTES (64 * KIB)

struct pointer_table {
  struct device_range range;
  struct snapshot *contents;  // downloaded since the last commit, or NULL
  unsigned address_count;
  uintptr_t addresses[MAX_PINNED_ARGUMENTS + 1];  // one per buffer; a launch rejects a full array
};

// All under the big lock.
extern unsigned pointer_table_count;
extern uint64_t pointer_table_generation;  // changes with any table

void track_uploaded_table(CUdeviceptr destination, const void *source, size_t size);
const struct pointer_table *find_pointer_table(CUdeviceptr address);
CUresult download_pointer_tables(struct instance *instance, struct stream *stream,
                                 const struct pinned_arguments *pinned_arguments);
void refresh_pointer_tables(void);
