#include "core/dispatch.h"

#include <pthread.h>

#include "base/clock.h"
#include "core/callbacks.h"
#include "core/device.h"
#include "core/errors.h"
#include "core/instance.h"
#include "ipc/process_state.h"

__thread struct thread thread;
struct instance *_Atomic active_instance = &first_instance;

static pthread_mutex_t big_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t threads_lock = PTHREAD_MUTEX_INITIALIZER;
static struct thread *threads;
static pthread_key_t thread_exit_key;

void lock(void) {
  if (!thread.lock_depth++) pthread_mutex_lock(&big_lock);
}

bool lock_with_timeout(uint64_t timeout_ns) {
  if (!thread.lock_depth && !WAIT_UNTIL(!pthread_mutex_trylock(&big_lock), timeout_ns, MILLISECOND))
    return false;
  thread.lock_depth++;
  return true;
}

void unlock(void) {
  if (!--thread.lock_depth) pthread_mutex_unlock(&big_lock);
}

static void unregister_thread(void *unused) {
  (void)unused;
  if (thread.per_thread_stream && !is_exiting)
    core_callbacks.destroy_stream(thread.per_thread_stream);
  thread.per_thread_stream = NULL;
  pthread_mutex_lock(&threads_lock);
  struct thread **link = &threads;
  while (*link && *link != &thread) link = &(*link)->next;
  if (*link) *link = thread.next;
  pthread_mutex_unlock(&threads_lock);
}

static void create_thread_exit_key(void) {
  pthread_key_create(&thread_exit_key, unregister_thread);
}

static void register_thread(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, create_thread_exit_key);
  pthread_setspecific(thread_exit_key, &thread);
  pthread_mutex_lock(&threads_lock);
  thread.next = threads;
  threads = &thread;
  pthread_mutex_unlock(&threads_lock);
}

static CUdevice get_stacked_device(unsigned index) {
  return index < MAX_CONTEXT_DEPTH ? thread.device_stack[index] : primary_context.device;
}

void push_thread_device(CUdevice device) {
  if (thread.context_depth < MAX_CONTEXT_DEPTH) thread.device_stack[thread.context_depth] = device;
  thread.context_depth++;
  thread.current_device = device;
}

void pop_thread_device(void) {
  if (thread.context_depth && --thread.context_depth)
    thread.current_device = get_stacked_device(thread.context_depth - 1);
}

void bind_thread(struct instance *instance) {
  load_first_instance();
  if (instance == &suspended_instance) lock(), unlock();  // held until the program is resumed
  if (instance != active_instance) return;
  if (!thread.bound_instance) register_thread();
  thread.bound_instance = instance;
  if (!instance->translates_handles) return;
  // A protected program has only primary contexts, so their devices describe its context stack.
  for (unsigned i = 0; i < thread.context_depth; i++)
    instance->driver.cuCtxPushCurrent_v2(instance->idle_contexts[get_stacked_device(i)]
                                             ?: instance->context);
  instance->driver.cuThreadExchangeStreamCaptureMode(&(CUstreamCaptureMode){thread.capture_mode});
}

static CUresult follow_protected_device(struct instance *instance) {
  if (!thread.follows_protected_device || !is_on_other_device()) return CUDA_SUCCESS;
  TRY(instance->driver.cuCtxSetCurrent(instance->context));
  pop_thread_device();
  push_thread_device(primary_context.device);
  return CUDA_SUCCESS;
}

// Waits for a recovery that is under way, and binds this thread to the active instance. One of the
// shim's own threads, which must hold the big lock, also gets the protected context.
void wait_for_recovery(void) { (void)FORWARD(follow_protected_device(instance)); }

bool is_instance_in_use(struct instance *instance) {
  pthread_mutex_lock(&threads_lock);
  struct thread *other = threads;
  while (other && other->entered_instance != instance) other = other->next;
  pthread_mutex_unlock(&threads_lock);
  return other;
}

// Waits up to 2 s until no thread is inside `instance`. `enter` has no memory fence, so the first
// sleep lets its store become visible. A thread that remains after the timeout is blocked in the
// driver, and no longer reads the handle table.
void wait_until_unused(struct instance *instance) {
  sleep_ns(MILLISECOND);
  WAIT_UNTIL(!is_instance_in_use(instance), 2 * SECOND, MILLISECOND);
}

void reset_dispatch_after_fork(void) {
  big_lock = threads_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
  threads = NULL;
}

// The result of a function of unknown type may equal a sticky error's code by coincidence.
static bool is_fault_confirmed(struct instance *instance, CUresult error) {
  return is_protecting() ? get_sticky_error(instance) != CUDA_SUCCESS : error != CUDA_ERROR_UNKNOWN;
}

// Called for every call that failed or raced with a fault. Returns whether to repeat the call.
bool recover_from_error(struct instance *instance, CUresult error, const char *call) {
  if (!instance->is_dead && (!is_sticky_error(error) || is_exiting)) return false;
  lock();
  if (!instance->is_dead && primary_context.virtual_handle && is_fault_confirmed(instance, error))
    core_callbacks.handle_fault(instance, error, call);
  bool has_migrated = active_instance != instance;
  unlock();
  return has_migrated;
}
