#include "recovery/standby.h"

#include <malloc.h>
#include <pthread.h>
#include <semaphore.h>
#include <time.h>

#include "base/clock.h"
#include "base/loader_lock.h"
#include "base/macros.h"
#include "base/thread.h"
#include "core/collective_ops.h"
#include "core/device.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/instance.h"
#include "core/step_state.h"
#include "graphs/graph.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "memory/chunks.h"
#include "recovery/dead_modules.h"
#include "recovery/instance_lifecycle.h"
#include "recovery/instance_unload.h"

// A wait for the standby thread ends once the loader's lock has been held this long, since its
// holder may be the waiter. A recovery is then refused.
#define LOADER_TIMEOUT_NS (10 * SECOND)
// Closing an instance is a third of a rebuild. With this much free GPU memory, several times an
// instance's size, up to MAX_UNCLOSED_INSTANCES are closed only after the standby is complete.
#define MIN_SPARE_BYTES (4096 * MIB)
enum { MAX_UNCLOSED_INSTANCES = 2 };

// `work_lock` covers a whole step of the standby thread, or a whole recovery. `mirror_lock` covers
// one use of `standby`, and keeps objects from being removed meanwhile.
static pthread_mutex_t work_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t mirror_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic unsigned lock_waiter_count;  // the standby thread yields while this is not 0
static sem_t wakeups;

static struct instance *standby;
static struct object *last_mirrored;  // the last prebuilt object that `standby` has
static struct instance *retired_instances;
static struct instance *slot_owners[2] = {&first_instance};  // by index in `object.driver_handles`
static bool has_spare_memory;                                // as of the last recovery
static _Atomic bool is_standby_enabled;
static _Atomic uint64_t rebuild_time_ns;
_Atomic bool is_standby_pending;

__attribute__((constructor)) static void init_wakeups(void) { sem_init(&wakeups, 0, 0); }

void wake_standby_thread(void) { sem_post(&wakeups); }

static void lock_with_priority(pthread_mutex_t *mutex) {
  lock_waiter_count++;
  pthread_mutex_lock(mutex);
  lock_waiter_count--;
}

static bool take_work_lock(void) {
  lock_waiter_count++;
  bool is_locked;
  do {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    is_locked = !pthread_mutex_timedlock(&work_lock, &deadline);
  } while (!is_locked && !is_loader_lock_held_for(LOADER_TIMEOUT_NS));
  lock_waiter_count--;
  return is_locked;
}

// The caller holds `mirror_lock`.
static CUresult mirror_object(struct object *object) {
  if (object->driver_handles[standby->slot]) return last_mirrored = object, CUDA_SUCCESS;
  TRY(standby->driver.cuCtxPushCurrent_v2(standby->context));
  CUresult result = object->kind->create(standby, object, &object->driver_handles[standby->slot]);
  standby->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  if (!result) last_mirrored = object;
  return result;
}

void remove_from_standby(struct object *object, void (*unlink_object)(struct object *)) {
  lock_with_priority(&mirror_lock);
  void *driver_handle = standby && !is_exiting ? object->driver_handles[standby->slot] : NULL;
  if (driver_handle && object->kind->destroy &&
      !standby->driver.cuCtxPushCurrent_v2(standby->context)) {
    object->kind->destroy(standby, object, driver_handle);
    standby->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  }
  if (last_mirrored == object) last_mirrored = object->previous;
  remove_dead_modules(object);
  unlink_object(object);
  pthread_mutex_unlock(&mirror_lock);
}

static struct instance *swap_standby(struct instance *next) {
  pthread_mutex_lock(&mirror_lock);
  struct instance *last = standby;
  if (last && !next) fence_instance(last);
  standby = next;
  last_mirrored = NULL;
  pthread_mutex_unlock(&mirror_lock);
  return last;
}

// Resetting a context frees neither executables nor libraries, which hold all their kernels
// unpacked: 160 MiB for PyTorch's. Destroying an executable after the reset crashes the driver.
static void release_slot(struct instance *instance) {
  if (slot_owners[instance->slot] != instance) return;
  pthread_mutex_lock(&mirror_lock);
  for (struct object *object = NULL; (object = get_next_object(&prebuilt_objects, object));) {
    destroy_prebuilt_executable(instance, object);
    add_dead_module(instance, object);
  }
  pthread_mutex_unlock(&mirror_lock);
  slot_owners[instance->slot] = NULL;
}

