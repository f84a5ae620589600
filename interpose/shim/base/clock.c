#include "base/clock.h"

#include <time.h>

uint64_t get_time_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * SECOND + time.tv_nsec;
}

void sleep_ns(uint64_t duration_ns) {
  nanosleep(&(struct timespec){duration_ns / SECOND, duration_ns % SECOND}, NULL);
}
