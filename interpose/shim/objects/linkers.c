#include "objects/linkers.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "core/epoch.h"
#include "core/errors.h"
#include "core/state.h"
#include "ipc/process_state.h"
#include "journal/journal.h"
#include "objects/modules.h"

// An input, or an image that cuLinkComplete returned.
struct link_buffer {
  STAILQ_ENTRY(link_buffer) link;
  bool is_input;
  CUjitInputType type;
  char *name;
  struct jit_options_copy options;
  size_t size;
  _Alignas(16) char data[];
};

struct linker {
  struct instance *instance;  // the owner of `state`
  CUlinkState state;
  bool is_untracked;
  struct jit_options_copy options;  // as they were before the driver wrote to their values
  void **output_values;             // the program's array, if it must stay valid
  STAILQ_HEAD(, link_buffer) buffers;
};

unsigned untracked_linker_count;

// Opens a gap that lasts until a checkpoint after `free_linker`.
void stop_tracking_linker(struct linker *linker) {
  if (!linker || linker->is_untracked) return;
  lock();
  linker->is_untracked = true;
  untracked_linker_count++;
  open_gap("code is being linked");
  unlock();
}

bool can_store_options(struct jit_options jit) {
  return jit.count <= MAX_JIT_OPTIONS && has_supported_jit_options(jit);
}

// Returns NULL if the host is out of memory.
struct linker *allocate_linker(struct jit_options jit) {
  struct linker *linker = calloc(1, sizeof *linker);
  if (!linker) return NULL;
  STAILQ_INIT(&linker->buffers);
  if (!can_store_options(jit)) return stop_tracking_linker(linker), linker;
  for (unsigned i = 0; i < jit.count; i++) {
    linker->options.keys[i] = jit.keys[i];
    linker->options.values[i] = jit.values[i];
    if (is_output_option(jit.keys[i])) linker->output_values = (void **)jit.values;
  }
  linker->options.count = jit.count;
  return linker;
}

void free_linker(struct linker *linker) {
  if (!linker) return;
  if (linker->is_untracked) lock(), untracked_linker_count--, unlock();
  for (struct link_buffer *buffer; (buffer = STAILQ_FIRST(&linker->buffers));) {
    STAILQ_REMOVE_HEAD(&linker->buffers, link);
    free(buffer->name), free(buffer);
  }
  free(linker);
}

// Returns where cuLinkCreate in `instance` must write its result.
CUlinkState *bind_linker(struct instance *instance, struct linker *linker) {
  linker->instance = instance;
  return &linker->state;
}

CUlinkState get_link_state(const struct linker *linker) { return linker ? linker->state : NULL; }

static CUresult recreate_link_state(struct instance *instance, struct linker *linker) {
  struct jit_options_copy options = linker->options;
  void **values = linker->output_values ?: options.values;
  memcpy(values, linker->options.values, options.count * sizeof *values);
  TRY(instance->driver.cuLinkCreate_v2(options.count, options.keys, values, &linker->state));
  struct link_buffer *buffer;
  STAILQ_FOREACH(buffer, &linker->buffers, link) {
    if (!buffer->is_input) continue;
    options = buffer->options;
    TRY(instance->driver.cuLinkAddData_v2(linker->state, buffer->type, buffer->data, buffer->size,
                                          buffer->name, options.count, options.keys,
                                          options.values));
  }
  linker->instance = instance;
  return CUDA_SUCCESS;
}

CUresult migrate_linker(struct instance *instance, struct linker *linker) {
  if (!linker || linker->instance == instance) return CUDA_SUCCESS;
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUresult result = recreate_link_state(instance, linker);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return result;
}

static struct link_buffer *append_buffer(struct linker *linker, const void *data, size_t size) {
  struct link_buffer *buffer = calloc(1, sizeof *buffer + size + 1);  // PTX ends with a zero byte
  if (!buffer) return NULL;
  buffer->size = size;
  memcpy(buffer->data, data, size);
  STAILQ_INSERT_TAIL(&linker->buffers, buffer, link);
  return buffer;
}

// Call after the driver has accepted the input.
void record_linker_input(struct linker *linker, CUjitInputType type, const void *data, size_t size,
                         const char *name, struct jit_options jit) {
  if (!is_protecting() || linker->is_untracked) return;
  struct link_buffer *buffer = append_buffer(linker, data, size);
  if (!buffer || (name && !(buffer->name = strdup(name))))
    return (void)disable_protection("the host is out of memory");
  buffer->is_input = true;
  buffer->type = type;
  store_options(&buffer->options, jit);
}

// Replaces `*image` with a copy, since the driver's memory does not outlive its instance.
CUresult retain_linker_output(struct linker *linker, void **image, size_t size) {
  struct link_buffer *buffer = append_buffer(linker, *image, size);
  if (!buffer) return CUDA_ERROR_OUT_OF_MEMORY;
  *image = buffer->data;
  return CUDA_SUCCESS;
}

// The reset of a dead instance's context destroys its link states.
CUresult destroy_link_state(struct instance *instance, struct linker *linker) {
  if (linker && linker->instance != instance) return CUDA_SUCCESS;
  return instance->driver.cuLinkDestroy(get_link_state(linker));
}
