// Kernels for tests. Every parameter is 64 bits wide, and buffers hold 32-bit words.
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "device.h"
#include "hooks.h"

#define MAX_SLEEP_MICROSECONDS 10000000

static uint32_t *get_words(CUdeviceptr address, uint64_t count) {
  return fake_memory(address, count * sizeof(uint32_t));
}

static CUresult fill(const void *packed) {
  const struct {
    uint64_t to, count, value;
  } *p = packed;
  uint32_t *to = get_words(p->to, p->count);
  if (!to) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (uint64_t i = 0; i < p->count; i++) to[i] = p->value + i;
  return CUDA_SUCCESS;
}

// Neither commutative nor idempotent, so a wrong order or a second run shows in the result.
static CUresult mix(const void *packed) {
  const struct {
    uint64_t to, from, count, key;
  } *p = packed;
  uint32_t *to = get_words(p->to, p->count), *from = get_words(p->from, p->count);
  if (!to || !from) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (uint64_t i = 0; i < p->count; i++)
    to[i] = (to[i] << 5 | to[i] >> 27) * 2654435761u + from[i] + p->key + 1;
  return CUDA_SUCCESS;
}

// Differs on every run, as a sum of float atomics may.
static CUresult nondeterministic(const void *packed) {
  const struct {
    uint64_t to, count;
  } *p = packed;
  uint32_t *to = get_words(p->to, p->count), random_value;
  if (!to) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (getrandom(&random_value, sizeof random_value, 0) < 0) return CUDA_ERROR_LAUNCH_FAILED;
  for (uint64_t i = 0; i < p->count; i++) to[i] += random_value;
  return CUDA_SUCCESS;
}

// Adds one to the module's `counter` and stores the sum.
static CUresult count(const void *packed) {
  uint32_t *to = get_words(*(const uint64_t *)packed, 1),
           *counter = get_words(fake_global("counter"), 1);
  if (!to || !counter) return CUDA_ERROR_ILLEGAL_ADDRESS;
  *to = ++*counter;
  return CUDA_SUCCESS;
}

// Stores the addresses of `counter` and `idle0` at `table`, or in the variable `table` if that is
// 0.
static CUresult publish_addresses(const void *packed) {
  uint64_t *table =
      fake_memory(*(const uint64_t *)packed ?: fake_global("table"), 2 * sizeof *table);
  if (!table) return CUDA_ERROR_ILLEGAL_ADDRESS;
  table[0] = fake_global("counter");
  table[1] = fake_global("idle0");
  return CUDA_SUCCESS;
}

// Adds 3 to the word that element `index` of such a table points to, and mixes the sum into `to`.
static CUresult follow_address(const void *packed) {
  const struct {
    uint64_t to, table, index;
  } *p = packed;
  uint64_t *element =
      fake_memory((p->table ?: fake_global("table")) + p->index * sizeof *element, sizeof *element);
  uint32_t *to = get_words(p->to, 1), *word = element ? get_words(*element, 1) : NULL;
  if (!to || !word) return CUDA_ERROR_ILLEGAL_ADDRESS;
  *to = *to * 31 + (*word += 3);
  return CUDA_SUCCESS;
}

static CUresult sum_range(const void *packed) {
  const struct {
    uint64_t to, begin, end;
  } *p = packed;
  uint64_t count = p->end > p->begin ? (p->end - p->begin) / 4 : 0;
  uint32_t *to = get_words(p->to, 1), *from = get_words(p->begin, count);
  if (!to || !from) return CUDA_ERROR_ILLEGAL_ADDRESS;
  for (*to = 0; count--;) *to += from[count];
  return CUDA_SUCCESS;
}

static CUresult sleep_for(const void *packed) {
  uint64_t microseconds = *(const uint64_t *)packed;
  usleep(microseconds < MAX_SLEEP_MICROSECONDS ? microseconds : MAX_SLEEP_MICROSECONDS);
  return CUDA_SUCCESS;
}

static bool gpu_is_full;

static CUresult store_zero(const void *packed) {
  if (gpu_is_full) return CUDA_ERROR_NOT_READY;
  uint32_t *to = get_words(*(const uint64_t *)packed, 1);
  if (!to) return CUDA_ERROR_ILLEGAL_ADDRESS;
  *to = 0;
  return CUDA_SUCCESS;
}

static CUresult abort_if_triggered(const void *packed) {
  const uint64_t *p = packed, *word = fake_memory(p[0], sizeof *word);
  if (word && __atomic_load_n(word, __ATOMIC_ACQUIRE) != p[1]) return CUDA_SUCCESS;
  return store_zero(&(uint64_t){16});
}

