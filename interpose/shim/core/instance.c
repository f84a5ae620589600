#include "core/instance.h"

#include <dlfcn.h>
#include <pthread.h>

#include "base/dynamic_library.h"
#include "base/macros.h"
#include "core/errors.h"

struct instance first_instance, suspended_instance;

static const char *const symbol_names[] = {DRIVER_SYMBOL_NAMES};

static CUresult return_not_supported(void) { return CUDA_ERROR_NOT_SUPPORTED; }

void resolve_driver_functions(struct instance *instance) {
  void **functions = (void **)&instance->driver;
  for (size_t i = 0; i < ARRAY_LENGTH(symbol_names); i++)
    functions[i] = (instance->library ? call_next_dlsym(instance->library, symbol_names[i]) : NULL)
                       ?: return_not_supported;
  dlerror();  // clears the error, so that the program does not see it
}

// Every later call to `instance` fails without entering its library.
void disable_driver_functions(struct instance *instance) {
  static void *unsupported_table[256] = {[0 ... 255] = return_not_supported};
  for (size_t i = 0; i < EXPORT_TABLE_COUNT; i++) instance->export_tables[i] = unsupported_table;
  instance->library = NULL;
  resolve_driver_functions(instance);
}

static void init_first_instance(void) {
  first_instance.library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  resolve_driver_functions(&first_instance);

  // `suspended_instance` is called only if a program exits while suspended, without a supervisor.
  disable_driver_functions(&suspended_instance);
}

void load_first_instance(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, init_first_instance);
}

const char *get_error_name(CUresult error) {
  const char *name;
  return first_instance.driver.cuGetErrorName(error, &name) ? "an unknown error" : name;
}

// The query runs in relaxed capture mode. In any other, it would invalidate the program's captures.
CUresult get_sticky_error(struct instance *instance) {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  instance->driver.cuThreadExchangeStreamCaptureMode(&mode);
  CUresult result = instance->driver.cuStreamQuery(instance->stream);
  instance->driver.cuThreadExchangeStreamCaptureMode(&mode);
  return is_sticky_error(result) ? result : CUDA_SUCCESS;
}
