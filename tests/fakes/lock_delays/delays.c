// A preloaded library that sleeps before the shim locks a mutex and after it unlocks one, to widen
// the shim's race windows. LOCK_DELAY_SEED enables random delays.
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

enum { OPERATIONS_PER_DELAY = 16, MAX_DELAY_MICROSECONDS = 2000 };

EXPORT _Atomic unsigned lock_delay_count;

static uintptr_t shim_start, shim_end;
static const char *seed;
static _Atomic unsigned thread_count;
static __thread unsigned random_state, unlock_delay_microseconds;

// The calling thread sleeps this long after each unlock.
EXPORT void set_unlock_delay(unsigned microseconds) { unlock_delay_microseconds = microseconds; }

static int find_shim(struct dl_phdr_info *library, size_t size, void *unused) {
  (void)size, (void)unused;
  if (!strstr(library->dlpi_name, "libconcordia")) return 0;
  shim_start = library->dlpi_addr;
  for (int i = 0; i < library->dlpi_phnum; i++) {
    ElfW(Phdr) segment = library->dlpi_phdr[i];
    if (segment.p_type == PT_LOAD) shim_end = shim_start + segment.p_vaddr + segment.p_memsz;
  }
  return 1;
}

__attribute__((constructor)) static void initialize(void) {
  dl_iterate_phdr(find_shim, NULL);
  seed = getenv("LOCK_DELAY_SEED");
}

// All of the shim's mutexes are static, so their addresses identify them.
static void delay(const pthread_mutex_t *mutex, unsigned microseconds) {
  if ((uintptr_t)mutex < shim_start || (uintptr_t)mutex >= shim_end) return;
  if (seed && !random_state) random_state = 1000 * atoi(seed) + ++thread_count;
  if (seed && rand_r(&random_state) % OPERATIONS_PER_DELAY == 0)
    microseconds += rand_r(&random_state) % MAX_DELAY_MICROSECONDS;
  if (!microseconds) return;
  lock_delay_count++;
  usleep(microseconds);
}

#define CALL_NEXT(function, mutex)                 \
  ({                                               \
    static int (*_Atomic next)(pthread_mutex_t *); \
    if (!next) next = dlsym(RTLD_NEXT, #function); \
    next(mutex);                                   \
  })

EXPORT int pthread_mutex_lock(pthread_mutex_t *mutex) {
  delay(mutex, 0);
  return CALL_NEXT(pthread_mutex_lock, mutex);
}

EXPORT int pthread_mutex_unlock(pthread_mutex_t *mutex) {
  int result = CALL_NEXT(pthread_mutex_unlock, mutex);
  delay(mutex, unlock_delay_microseconds);
  return result;
}
