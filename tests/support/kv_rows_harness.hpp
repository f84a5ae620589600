// Runs jit_handlers/kv_rows.cu on the host, behind three functions of the driver's API.
//
// Each thread of a block is a fiber. A warp runs to its next barrier before another warp starts,
// and the order of warps alternates, so a missing barrier changes the result.

#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(thread_count)
#define __shared__ static

struct alignas(16) ulonglong2 {
  unsigned long long x, y;
};

static struct {
  unsigned x, y;
} blockIdx, threadIdx;

enum class Wait { SHUFFLE, BARRIER, EXIT };
enum Result { SUCCESS = 0, INVALID_VALUE = 1, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
constexpr unsigned WARP_SIZE = 32, MAX_THREAD_COUNT = 1024;

static struct Fiber {
  jmp_buf registers;  // swapcontext would make a system call at each switch
  Wait wait;
  unsigned long long operand, result;
  unsigned lane_mask;
} fibers[MAX_THREAD_COUNT];

using Kernel = void (*)(void **parameters);
static jmp_buf scheduler_registers;
static Kernel current_kernel;
static void **current_parameters;

[[gnu::noinline]] static void switch_fiber(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

static unsigned long long suspend_thread(Wait wait, unsigned long long operand = 0,
                                         unsigned lane_mask = 0) {
  Fiber &fiber = fibers[threadIdx.x];
  fiber.wait = wait, fiber.operand = operand, fiber.lane_mask = lane_mask;
  switch_fiber(fiber.registers, scheduler_registers);
  return fiber.result;
}

static int __syncthreads_or(int predicate) { return suspend_thread(Wait::BARRIER, predicate != 0); }

static void __syncthreads() { suspend_thread(Wait::BARRIER); }

static unsigned long long __shfl_xor_sync(unsigned, unsigned long long value, int lane_mask) {
  return suspend_thread(Wait::SHUFFLE, value, lane_mask);
}

static void run_fiber() {
  for (;;) {
    suspend_thread(Wait::EXIT);
    current_kernel(current_parameters);
  }
}

static void create_fiber() {
  alignas(64) static char stacks[MAX_THREAD_COUNT][(16 << 10) + 64];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[threadIdx.x], 0, sizeof *stacks};
  makecontext(&context, run_fiber, 0);
  if (!_setjmp(scheduler_registers)) setcontext(&context);
}

// Runs a warp until it reaches a barrier or exits. Returns false if its lanes diverge there.
static bool run_warp(unsigned first_thread) {
  Fiber *lanes = fibers + first_thread;
  for (;;) {
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
      threadIdx.x = first_thread + lane;
      switch_fiber(scheduler_registers, lanes[lane].registers);
      if (lanes[lane].wait != lanes[0].wait) return false;
    }
    if (lanes[0].wait != Wait::SHUFFLE) return true;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++)
      lanes[lane].result = lanes[lane ^ lanes[lane].lane_mask].operand;
  }
}

// Returns false if only some threads reach a barrier.
static bool run_block(unsigned thread_count) {
  static bool is_reversed;
  is_reversed = !is_reversed;
  for (;;) {
    for (unsigned offset = 0; offset < thread_count; offset += WARP_SIZE)
      if (!run_warp(is_reversed ? thread_count - WARP_SIZE - offset : offset)) return false;
    unsigned long long predicate = 0;
    for (unsigned thread = 0; thread < thread_count; thread++) {
      if (fibers[thread].wait != fibers[0].wait) return false;
      predicate |= fibers[thread].operand;
    }
    if (fibers[0].wait == Wait::EXIT) return true;
    for (unsigned thread = 0; thread < thread_count; thread++) fibers[thread].result = predicate;
  }
}

#include "kv_rows.cu"

template <class Value>
static Value read_parameter(void **parameters, int index) {
  Value value;
  memcpy(&value, parameters[index], sizeof value);
  return value;
}

static void call_fingerprint_step(void **parameters) {
  concordia_fingerprint_step(read_parameter<Pool>(parameters, 0),
                             read_parameter<Step>(parameters, 1));
}

static void call_verify_kv(void **parameters) {
  concordia_verify_kv(read_parameter<Pool>(parameters, 0),
                      read_parameter<SlotState *>(parameters, 1),
                      read_parameter<uint64>(parameters, 2));
}

static void call_scrub(void **parameters) {
  concordia_scrub(read_parameter<Pool>(parameters, 0), read_parameter<Scrub>(parameters, 1));
}

static void call_copy_rows(void **parameters) {
  concordia_copy_rows(read_parameter<Pool>(parameters, 0), read_parameter<Copy>(parameters, 1));
}

extern "C" Result cuModuleLoadData(void **module, const void *) {
  for (threadIdx.x = 0; threadIdx.x < THREAD_COUNT; threadIdx.x++) create_fiber();
  *module = fibers;
  return SUCCESS;
}

extern "C" Result cuModuleGetFunction(Kernel *kernel, void *module, const char *name) {
  if (module != fibers) return INVALID_VALUE;
  *kernel = !strcmp(name, "concordia_fingerprint_step") ? call_fingerprint_step
            : !strcmp(name, "concordia_verify_kv")      ? call_verify_kv
            : !strcmp(name, "concordia_scrub")          ? call_scrub
            : !strcmp(name, "concordia_copy_rows")      ? call_copy_rows
                                                        : nullptr;
  return *kernel ? SUCCESS : NOT_FOUND;
}

// Blocks run backwards, since a GPU promises no order.
extern "C" Result cuLaunchKernel(Kernel kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                                 void *, void **parameters, void **extra) {
  if (!grid_x || !grid_y || grid_z != 1 || extra) return INVALID_VALUE;
  if (block_x != THREAD_COUNT || block_y != 1 || block_z != 1) return INVALID_VALUE;
  current_kernel = kernel, current_parameters = parameters;
  for (blockIdx.y = grid_y; blockIdx.y--;)
    for (blockIdx.x = grid_x; blockIdx.x--;)
      if (!run_block(block_x)) return LAUNCH_FAILED;
  return SUCCESS;
}
