// The only calls from a lower layer to a higher one, apart from those in collective_ops.h.
#pragma once

#include "base/driver.gen.h"

struct instance;
struct object;

struct core_callbacks {
  void (*handle_fault)(struct instance *dead_instance, CUresult error, const char *call);
  void (*on_protection_lost)(void);  // `state` has become UNPROTECTED or FINISHED
  // Both are called only if `kind->is_prebuilt`. The second must call `unlink_object`.
  void (*on_object_added)(void);
  void (*on_object_removed)(struct object *object, void (*unlink_object)(struct object *));
  void (*open_gap)(const char *reason);
  void (*collect_memory)(struct instance *instance);
  void (*start_hooks)(struct instance *instance);
  void (*stop_threads)(void);  // the exit handler
  CUresult (*destroy_stream)(CUstream stream);
};

// Defined in api/callback_table.c. It is bound at link time, because another library's constructor
// can call the driver before the shim's constructors have run.
extern const struct core_callbacks core_callbacks;
