// The exports that allocate and free pinned host memory.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>

#include "base/driver.gen.h"
#include "base/macros.h"
#include "core/address_space.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "ipc/process_state.h"
#include "memory/pinned.h"
#include "objects/pass.gen.h"

// Keeps the shim's buffers adjacent and apart from other mappings, so that `has_pinned_address` has
// a narrow range to test. An unmapped page follows each buffer, so that an overrun faults.
static void *get_next_address_hint(size_t size) {
  static size_t offset;
  void *hint = (void *)(ARENA + ARENA_BYTES + CHUNK_SPACE_BYTES + offset);
  offset = (offset + round_up(size + get_page_size(), GRANULE)) % CHUNK_SPACE_BYTES;
  return hint;
}

// MAP_SHARED, like the driver's own pinned memory: a fork must not make these pages copy-on-write.
static CUresult allocate_pinned(struct instance *instance, void **start, size_t size,
                                unsigned flags) {
  if (!is_protecting() || !thread.context_depth || !start || !size || flags > 7)
    return pass_cuMemHostAlloc(instance, start, size, flags);
  struct pinned_buffer buffer = {.size = size, .flags = flags, .is_shim_owned = true};
  buffer.start = mmap(get_next_address_hint(size), buffer.size, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (buffer.start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result = register_pinned_buffer(instance, &buffer);
  if (!result && !add_pinned_buffer(buffer)) {
    instance->driver.cuMemHostUnregister(buffer.start);
    result = CUDA_ERROR_OUT_OF_MEMORY;
  }
  if (result) return munmap(buffer.start, buffer.size), result;
  *start = buffer.start;
  return CUDA_SUCCESS;
}

// The registration is portable, so pinned memory claims no GPU. It is made in the protected
// context, since the program may reset an idle one.
static CUresult allocate_in_protected_context(struct instance *instance, void **start, size_t size,
                                              unsigned flags) {
  if (!is_protecting() || !is_on_other_device())
    return allocate_pinned(instance, start, size, flags);
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUresult result = allocate_pinned(instance, start, size, flags);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return result;
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
  return LOCKED(allocate_in_protected_context(instance, start, size, flags));
}

CUresult cuMemAllocHost_v2(void **start, size_t size) { return cuMemHostAlloc(start, size, 0); }

static bool get_owned_buffer_flags(void *start, unsigned *flags) {
  lock();
  struct pinned_buffer *buffer = find_pinned_buffer((uintptr_t)start);
  bool found = buffer && buffer->is_shim_owned;
  if (found) *flags = buffer->flags | CU_MEMHOSTALLOC_DEVICEMAP;
  unlock();
  return found;
}

CUresult cuMemFreeHost(void *start) {
  if (!get_owned_buffer_flags(start, &(unsigned){0}))
    return FORWARD(pass_cuMemFreeHost(instance, start));
  return cuMemHostUnregister(start);
}

CUresult cuMemHostGetFlags(unsigned *flags, void *start) {
  return flags && get_owned_buffer_flags(start, flags)
             ? CUDA_SUCCESS
             : FORWARD(pass_cuMemHostGetFlags(instance, flags, start));
}
