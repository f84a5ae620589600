// Driver instances. A sticky error permanently invalidates every context of the loaded libcuda. A
// clone of the library has its own state, which the error does not affect.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/driver.gen.h"
#include "base/library_clone.h"

struct driver;
struct isolated_clone;

enum { EXPORT_TABLE_COUNT = 6, MAX_DEVICES = 64 };

struct instance {
  struct driver driver;
  void *library;
  struct library_clone library_clone;     // unset in `first_instance`
  struct isolated_clone *isolated_clone;  // NULL if the library cannot be unloaded
  _Atomic bool has_shared_pointers;       // the program or NCCL may hold pointers into it
  _Atomic unsigned direct_call_count;     // of calls that bypass `enter`
  int slot;                               // this instance's index in `object.driver_handles`
  bool translates_handles;  // false in `first_instance`, whose handles the program holds
  _Atomic bool is_dead;     // it has a sticky error
  CUdevice device;
  CUcontext context;
  CUcontext idle_contexts[MAX_DEVICES];  // by the program's ordinal; see objects/idle_contexts.h
  CUstream stream;                       // for barriers and replay
  CUevent join_event, pause_event, resume_event;
  CUfunction fault_kernel, abort_kernel, gather_kernel;
  CUstream priority_stream;     // for ending a hang
  CUstream abort_stream;        // for abort kernels
  uint64_t configured_version;  // see `update_function_configuration`
  bool is_fault_injected;
  _Atomic bool is_fault_forced;  // because another rank has a fault
  bool has_lost_memory;          // treat its fault as one that corrupted device memory
  void *const *export_tables[EXPORT_TABLE_COUNT];
  struct retired_executable *retired_executables;  // see graphs/graph.c
  struct instance *next_retired, *next_queued;
};

extern struct instance first_instance;
extern struct instance suspended_instance;  // `active_instance` while the program is suspended

void load_first_instance(void);
const char *get_error_name(CUresult error);
CUresult get_sticky_error(struct instance *instance);
void resolve_driver_functions(struct instance *instance);
void disable_driver_functions(struct instance *instance);
