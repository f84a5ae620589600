#include "record/submit.h"

#include <string.h>

#include "core/collective_ops.h"
#include "core/instance.h"
#include "journal/entry.h"
#include "objects/functions.h"
#include "objects/variables.h"
#include "record/staging.h"

enum { MAX_LAUNCH_ATTRIBUTES = 32 };

// Copies the entry's parameters to `bytes`, translated for `instance`, and sets `parameters[i]` to
// the address of each. `staging` may be NULL.
void unpack_launch(struct instance *instance, const struct entry *entry,
                   const struct function *function, const struct staging *staging, void *bytes,
                   void **parameters) {
  size_t size = function->parameter_bytes;
  memcpy(bytes, get_launch_parameters(entry), size);
  if (exposed_variable_count) translate_addresses(instance, bytes, size);
  if (staging) redirect_addresses(staging, bytes, size / sizeof(uintptr_t), false);
  for (uint32_t i = 0; i < function->parameter_count; i++)
    parameters[i] = (char *)bytes + function->parameters[i].offset;
}

CUresult submit_launch(struct instance *instance, const struct entry *entry,
                       const struct staging *staging, CUstream stream, bool allows_overlap) {
  const struct function *function = find_function_with_lock(entry->launch.function);
  if (!function || entry->launch.attribute_count > MAX_LAUNCH_ATTRIBUTES)
    return CUDA_ERROR_NOT_FOUND;
  const CUlaunchAttribute *recorded_attributes = (const CUlaunchAttribute *)entry->data;
  CUlaunchAttribute attributes[MAX_LAUNCH_ATTRIBUTES];
  unsigned count = 0;
  // On the replay stream, the preceding kernel may be one that this kernel must not overlap.
  for (unsigned i = 0; i < entry->launch.attribute_count; i++)
    if (allows_overlap ||
        recorded_attributes[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      attributes[count++] = recorded_attributes[i];

  CUdeviceptr words[function->parameter_bytes / sizeof(CUdeviceptr) + 1];
  void *parameters[function->parameter_count + 1];
  unpack_launch(instance, entry, function, staging, words, parameters);
  const unsigned *grid = entry->launch.grid, *block = entry->launch.block;
  CUlaunchConfig config = {
      grid[0], grid[1],    grid[2], block[0], block[1], block[2], entry->launch.shared_memory,
      stream,  attributes, count};
  return instance->driver.cuLaunchKernelEx(&config, function->object.driver_handles[instance->slot],
                                           parameters, NULL);
}

static CUresult submit_fill(struct instance *instance, const struct entry *entry, CUstream stream) {
  CUdeviceptr destination = translate_address(instance, entry->fill.destination);
  unsigned value = entry->fill.value;
  size_t count = entry->fill.count;
  if (entry->fill.width == 1)
    return instance->driver.cuMemsetD8Async(destination, value, count, stream);
  if (entry->fill.width == 2)
    return instance->driver.cuMemsetD16Async(destination, value, count, stream);
  return instance->driver.cuMemsetD32Async(destination, value, count, stream);
}

// Handles LAUNCH, FILL, COLLECTIVES and COPY entries, and ignores the rest.
CUresult submit_entry(struct instance *instance, const struct entry *entry, CUstream stream,
                      bool allows_overlap) {
  switch (entry->kind) {
    case LAUNCH: return submit_launch(instance, entry, NULL, stream, allows_overlap);
    case FILL: return submit_fill(instance, entry, stream);
    case COLLECTIVES: return collective_ops.submit_collectives(instance, entry, stream);
    case COPY:
      return instance->driver.cuMemcpyDtoDAsync_v2(
          translate_address(instance, entry->copy.destination),
          translate_address(instance, entry->copy.source), entry->copy.size, stream);
    default: return CUDA_SUCCESS;
  }
}
