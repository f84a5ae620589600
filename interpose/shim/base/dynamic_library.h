// The C library's dlsym, which the shim's own export hides.
#pragma once

typedef void *dlsym_function(void *, const char *);

// A sanitizer calls dlsym before it is initialized, and its instrumentation would prevent the tail
// jump.
#define UNINSTRUMENTED __attribute__((no_sanitize("address", "thread")))

void *call_next_dlsym(void *library, const char *name);
dlsym_function *get_next_dlsym(void);
