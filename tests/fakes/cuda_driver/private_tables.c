// Export tables: the CUDA runtime's context-local storage, a profiler's, and an unknown one.
#include "driver.h"

typedef void Destructor(CUcontext context, void *key, void *value);

static struct {
  CUcontext context;
  void *key, *value;
  Destructor *destroy;
} items[8];  // one for each device

static CUresult put_stored(CUcontext context, void *key, void *value, Destructor *destroy) {
  ENTER(IN_CONTEXT);
  if (context) REQUIRE_HANDLE(context, CONTEXT);
  context = context ?: get_current_context();
  items[context->device] = (typeof(*items)){context, key, value, destroy};
  return CUDA_SUCCESS;
}

static CUresult remove_stored(CUcontext context, void *key) {
  ENTER(INITIALISED);
  context = context ?: get_current_context();
  REQUIRE(is_live(context, CONTEXT) && key == items[context->device].key);
  items[context->device].context = NULL;
  return CUDA_SUCCESS;
}

static CUresult get_stored(void **value, CUcontext context, void *key) {
  ENTER(IN_CONTEXT);
  context = context ?: get_current_context();
  REQUIRE(is_live(context, CONTEXT) && context == items[context->device].context &&
          key == items[context->device].key);
  *value = items[context->device].value;
  return CUDA_SUCCESS;
}

void destroy_private_state(Context *context) {
  typeof(*items) *item = &items[context->device];
  if (item->context != context) return;
  item->context = NULL;
  if (item->destroy) item->destroy(context, item->key, item->value);
}

API(cuGetExportTable, const void **table, const CUuuid *id) {
  static const void *const storage[] = {put_stored, remove_stored, get_stored};
  REQUIRE(!memcmp(id, "\xc6\x93\x33\x6e", 4) || !memcmp(id, "mine", 4) ||
          !memcmp(id, "\x2c\x8e\x0a\xd8", 4));
  *table = storage;
  return CUDA_SUCCESS;
}
