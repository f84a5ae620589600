// The library that loads an isolated clone as its dependency; see clones/isolated_clone.h. It has
// no constructor, since the clone's run first.
#include <stdint.h>

#include "clones/imports.h"

typedef uintptr_t word;

static const struct import *volatile imports = (void *)IMPORTS_PLACEHOLDER;

typedef word handler(void *context, word, word, word, word, word, word);

// Every import takes at most six integers or pointers. Its handler ignores any that are surplus.
#define DEFINE_FORWARDER(name, ...)                                                        \
  __attribute__((visibility("default"))) word forward_##name(word, word, word, word, word, \
                                                             word) __asm__(#name);         \
  word forward_##name(word a, word b, word c, word d, word e, word f) {                    \
    struct import import = imports[IMPORT_##name];                                         \
    return ((handler *)import.handler)(import.context, a, b, c, d, e, f);                  \
  }

CLONE_IMPORTS(DEFINE_FORWARDER)