// The caller holds `work_lock`.
static CUresult open_standby(void) {
  int slot = !active_instance->slot;
  for (struct instance *instance = retired_instances; instance; instance = instance->next_retired) {
    wait_until_unused(instance);
    if (has_spare_memory && instance->slot == slot) release_slot(instance);
  }
  clear_handle_slot(slot);
  slot_owners[slot] = NULL;
  struct instance *instance;
  TRY(open_instance(slot, &instance));
  swap_standby(slot_owners[slot] = instance);
  collective_ops.request_standby_comms(instance);
  return CUDA_SUCCESS;
}

static bool mirror_next_object(CUresult *result) {
  pthread_mutex_lock(&mirror_lock);
  struct object *object = get_next_object(&prebuilt_objects, last_mirrored);
  if (object) *result = mirror_object(object);
  pthread_mutex_unlock(&mirror_lock);
  return object;
}

static void close_instance(struct instance *instance) {
  release_slot(instance);
  destroy_retired_executables(instance);
  bool is_shut_down = shut_down_instance(instance);
  pthread_mutex_lock(&mirror_lock);
  release_dead_modules(instance, is_shut_down);
  pthread_mutex_unlock(&mirror_lock);
  if (is_shut_down) queue_unload(instance);
  malloc_trim(0);
}

static void close_retired_instance(void) {
  wait_until_unused(retired_instances);
  close_instance(retired_instances);
  retired_instances = retired_instances->next_retired;
}

static bool is_standby_needed(void) {
  return is_standby_enabled && is_protecting() && state != SUSPENDED;
}

// The caller holds `work_lock`.
static bool has_unmirrored_objects(void) {
  pthread_mutex_lock(&mirror_lock);
  bool found = standby && get_next_object(&prebuilt_objects, last_mirrored);
  pthread_mutex_unlock(&mirror_lock);
  return found;
}

// A rank's communicators take memory too, and its peers may wait for the dead ones' abort.
static bool check_spare_memory(struct instance *instance) {
  if (!step_retry_enabled || collective_ops.is_rank() ||
      instance->driver.cuCtxPushCurrent_v2(instance->context))
    return false;
  size_t available, total;
  CUresult result = instance->driver.cuMemGetInfo_v2(&available, &total);
  instance->driver.cuCtxPopCurrent_v2(&(CUcontext){0});
  return !result && available >= MIN_SPARE_BYTES;
}

static bool can_defer_close(void) {
  unsigned count = 0;
  for (struct instance *instance = retired_instances; instance; instance = instance->next_retired)
    count++;
  return has_spare_memory && count <= MAX_UNCLOSED_INSTANCES;
}

static void add_retired_instance(struct instance *instance) {
  instance->next_retired = retired_instances;
  retired_instances = instance;
}

// Call after a failure to build the standby. Returns whether to start over, because instances that
// are not closed yet may have been the cause.
static bool cancel_deferred_close(void) {
  if (!has_spare_memory || !retired_instances) return false;
  has_spare_memory = false;
  if (standby) add_retired_instance(swap_standby(NULL));  // it has no deferred objects
  return true;
}

// Does one unit of work, and returns whether there may be more. A failure only disables the
// standby: a recovery tries again, and reports its own error.
static bool run_standby_step(void) {
  CUresult result = CUDA_SUCCESS;
  if (is_exiting) return false;
  if (retired_instances &&
      !(can_defer_close() && is_standby_needed() && (!standby || has_unmirrored_objects()))) {
    close_retired_instance();
  } else if (!is_standby_needed()) {
    if (standby) close_instance(swap_standby(NULL));
    if (state == SUSPENDED) prepare_instance();
    return false;
  } else if (!standby) {
    result = open_standby();
  } else if (!mirror_next_object(&result)) {
    return false;
  }
  if (result && !cancel_deferred_close()) is_standby_enabled = false;
  return true;
}

