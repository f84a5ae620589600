#include "nccl_symbols.h"

#include <dlfcn.h>
#include <string.h>

#include "api/symbol.h"
#include "base/dynamic_library.h"
#include "base/macros.h"
#include "calls.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/thunks.h"
#include "library.h"
#include "operations.h"
#include "plugins.h"

// Forwards a call without knowing its signature.
static two_words call_by_name(const char *name, bool disables_protection, const void *caller,
                              const word *arguments) {
  struct nccl *direct_library = get_direct_library(caller);
  if (direct_library)
    return call_untyped(&first_instance, resolve_function(direct_library, name), arguments);
  if (disables_protection) {
    disable_protectionf("the program calls %s, which cannot be replayed", name);
    forward_open_group();
  }
  two_words result;
  (void)FORWARD(({
    if (!strcmp(name, "ncclGetLastError")) instance->has_shared_pointers = true;
    result = call_untyped(instance, resolve_function(get_or_load_nccl(instance), name), arguments);
    CUDA_SUCCESS;
  }));
  return result;
}

#define UNTYPED(name, disables_protection)                                                      \
  EXPORT two_words name(word a, word b, word c, word d, word e, word f, word g, word h, word i, \
                        word j, word k, word l) {                                               \
    word arguments[UNTYPED_ARGUMENTS] = {a, b, c, d, e, f, g, h, i, j, k, l};                   \
    return call_by_name(#name, disables_protection, __builtin_return_address(0), arguments);    \
  }
#define FORWARDED(name) UNTYPED(name, false)
#define UNSUPPORTED(name) UNTYPED(name, true)
FORWARDED_CALLS(FORWARDED)
UNSUPPORTED_CALLS(UNSUPPORTED)

static char *unknown_functions[THUNK_COUNT];

static word call_unknown_function(unsigned index, const word arguments[UNTYPED_ARGUMENTS]) {
  return call_by_name(unknown_functions[index], true, NULL, arguments);
}

DEFINE_THUNKS(unknown_function_thunks, call_unknown_function);

#define WRAPPER(name, ...) {#name, name},

static const struct symbol wrappers[] = {TRACKED_CALLS(WRAPPER) FORWARDED_CALLS(WRAPPER)
                                             UNSUPPORTED_CALLS(WRAPPER)};

static void *find_wrapper(const char *name) {
  for (size_t i = 0; i < ARRAY_LENGTH(wrappers); i++)
    if (!strcmp(wrappers[i].name, name)) return wrappers[i].wrapper;
  return NULL;
}

// Returns whether dlsym should return `*result` for `name`.
bool find_nccl_function(void *library, const char *name, void **result) {
  void *found = call_next_dlsym(library, name), *wrapper = find_wrapper(name);
  // Programs use dlsym to detect NCCL, and must not detect the shim's exports as it.
  if (found && found == wrapper)
    return *result = call_next_dlsym(RTLD_NEXT, name) ? found : NULL, true;
  if (found) check_plugin_symbol(name);
  if (!found || !needs_wrapper(name)) return false;
  if (wrapper) adopt_library(found);
  if (!is_in_tracked_library(found)) return false;
  *result = wrapper ?: get_named_thunk(unknown_functions, unknown_function_thunks, name);
  if (!*result) disable_protection("NCCL has functions that cannot be wrapped");
  return *result;
}
