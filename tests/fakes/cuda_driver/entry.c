// Entry points by name, error names and handles.
#include <search.h>

#include "driver.h"

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

uint64_t get_setting(const char *name, uint64_t default_value) {
  const char *text = getenv(name);
  return text && *text ? strtoull(text, NULL, 0) : default_value;
}

static void *objects;

static int compare_addresses(const void *a, const void *b) { return (a > b) - (a < b); }

void *create_object(Kind kind, size_t size, void *parent) {
  Object *object = calloc(1, size);
  *object = (Object){.kind = kind, .parent = parent};
  if (parent) object->parent_reset_count = object->parent->reset_count;
  tsearch(object, &objects, compare_addresses);
  return object;
}

bool is_live(const void *handle, Kind kind) {
  const Object *object = handle;
  if (!tfind(handle, &objects, compare_addresses) || object->kind != kind || object->is_destroyed)
    return false;
  const Object *parent = object->parent;
  return !parent ||
         (parent->reset_count == object->parent_reset_count && is_live(parent, parent->kind));
}

CUresult destroy_object(void *handle, Kind kind) {
  REQUIRE_HANDLE(handle, kind);
  ((Object *)handle)->is_destroyed = true;
  return CUDA_SUCCESS;
}

static struct {
  const char *symbol;
  void *address;
} entries[512];
static size_t entry_count;

void register_entry_point(const char *symbol, void *address) {
  if (entry_count == COUNT(entries)) abort();
  entries[entry_count].symbol = symbol;
  entries[entry_count++].address = address;
}

// The first CUDA version with the signature of `symbol`. Older callers expect another signature.
static int get_first_version(const char *symbol) {
  static const struct {
    const char *prefix;
    int version;
  } changes[] = {
      {"cuGetProcAddress_v2", 12000},       {"cuCtxCreate_v4", 12050},
      {"cuCtxGetDevice_v2", 13000},         {"cuCtxSynchronize_v2", 13000},
      {"cuStreamGetCaptureInfo_v3", 12030}, {"cuLaunchHostFunc_v2", 13010},
      {"cuMemcpyBatchAsync_v2", 13000},     {"cuMemcpy3DBatchAsync_v2", 13000},
  };
  for (size_t i = 0; i < COUNT(changes); i++)
    if (!strncmp(symbol, changes[i].prefix, strlen(changes[i].prefix))) return changes[i].version;
  return 0;
}

API(cuGetProcAddress, const char *name, void **address, int version, cuuint64_t flags,
    CUdriverProcAddressQueryResult *status) {
  REQUIRE(name && address);
  size_t length = strlen(name);
  int best_priority = -1;
  *address = NULL;
  for (size_t i = 0; i < entry_count; i++) {
    const char *symbol = entries[i].symbol;
    if (strncmp(symbol, name, length) || (symbol[length] && symbol[length] != '_')) continue;
    const char *suffix = symbol + length;
    bool per_thread = strstr(suffix, "_pt");
    if (per_thread && !(flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)) continue;
    int priority = 2 * (strncmp(suffix, "_v", 2) ? 1 : atoi(suffix + 2)) + per_thread;
    if (priority < best_priority || version < get_first_version(symbol)) continue;
    best_priority = priority;
    *address = entries[i].address;
  }
  if (status)
    *status = *address ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

#undef cuGetProcAddress
API(cuGetProcAddress, const char *name, void **address, int version, cuuint64_t flags) {
  return cuGetProcAddress_v2(name, address, version, flags, NULL);
}

API(cuDriverGetVersion, int *version) {
  *version = get_setting("FAKE_DRIVER_VERSION", 13000);
  return CUDA_SUCCESS;
}

API(cuGetErrorName, CUresult error, const char **name) {
#define NAME(code) [CUDA_ERROR_##code] = "CUDA_ERROR_" #code
  static const char *const names[] = {
      [CUDA_SUCCESS] = "CUDA_SUCCESS",
      NAME(INVALID_VALUE),
      NAME(OUT_OF_MEMORY),
      NAME(NOT_INITIALIZED),
      NAME(DEINITIALIZED),
      NAME(NO_DEVICE),
      NAME(INVALID_DEVICE),
      NAME(INVALID_CONTEXT),
      NAME(ECC_UNCORRECTABLE),
      NAME(FILE_NOT_FOUND),
      NAME(OPERATING_SYSTEM),
      NAME(INVALID_HANDLE),
      NAME(ILLEGAL_STATE),
      NAME(NOT_FOUND),
      NAME(NOT_READY),
      NAME(ILLEGAL_ADDRESS),
      NAME(CONTEXT_IS_DESTROYED),
      NAME(HOST_MEMORY_ALREADY_REGISTERED),
      NAME(HOST_MEMORY_NOT_REGISTERED),
      NAME(LAUNCH_FAILED),
      NAME(NOT_SUPPORTED),
      NAME(STREAM_CAPTURE_UNSUPPORTED),
      NAME(STREAM_CAPTURE_INVALIDATED),
      NAME(STREAM_CAPTURE_MERGE),
      NAME(STREAM_CAPTURE_UNMATCHED),
      NAME(STREAM_CAPTURE_UNJOINED),
      NAME(STREAM_CAPTURE_ISOLATION),
      NAME(STREAM_CAPTURE_IMPLICIT),
      NAME(CAPTURED_EVENT),
      NAME(STREAM_CAPTURE_WRONG_THREAD),
      NAME(UNKNOWN),
  };
  *name = (size_t)error < COUNT(names) ? names[error] : NULL;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

API(cuGetErrorString, CUresult error, const char **text) { return cuGetErrorName(error, text); }

// No message is ever logged. Like any handle, a callback's is valid only in its own instance.
API(cuLogsRegisterCallback, CUlogsCallback function, void *data __attribute__((unused)),
    CUlogsCallbackHandle *handle) {
  LOCK();
  REQUIRE(function);
  CUlogsCallbackHandle created = create_object(LOG_CALLBACK, sizeof(Object), NULL);
  if (handle) *handle = created;
  return CUDA_SUCCESS;
}

API(cuLogsUnregisterCallback, CUlogsCallbackHandle handle) {
  LOCK();
  REQUIRE(is_live(handle, LOG_CALLBACK));
  return destroy_object(handle, LOG_CALLBACK);
}
