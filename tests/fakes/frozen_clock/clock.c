// A preloaded library that can freeze a process's monotonic clock, so that no timeout expires.
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define SECOND 1000000000ull

static _Atomic uint64_t frozen_ns;  // 0 while the clock runs

EXPORT void set_clock_frozen(bool is_frozen) {
  struct timespec now;
  syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now);
  frozen_ns = is_frozen ? now.tv_sec * SECOND + now.tv_nsec : 0;
}

// Each reading of a frozen clock adds 1 ns, so that timestamps still give the order of events.
EXPORT int clock_gettime(clockid_t clock, struct timespec *time) {
  uint64_t now_ns = clock == CLOCK_MONOTONIC ? frozen_ns : 0;
  while (now_ns && !atomic_compare_exchange_weak(&frozen_ns, &now_ns, now_ns + 1)) continue;
  if (!now_ns) return syscall(SYS_clock_gettime, clock, time);
  *time = (struct timespec){now_ns / SECOND, now_ns % SECOND};
  return 0;
}