static void *run_standby_thread(void *unused) {
  for (;; sem_wait(&wakeups)) {
    for (bool has_more_work = true; has_more_work;) {
      WAIT_UNTIL(!lock_waiter_count && get_time_ns() >= rebuild_time_ns, NO_TIMEOUT,
                 MILLISECOND / 10);
      wait_for_loader_lock();  // without `work_lock`, so that a constructor's fault is recovered
      pthread_mutex_lock(&work_lock);
      has_more_work = run_standby_step();
      if (!has_more_work) is_standby_pending = false;
      pthread_mutex_unlock(&work_lock);
      unload_queued_instances(has_more_work);
    }
  }
  return unused;
}

bool start_standby_thread(bool keep_standby) {
  is_standby_enabled = keep_standby;
  bool is_running = start_thread(run_standby_thread, NULL);
  if (!is_running) is_standby_enabled = false;
  return is_running;
}

static bool is_standby_thread_idle(void) {
  if (!take_work_lock()) return false;
  bool is_idle = !retired_instances && !standby == !is_standby_needed() &&
                 !(step_retry_enabled && has_unmirrored_objects());
  pthread_mutex_unlock(&work_lock);
  return is_idle;
}

// Returns once the standby has been opened or closed, as `is_standby_needed` requires. A serving
// engine fills all memory that appears free, so under step retry it also waits for the standby's
// kernels and graphs.
void wait_for_standby_thread(void) {
  rebuild_time_ns = 0;
  while (!WAIT_UNTIL(is_exiting || is_standby_thread_idle(), SECOND, MILLISECOND))
    if (is_loader_lock_held_for(LOADER_TIMEOUT_NS)) return;
}

void stop_standby_thread(void) {
  if (take_work_lock()) pthread_mutex_unlock(&work_lock);
  WAIT_UNTIL(!is_unloading || is_loader_lock_held_for(LOADER_TIMEOUT_NS), NO_TIMEOUT, MILLISECOND);
}

void reset_standby_after_fork(void) {
  work_lock = mirror_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  is_unloading = false;
}

// Blocks the standby thread until `resume_standby_thread`, or returns why it cannot.
const char *pause_standby_thread(void) {
  static const char reason[] = "a library's constructor or destructor keeps a driver from loading";
  if (!take_work_lock()) return reason;
  // One of the shim's threads holds the big lock here, for which the loader lock's holder may wait.
  if (standby || !thread.follows_protected_device || is_loader_lock_available(LOADER_TIMEOUT_NS))
    return NULL;
  return pthread_mutex_unlock(&work_lock), reason;
}

void resume_standby_thread(void) {
  pthread_mutex_unlock(&work_lock);
  wake_standby_thread();
}

void delay_standby_rebuild(uint64_t delay_ns) { rebuild_time_ns = get_time_ns() + delay_ns; }

static CUresult complete_standby(void) {
  // A serving engine may leave too little memory for a third instance.
  while (!standby && retired_instances && step_retry_enabled && !can_defer_close())
    close_retired_instance();
  CUresult result = standby ? CUDA_SUCCESS : open_standby();
  while (!result && mirror_next_object(&result)) continue;
  return result;
}

// Sets `*taken` to an instance with every prebuilt object: the standby, or else a new one.
CUresult take_standby(struct instance **taken) {
  CUresult result = complete_standby();
  if (result && cancel_deferred_close()) result = complete_standby();
  if (!standby) return result;
  has_spare_memory = !result && check_spare_memory(standby);
  is_standby_pending = is_standby_enabled;
  *taken = standby;
  standby = NULL;
  return result;
}

// Unmaps the standby's memory. It maps the chunks' new memory when it is next updated.
void fence_standby(void) {
  has_spare_memory = false;
  if (standby) fence_instance(standby);
  if (standby && standby->device != selected_device) retire_instance(standby), standby = NULL;
  last_mirrored = NULL;
}

// Under the big lock.
void retire_instance(struct instance *instance) {
  if (slot_owners[instance->slot] == instance) retire_collective_executables(instance);
  add_retired_instance(instance);
}
