// How a thread enters and leaves the active instance: the big lock, and the per-thread driver state
// that a new instance must be given. `enter` and `leave` are inline, since every call runs them.
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "core/device.h"
#include "core/instance.h"

enum { MAX_CONTEXT_DEPTH = 32 };

struct thread {
  struct instance *bound_instance;            // the instance that has this thread's context stack
  struct instance *_Atomic entered_instance;  // the instance that this thread is calling now
  unsigned lock_depth;                        // the big lock is re-entrant
  unsigned context_depth;                     // depth of this thread's context stack
  CUdevice current_device;                    // of the top of that stack, unless it is empty
  uint8_t device_stack[MAX_CONTEXT_DEPTH];    // deeper contexts are those of the protected GPU
  bool follows_protected_device;              // set in the shim's own threads
  CUstreamCaptureMode capture_mode;           // the driver keeps this per thread
  CUstream per_thread_stream;                 // substitute for CU_STREAM_PER_THREAD
  unsigned stream_context_generation;         // `primary_context.generation` at its creation
  bool in_step;                               // see core/step_state.h
  struct thread *next;
};

extern __thread struct thread thread __attribute__((tls_model("initial-exec")));
extern struct instance *_Atomic active_instance;

void lock(void);
bool lock_with_timeout(uint64_t timeout_ns);
void unlock(void);
void bind_thread(struct instance *instance);
void push_thread_device(CUdevice device);
void pop_thread_device(void);
void wait_for_recovery(void);
bool is_instance_in_use(struct instance *instance);
void wait_until_unused(struct instance *instance);
void reset_dispatch_after_fork(void);
bool recover_from_error(struct instance *instance, CUresult error, const char *call);

// Whether this thread's current context is that of a GPU other than the protected one.
static inline bool is_on_other_device(void) {
  return thread.context_depth && thread.current_device != primary_context.device;
}

static inline struct instance *enter(void) {
  for (;;) {
    struct instance *instance = atomic_load_explicit(&active_instance, memory_order_acquire);
    atomic_store_explicit(&thread.entered_instance, instance, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    if (instance != atomic_load_explicit(&active_instance, memory_order_relaxed)) continue;
    if (__builtin_expect(instance == thread.bound_instance, 1)) return instance;
    bind_thread(instance);
  }
}

// Returns whether the call must be repeated. A success that raced with a fault is repeated too.
static inline bool leave(struct instance *instance, CUresult result, const char *call) {
  atomic_store_explicit(&thread.entered_instance, NULL, memory_order_release);
  if (__builtin_expect(result == CUDA_SUCCESS && !instance->is_dead, 1)) return false;
  return recover_from_error(instance, result, call);
}

enum { MAX_FAULTS_PER_CALL = 16 };

// The result of a call that succeeded and was recorded. Any later recovery reproduces its effect,
// so it must not be repeated. FORWARD converts this to CUDA_SUCCESS.
#define CALL_RECORDED ((CUresult)0x7FC0C0C0)

// Evaluates `call` with `instance` as the active instance, and again after each recovery.
#define FORWARD(call) FORWARD_AS(__func__, call)

// The same, but a fault is reported as one that `call_name` showed.
#define FORWARD_AS(call_name, call)                                      \
  ({                                                                     \
    CUresult forwarded_result;                                           \
    for (int fault_count = 0;; fault_count++) {                          \
      struct instance *instance = enter();                               \
      forwarded_result = (call);                                         \
      if (forwarded_result == CALL_RECORDED) break;                      \
      if (!leave(instance, forwarded_result, call_name)) break;          \
      if (fault_count == MAX_FAULTS_PER_CALL) break;                     \
    }                                                                    \
    forwarded_result == CALL_RECORDED ? CUDA_SUCCESS : forwarded_result; \
  })

#define LOCKED(call)                        \
  ({                                        \
    lock();                                 \
    CUresult locked_result = FORWARD(call); \
    unlock();                               \
    locked_result;                          \
  })

// Evaluates `expression` under the big lock, after a call that was made without it. If a recovery
// came between the two, `leave` repeats both. The result must go directly to FORWARD.
#define RECORD(expression)                                                          \
  ({                                                                                \
    thread.entered_instance = NULL;                                                 \
    lock();                                                                         \
    CUresult record_result =                                                        \
        active_instance == instance ? (expression) ?: CALL_RECORDED : CUDA_SUCCESS; \
    unlock();                                                                       \
    record_result;                                                                  \
  })
