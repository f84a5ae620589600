// Numbered entry points for functions whose signatures are unknown. Each passes its index and
// twelve integer arguments to a handler. The callee ignores those that the caller did not supply.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "core/dispatch.h"
#include "core/handle_table.h"
#include "core/instance.h"

typedef uintptr_t word;
typedef unsigned __int128 two_words;  // returned in two registers, like a small struct
enum { THUNK_COUNT = 256, UNTYPED_ARGUMENTS = 12 };

#define THUNK(name, handler, high, low)                                                           \
  static word name##_##high##low(word a, word b, word c, word d, word e, word f, word g, word h,  \
                                 word i, word j, word k, word l) {                                \
    return handler(0x##high##low, (word[UNTYPED_ARGUMENTS]){a, b, c, d, e, f, g, h, i, j, k, l}); \
  }
#define THUNK_ADDRESS(name, handler, high, low) name##_##high##low,

// clang-format off
#define THUNK_ROW(X, ...)                                                                         \
  X(__VA_ARGS__, 0) X(__VA_ARGS__, 1) X(__VA_ARGS__, 2) X(__VA_ARGS__, 3) X(__VA_ARGS__, 4)       \
  X(__VA_ARGS__, 5) X(__VA_ARGS__, 6) X(__VA_ARGS__, 7) X(__VA_ARGS__, 8) X(__VA_ARGS__, 9)       \
  X(__VA_ARGS__, a) X(__VA_ARGS__, b) X(__VA_ARGS__, c) X(__VA_ARGS__, d) X(__VA_ARGS__, e)       \
  X(__VA_ARGS__, f)
#define THUNK_GRID(...)                                                                           \
  THUNK_ROW(__VA_ARGS__, 0) THUNK_ROW(__VA_ARGS__, 1) THUNK_ROW(__VA_ARGS__, 2)                   \
  THUNK_ROW(__VA_ARGS__, 3) THUNK_ROW(__VA_ARGS__, 4) THUNK_ROW(__VA_ARGS__, 5)                   \
  THUNK_ROW(__VA_ARGS__, 6) THUNK_ROW(__VA_ARGS__, 7) THUNK_ROW(__VA_ARGS__, 8)                   \
  THUNK_ROW(__VA_ARGS__, 9) THUNK_ROW(__VA_ARGS__, a) THUNK_ROW(__VA_ARGS__, b)                   \
  THUNK_ROW(__VA_ARGS__, c) THUNK_ROW(__VA_ARGS__, d) THUNK_ROW(__VA_ARGS__, e)                   \
  THUNK_ROW(__VA_ARGS__, f)

#define DEFINE_THUNKS(name, handler) \
  THUNK_GRID(THUNK, name, handler)   \
  static void *const name[THUNK_COUNT] = {THUNK_GRID(THUNK_ADDRESS, name, handler)}
// clang-format on

// Returns the thunk for `name`, and assigns a free one on first use. NULL if none is left.
static inline void *get_named_thunk(char *names[THUNK_COUNT], void *const thunks[THUNK_COUNT],
                                    const char *name) {
  void *thunk = NULL;
  lock();
  for (unsigned i = 0; i < THUNK_COUNT && !thunk; i++) {
    if (!names[i]) names[i] = strdup(name);
    if (names[i] && !strcmp(names[i], name)) thunk = thunks[i];
  }
  unlock();
  return thunk;
}

// Calls `function`, after translating each argument that equals a virtual handle.
static inline two_words call_untyped(struct instance *instance, void *function,
                                     const word arguments[UNTYPED_ARGUMENTS]) {
  word a[UNTYPED_ARGUMENTS];
  memcpy(a, arguments, sizeof a);
  if (instance->translates_handles)
    translate_to_driver_handles(instance, (void **)a, UNTYPED_ARGUMENTS);
  return ((two_words (*)(word, word, word, word, word, word, word, word, word, word, word,
                         word))function)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9],
                                         a[10], a[11]);
}
