// Symbol look-up. Programs linked to libcuda bind to the exported wrappers. All others call dlsym
// or cuGetProcAddress, whose results are replaced by wrappers.
#include <ctype.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "api/symbols.gen.h"
#include "base/driver.gen.h"
#include "base/dynamic_library.h"
#include "base/macros.h"
#include "core/collective_ops.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/instance.h"
#include "core/state.h"
#include "core/thunks.h"
#include "objects/export_tables.h"

// Functions that this build's cuda.h does not declare. A look-up is harmless, since the runtime
// looks up every function that it knows; a call disables protection.

static char *unknown_functions[THUNK_COUNT];

static word call_unknown_function(unsigned index, const word arguments[UNTYPED_ARGUMENTS]) {
  disable_protectionf("the program calls %s, which is unknown", unknown_functions[index]);
  word result;
  (void)FORWARD(result = call_untyped(instance,
                                      call_next_dlsym(instance->library, unknown_functions[index]),
                                      arguments));
  return result;
}

DEFINE_THUNKS(unknown_function_thunks, call_unknown_function);

static void *wrap_unknown_function(void *function) {
  Dl_info info;
  bool has_symbol = dladdr(function, &info) && info.dli_saddr == function;
  void *wrapper = has_symbol
                      ? get_named_thunk(unknown_functions, unknown_function_thunks, info.dli_sname)
                      : NULL;
  if (!wrapper) disable_protection("the driver has functions that cannot be wrapped");
  return wrapper ?: function;
}

// Matches by the address of `function`, since only the driver knows which version a name resolves
// to.
static void *get_wrapper(void *function) {
  void **driver_functions = (void **)&first_instance.driver;
  for (size_t i = 0; i < ARRAY_LENGTH(symbols); i++)
    if (driver_functions[i] == function) return symbols[i].wrapper;
  return wrap_unknown_function(function);
}

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
  load_first_instance();
  TRY(first_instance.driver.cuGetProcAddress_v2(symbol, function, version, flags, status));
  if (*function) *function = get_wrapper(*function);
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags) {
  load_first_instance();
  TRY(first_instance.driver.cuGetProcAddress(symbol, function, version, flags));
  if (*function) *function = get_wrapper(*function);
  return CUDA_SUCCESS;
}

// Whether `found` is the shim's export with no driver behind it. Programs use dlsym to detect a
// driver, and must not detect the shim as one.
static bool is_only_shim_export(void *found, const char *name) {
  for (size_t i = 0; found && i < ARRAY_LENGTH(symbols); i++)
    if (symbols[i].wrapper == found) return !call_next_dlsym(RTLD_NEXT, name);
  return false;
}

static void *find_driver_wrapper(void *found, const char *name) {
  Dl_info info;
  if (!found || !dladdr(found, &info) || !strstr(info.dli_fname, "libcuda.so")) return NULL;
  load_first_instance();
  bool is_driver_function =
      first_instance.library && found == call_next_dlsym(first_instance.library, name);
  return is_driver_function ? get_wrapper(found) : NULL;
}

struct lookup_result {
  bool is_handled;
  void *function;
};

static __attribute__((noinline)) struct lookup_result look_up_driver_symbol(void *library,
                                                                            const char *name,
                                                                            const void *caller) {
  void *function = collective_ops.find_driver_function(name, caller);
  if (function) return (struct lookup_result){true, function};
  void *found = call_next_dlsym(library, name);
  if (is_only_shim_export(found, name)) return (struct lookup_result){true, NULL};
  function = find_driver_wrapper(found, name);
  return (struct lookup_result){function != NULL, function};
}

static __attribute__((noinline)) struct lookup_result look_up_nccl_symbol(void *library,
                                                                          const char *name) {
  struct lookup_result result = {0};
  result.is_handled = collective_ops.is_nccl_name(name) &&
                      collective_ops.find_nccl_function(library, name, &result.function);
  return result;
}

// RTLD_NEXT and RTLD_DEFAULT depend on the caller, which dlsym finds from its return address. So a
// look-up that is not handled here must end in a tail jump, not a call.
EXPORT UNINSTRUMENTED void *dlsym(void *library, const char *name) {
  struct lookup_result result = {0};
  if (library != RTLD_NEXT && name[0] == 'c' && name[1] == 'u' && isupper(name[2]))
    result = look_up_driver_symbol(library, name, __builtin_return_address(0));
  if (library != RTLD_NEXT && name[*name == 'p'] == 'n')
    result = look_up_nccl_symbol(library, name);
  if (result.is_handled) return result.function;
  return get_next_dlsym()(library, name);
}

CUresult cuGetExportTable(const void **table, const CUuuid *id) {
  return get_export_table(table, id);
}
