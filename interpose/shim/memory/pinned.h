// Pinned host memory. The driver's allocations are freed with their context, so the shim maps its
// own and registers it, and registers it again after a recovery.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/handle_table.h"
#include "core/instance.h"

struct pinned_buffer {
  char *start;
  size_t size;
  unsigned flags;
  bool is_shim_owned;           // mapped by the shim, for cuMemHostAlloc
  bool is_written_by_device;    // queued work may write to it
  struct object *registration;  // under step retry, so that the standby registers it in advance
};

extern uint64_t pinned_buffer_generation;  // counts additions and removals

struct pinned_buffer *find_pinned_buffer(uintptr_t address);
bool has_pinned_address(const void *parameters, size_t size);
CUresult migrate_pinned_buffers(struct instance *instance);
CUresult reregister_pinned_buffers(struct instance *instance);
CUresult record_host_registration(void *start, size_t size, unsigned flags);
CUresult record_host_unregistration(void *start);
void unregister_pinned_from_standby(void);
void remove_all_pinned_buffers(struct instance *instance);
CUresult register_pinned_buffer(struct instance *instance, const struct pinned_buffer *buffer);
bool add_pinned_buffer(struct pinned_buffer buffer);
