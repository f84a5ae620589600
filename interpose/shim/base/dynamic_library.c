#include "base/dynamic_library.h"

#include <dlfcn.h>

#ifdef __x86_64__
#define OLDEST_GLIBC "GLIBC_2.2.5"
#else
#define OLDEST_GLIBC "GLIBC_2.17"
#endif

UNINSTRUMENTED dlsym_function *get_next_dlsym(void) {
  static dlsym_function *_Atomic next;
  if (!next) next = dlvsym(RTLD_NEXT, "dlsym", OLDEST_GLIBC);
  return next;
}

void *call_next_dlsym(void *library, const char *name) { return get_next_dlsym()(library, name); }