// The shim's gather kernel. `pieces` ends with zeros, or with entries that were already copied.
static CUresult gather(const void *packed) {
  const struct {
    uint64_t shadow, is_reverse;
    struct {
      uint64_t address;
      uint32_t size, offset;
    } pieces[240];
  } *p = packed;
  for (int i = 0; i < 240 && p->pieces[i].size; i++) {
    size_t size = p->pieces[i].size;
    void *buffers[] = {fake_memory(p->pieces[i].address, size),
                       fake_memory(p->shadow + p->pieces[i].offset, size)};
    if (!buffers[0] || !buffers[1]) return CUDA_ERROR_ILLEGAL_ADDRESS;
    memcpy(buffers[!p->is_reverse], buffers[!!p->is_reverse], size);
  }
  return CUDA_SUCCESS;
}

static CUresult always_fault(const void *packed __attribute__((unused))) {
  return CUDA_ERROR_ILLEGAL_ADDRESS;
}

// Overwrites `size` bytes and faults, unless the word at `flag` is set; then sets it. The flag is
// in plain host memory, which no checkpoint covers, so a replay of the launch is harmless. The
// parameters are one struct, in which the flag's address looks like stale padding to the shim.
static CUresult fault_once(const void *packed) {
  const struct {
    uint32_t *flag;
    uint64_t target, size;
  } *p = packed;
  if (__atomic_exchange_n(p->flag, 1, __ATOMIC_SEQ_CST)) return CUDA_SUCCESS;
  void *target = fake_memory(p->target, p->size);
  if (target) memset(target, 0xDB, p->size);
  return CUDA_ERROR_ILLEGAL_ADDRESS;
}

// Never finishes in the instance that first sets the word at `flag`.
static CUresult hang_once(const void *packed) {
  static bool hung;
  hung |= !__atomic_exchange_n(*(uint32_t *const *)packed, 1, __ATOMIC_SEQ_CST);
  if (hung) usleep(1000);
  return hung ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

// Like hang_once, and it also fills the GPU, so that the shim's fault kernel cannot start.
static CUresult fill_gpu_once(const void *packed) {
  CUresult hook = poll_hook();
  if (hook) return hook;
  gpu_is_full = hang_once(packed) == CUDA_ERROR_NOT_READY;
  return gpu_is_full ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

// Counts in plain host memory, passing a hook each time, until the count reaches the next word.
static CUresult count_up(const void *packed) {
  volatile uint32_t *counter = *(uint32_t *const *)packed;
  CUresult hook = poll_hook();
  if (hook) return hook;
  usleep(100);
  return ++counter[0] < counter[1] ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

// Stores whether its module has hooks.
static CUresult has_hooks(const void *packed) {
  uint32_t *to = get_words(*(const uint64_t *)packed, 1);
  if (!to) return CUDA_ERROR_ILLEGAL_ADDRESS;
  *to = fake_control_word() != 0;
  return poll_hook();
}

__attribute__((constructor)) static void add_test_kernels(void) {
  static const FakeKernel kernels[] = {
      {"fill", {8, 8, 8}, fill},
      {"mix", {8, 8, 8, 8}, mix},
      {"nondeterministic", {8, 8}, nondeterministic},
      {"sum_range", {8, 8, 8}, sum_range},
      {"count", {8}, count},
      {"sleep", {8}, sleep_for},
      {"concordia_fault", {8}, store_zero},
      {"concordia_abort", {8, 8}, abort_if_triggered},
      {"concordia_gather", {8, 8, 3840}, gather},
      {"hang_once", {8}, hang_once},
      {"fill_gpu_once", {8}, fill_gpu_once},
      {"count_up", {8}, count_up},
      {"has_hooks", {8}, has_hooks},
      {"publish_addresses", {8}, publish_addresses},
      {"follow_address", {8, 8, 8}, follow_address},
      {"always_fault", {0}, always_fault},
      {"fault_once", {24}, fault_once},
  };
  static const uint32_t start = 100;
  static const FakeGlobal counter = {"counter", sizeof start, &start};
  for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) fake_add_kernel(&kernels[i]);
  fake_add_global(&counter);
  static const uint64_t zeros[2];
  static const FakeGlobal table = {"table", sizeof zeros, zeros};
  fake_add_global(&table);
  static const FakeGlobal idle[] = {
      {"idle0", 4, &start}, {"idle1", 4, &start}, {"idle2", 4, &start}, {"idle3", 4, &start}};
  for (size_t i = 0; i < sizeof idle / sizeof *idle; i++) fake_add_global(&idle[i]);
}
