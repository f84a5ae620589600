#include "memory/pinned.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/macros.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/step_state.h"
#include "ipc/process_state.h"

uint64_t pinned_buffer_generation;
static struct pinned_buffer *buffers;  // sorted by address
static size_t buffer_count, buffer_capacity;

// The number of buffers that start at or below the address.
static size_t count_buffers_up_to(uintptr_t address) {
  size_t low = 0, high = buffer_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if ((uintptr_t)buffers[middle].start <= address) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// The result is valid until a buffer is added or removed.
struct pinned_buffer *find_pinned_buffer(uintptr_t address) {
  size_t preceding_count = count_buffers_up_to(address);
  struct pinned_buffer *buffer = preceding_count ? &buffers[preceding_count - 1] : NULL;
  return buffer && address - (uintptr_t)buffer->start < buffer->size ? buffer : NULL;
}

// Returns how many leading words of `parameters` cannot lie between `low` and `low + span`, judged
// by their upper 32 bits. It is vectorized: PyTorch's kernels take about a kilobyte of parameters,
// and this scan is most of the shim's cost per launch.
static size_t count_out_of_range_words(const void *parameters, size_t size, uintptr_t low,
                                       uintptr_t span) {
  typedef uint32_t halves __attribute__((vector_size(16), aligned(8), may_alias));
  const halves *vectors = parameters;
  uint32_t first = low >> 32, range = ((low + span) >> 32) - first;
  halves in_range = {0};
  for (size_t i = 0; i < size / sizeof *vectors; i++)
    in_range |= (halves)(vectors[i] - first <= range);
  return in_range[1] | in_range[3] ? 0 : size / sizeof *vectors * 2;
}

bool has_pinned_address(const void *parameters, size_t size) {
  if (!buffer_count) return false;
  uintptr_t low = (uintptr_t)buffers[0].start;
  uintptr_t span =
      (uintptr_t)buffers[buffer_count - 1].start + buffers[buffer_count - 1].size - low;
  const uintptr_t *words = parameters;
  for (size_t i = count_out_of_range_words(parameters, size, low, span); i < size / sizeof *words;
       i++)
    if (__builtin_expect(words[i] - low < span, 0) && find_pinned_buffer(words[i])) return true;
  return false;
}

CUresult register_pinned_buffer(struct instance *instance, const struct pinned_buffer *buffer) {
  if (!buffer->is_shim_owned)
    return instance->driver.cuMemHostRegister_v2(buffer->start, buffer->size, buffer->flags);
  return instance->driver.cuMemHostRegister_v2(
      buffer->start, round_up(buffer->size, get_page_size()),
      CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
}

// Registering vLLM's buffers takes 0.2 s, so under step retry the standby does it before a fault.
struct registration {
  struct object object;
  struct pinned_buffer buffer;
};

static CUresult create_registration(struct instance *instance, struct object *object,
                                    void **driver_handle) {
  TRY(register_pinned_buffer(instance, &((struct registration *)object)->buffer));
  *driver_handle = object;
  return CUDA_SUCCESS;
}

static void destroy_registration(struct instance *instance, struct object *object,
                                 void *driver_handle) {
  (void)driver_handle;
  instance->driver.cuMemHostUnregister(((struct registration *)object)->buffer.start);
}

static const struct object_kind registration_kind = {
    .is_prebuilt = true, .create = create_registration, .destroy = destroy_registration};

static void register_in_standby(struct pinned_buffer *buffer) {
  struct registration *registration = allocate_object(&registration_kind, sizeof *registration);
  if (!registration) return;
  registration->buffer = *buffer;
  add_object(active_instance, buffer->registration = &registration->object, NULL);
}

static void unregister_from_standby(struct pinned_buffer *buffer) {
  if (buffer->registration) remove_object(buffer->registration);
  buffer->registration = NULL;
}

void unregister_pinned_from_standby(void) {
  for (size_t i = 0; i < buffer_count; i++) unregister_from_standby(&buffers[i]);
}

bool add_pinned_buffer(struct pinned_buffer buffer) {
  if (buffer_count == buffer_capacity) {
    struct pinned_buffer *grown = reallocarray(buffers, 2 * buffer_capacity + 16, sizeof *grown);
    if (!grown) return false;
    buffers = grown;
    buffer_capacity = 2 * buffer_capacity + 16;
  }
  size_t index = count_buffers_up_to((uintptr_t)buffer.start);
  memmove(&buffers[index + 1], &buffers[index], (buffer_count++ - index) * sizeof *buffers);
  buffers[index] = buffer;
  pinned_buffer_generation++;
  if (step_retry_enabled) register_in_standby(&buffers[index]);
  return true;
}

static void remove_pinned_buffer(struct pinned_buffer *buffer) {
  pinned_buffer_generation++;
  unregister_from_standby(buffer);
  if (buffer->is_shim_owned) munmap(buffer->start, buffer->size);
  memmove(buffer, buffer + 1, (buffers + --buffer_count - buffer) * sizeof *buffers);
}

CUresult record_host_registration(void *start, size_t size, unsigned flags) {
  if (!is_protecting()) return CUDA_SUCCESS;
  bool is_added =
      add_pinned_buffer((struct pinned_buffer){.start = start, .size = size, .flags = flags});
  return is_added ? CUDA_SUCCESS : disable_protection("the host is out of memory");
}

CUresult record_host_unregistration(void *start) {
  struct pinned_buffer *buffer = find_pinned_buffer((uintptr_t)start);
  if (buffer) remove_pinned_buffer(buffer);
  return CUDA_SUCCESS;
}

// Called after the replay, so that a kernel with an untracked pointer to this memory faults during
// the replay instead of writing it twice.
CUresult migrate_pinned_buffers(struct instance *instance) {
  for (size_t i = 0; i < buffer_count; i++)
    if (!buffers[i].registration) TRY(register_pinned_buffer(instance, &buffers[i]));
  return CUDA_SUCCESS;
}

// Moves each registration to the current context, so that it outlives the one that made it.
CUresult reregister_pinned_buffers(struct instance *instance) {
  for (size_t i = 0; i < buffer_count; i++) {
    TRY(instance->driver.cuMemHostUnregister(buffers[i].start));
    TRY(register_pinned_buffer(instance, &buffers[i]));
  }
  return CUDA_SUCCESS;
}

void remove_all_pinned_buffers(struct instance *instance) {
  while (buffer_count) {
    instance->driver.cuMemHostUnregister(buffers[buffer_count - 1].start);
    remove_pinned_buffer(&buffers[buffer_count - 1]);
  }
}
