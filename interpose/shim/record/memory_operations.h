// Stream memory operations: waits for a word, and writes of one.
//
// Replay runs work in submission order, so it checks each wait's condition instead of blocking. A
// write to pinned memory is performed only if the program cannot have seen it. For a wait on host
// memory, see host_waits.h.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "journal/stream.h"

// A wait and a write have the same layout, so `waitValue` describes both.
typedef CUstreamBatchMemOpParams memory_operation;

CUresult record_memory_operations(struct instance *instance, struct stream *stream,
                                  const memory_operation *operations, unsigned count,
                                  struct entry **created_entry);
CUresult finish_memory_operations(struct instance *instance, struct stream *stream,
                                  const memory_operation *operations, unsigned count,
                                  struct entry *entry, CUresult result);
CUresult submit_memory_operations(struct instance *instance, const memory_operation *operations,
                                  unsigned count, CUstream stream);
size_t get_operand_size(const memory_operation *operation);
bool is_wait_operation(const memory_operation *operation);
bool is_host_write(const memory_operation *operation);
bool is_wait_satisfied(const memory_operation *operation, uint64_t word);
bool replay_host_write(const struct entry *entry, const memory_operation *operation);
