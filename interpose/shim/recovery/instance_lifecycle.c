#include "recovery/instance_lifecycle.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "base/library_clone.h"
#include "base/macros.h"
#include "clones/isolated_clone.h"
#include "core/address_space.h"
#include "core/callbacks.h"
#include "core/collective_ops.h"
#include "core/device.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/kernels.h"
#include "ipc/supervisor_client.h"
#include "journal/journal.h"
#include "memory/chunks.h"
#include "objects/idle_contexts.h"
#include "record/hang_detection.h"

static int driver_fd = -1;                // held open, since an upgrade may replace it on disk
__thread unsigned initializing_clone_id;  // the clone that this thread is initializing, or 0

// Creates the shim's own streams, events and kernels. The context of `instance` must be current.
CUresult init_context_resources(struct instance *instance) {
  TRY(instance->driver.cuStreamCreate(&instance->stream, CU_STREAM_NON_BLOCKING));
  TRY(instance->driver.cuEventCreate(&instance->join_event, CU_EVENT_DISABLE_TIMING));
  TRY(instance->driver.cuEventCreate(&instance->pause_event, CU_EVENT_DEFAULT));
  TRY(instance->driver.cuEventCreate(&instance->resume_event, CU_EVENT_DEFAULT));
  TRY(instance->driver.cuMemHostRegister_v2(shared_page, get_page_size(),
                                            CU_MEMHOSTREGISTER_DEVICEMAP));
  TRY(load_shim_kernels(instance));
  return init_hang_detection(instance);
}

// The context of `instance` must be current. If protection can still move to another GPU, the
// snapshot ring is registered later, by `claim_device`.
CUresult init_instance_resources(struct instance *instance) {
  Dl_info driver;
  if (driver_fd < 0 && dladdr(instance->driver.cuInit, &driver))
    driver_fd = open(driver.dli_fname, O_RDONLY | O_CLOEXEC);
  TRY(reserve_arena(instance));
  TRY(init_context_resources(instance));
  bool can_move = instance == &first_instance && claimed_device == NO_DEVICE;
  return can_move ? CUDA_SUCCESS : register_snapshot_ring(instance);
}

// Each later instance is a copy of the driver's file. Call after `init_instance_resources`.
bool is_driver_within_file_size_limit(void) {
  struct stat status;
  return fstat(driver_fd, &status) || check_file_size_limit(status.st_size);
}

// Instances are never freed: a thread may still hold one that it read just before a recovery.
static struct instance *prepared_instance;
static unsigned clone_count;

static void load_driver_clone(struct instance *instance) {
  static const char name[] = "libcuda-standby";
  if (shim_config->unload_drivers)
    instance->isolated_clone = load_isolated_clone(driver_fd, name, NULL, &instance->library_clone);
  if (!instance->isolated_clone) instance->library_clone = load_library_clone(driver_fd, name);
}

// The part of the next `open_instance` that takes no GPU memory.
CUresult prepare_instance(void) {
  if (prepared_instance) return CUDA_SUCCESS;
  struct instance *instance = calloc(1, sizeof *instance);
  if (instance) load_driver_clone(instance);
  if (!instance || !(instance->library = instance->library_clone.library))
    return free(instance), CUDA_ERROR_SHARED_OBJECT_INIT_FAILED;
  resolve_driver_functions(instance);
  instance->translates_handles = true;
  // An instance never allocates addresses that were mapped when it initialized. The arena is only a
  // placeholder mapping on the CPU's side, and `reserve_arena` restores it.
  munmap((void *)ARENA, ARENA_BYTES);
  initializing_clone_id = ++clone_count;
  CUresult result = instance->driver.cuInit(0);
  initializing_clone_id = 0;
  if (instance->isolated_clone) finish_clone_initialization(instance->isolated_clone);
  stop_threads_at_exit();
  if (!result) prepared_instance = instance;
  return result;
}

static CUresult start_instance(struct instance *instance) {
  TRY(instance->driver.cuDevicePrimaryCtxRetain(&instance->context, instance->device));
  TRY(instance->driver.cuCtxPushCurrent_v2(instance->context));
  CUresult result = init_instance_resources(instance);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return result;
}

CUresult open_instance(int slot, struct instance **opened) {
  TRY(prepare_instance());
  struct instance *instance = prepared_instance;
  prepared_instance = NULL;
  instance->slot = slot;
  instance->device = selected_device;
  initializing_clone_id = clone_count;
  CUresult result = start_instance(instance);
  initializing_clone_id = 0;
  stop_threads_at_exit();
  if (result) shut_down_instance(instance);
  if (!result) *opened = instance;
  return result;
}

// Frees the context's device memory and most of the clone's 90 MiB; `fence_instance` unmaps the
// chunks. Returns whether the context could be destroyed.
bool shut_down_instance(struct instance *instance) {
  bool is_unused = collective_ops.close_instance_comms(instance);
  if (is_unused) instance->driver.cuDevicePrimaryCtxReset_v2(instance->device);
  if (is_unused) reset_idle_contexts(instance);
  if (is_unused) collective_ops.unload_nccl_libraries(instance);
  share_clone_segments(instance->library_clone);
  return is_unused;
}

// Exit handlers run newest first, so this is called after each instance has added its own.
void stop_threads_at_exit(void) { atexit(core_callbacks.stop_threads); }
