// The persistent worker. Its first thread dequeues tasks from the ring, and the whole grid runs
// each. Without a lease it runs the tasks submitted before its launch. With a lease it exits after
// `lease_ns` without a task, or after MAX_LEASES leases, so that calls that synchronize the device
// finish even if the ring is never empty.

#include "operator.cuh"

constexpr uint64_t TIMEOUT_NS = 20'000'000'000;
constexpr uint64_t MAX_LEASES = 10;
constexpr uint32_t POLLS_PER_HEARTBEAT = 64;

struct LeaseState {
  uint64_t next, last;  // tasks before `last` are run, even without a lease
  uint64_t lease_ns, end_ns;
};

static __device__ uint64_t get_time_ns() {
  uint64_t now;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
  return now;
}

static __device__ void wait_for(const volatile uint64_t &counter, uint64_t value) {
  for (uint64_t start = get_time_ns(); counter < value;)
    if (get_time_ns() - start > TIMEOUT_NS) __trap();
  __threadfence();
}

// One PCIe read. Returns whether task `number` is present, and then strips its tags.
static __device__ bool fetch_task(volatile ring *ring, uint64_t number, task &found) {
  asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(found.function), "=l"(found.argument)
               : "l"(&ring->tasks[number % RING_TASKS])
               : "memory");
  const uint64_t tag = (number / RING_TASKS % 2 + 1) << TAG_SHIFT;
  found = {found.function ^ tag, found.argument ^ tag};
  return (found.function | found.argument) >> TAG_SHIFT == 0;
}

static __device__ task dequeue_task(volatile ring *ring, LeaseState &lease) {
  const uint64_t start = get_time_ns();
  for (uint32_t polls = 1; lease.lease_ns || lease.next < lease.last; polls++) {
    const uint64_t now = get_time_ns();
    if (lease.lease_ns && (now - start > lease.lease_ns || now > lease.end_ns)) {
      // A producer that submits after this read sees `resident == 0`, and launches a new worker.
      ring->resident = 0;
      __threadfence_system();
      lease.last = ring->submitted;
      lease.lease_ns = 0;
      continue;
    }
    task found;
    if (fetch_task(ring, lease.next, found)) return found;
    if (polls % POLLS_PER_HEARTBEAT == 0) ring->heartbeat = now;
    if (now - start > TIMEOUT_NS) __trap();
  }
  return {0, 0};
}

// Only the first block waits for the others.
static __device__ void synchronize_grid(volatile mailbox *mailbox, uint64_t turn) {
  __threadfence();
  atomicAdd(const_cast<uint64_t *>(&mailbox->finished), 1);
  if (blockIdx.x == 0) wait_for(mailbox->finished, turn * gridDim.x);
}

// The linker sizes a kernel for its known callees. This operator is never called: it keeps enough
// values live to give the worker all the registers and stack that operators may use.
OPERATOR(reserve_resources) {
  volatile uint32_t *words = reinterpret_cast<volatile uint32_t *>(argument);
  constexpr int COUNT = REGISTERS + STACK_BYTES / 4;
  uint32_t values[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) values[i] = words[i];
#pragma unroll
  for (int i = 0; i < COUNT; i++) words[i] = values[COUNT - 1 - i];
}

extern "C" __global__ void worker(volatile ring *ring, volatile mailbox *mailbox, uint64_t last,
                                  uint64_t lease_ns) {
  __shared__ LeaseState lease;
  __shared__ task current;
  const bool is_leader = blockIdx.x == 0 && threadIdx.x == 0, is_multi_block = gridDim.x > 1;
  if (is_leader) lease = {mailbox->next, last, lease_ns, get_time_ns() + MAX_LEASES * lease_ns};
  for (uint64_t turn = 1;; turn++) {
    if (is_leader) {
      current = dequeue_task(ring, lease);
      if (is_multi_block) {
        mailbox->task.function = current.function;
        mailbox->task.argument = current.argument;
        __threadfence();
        mailbox->turn = turn;
      }
    } else if (threadIdx.x == 0) {
      wait_for(mailbox->turn, turn);
      current = {mailbox->task.function, mailbox->task.argument};
    }
    __syncthreads();
    const Operator function = reinterpret_cast<Operator>(current.function);
    if (function) function(current.argument);
    __syncthreads();
    if (is_multi_block && threadIdx.x == 0) synchronize_grid(mailbox, turn);
    if (!function) break;
    if (is_leader)
      asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&ring->completed), "l"(++lease.next)
                   : "memory");
  }
  if (is_leader) {
    mailbox->next = lease.next;
    mailbox->turn = mailbox->finished = 0;
  }
}
