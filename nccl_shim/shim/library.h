// Finds the program's NCCL, and loads a clone of it for each later driver instance. Each clone
// calls its instance directly, so NCCL's buffers and kernels are neither journaled nor
// checkpointed: operations are journaled at its API.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "calls.h"
#include "core/dispatch.h"
#include "core/instance.h"

struct instance_comm;
struct nccl_allocation;

struct nccl {
#define MEMBER(name, ...) __typeof__(name) *name;
  TRACKED_CALLS(MEMBER)
#undef MEMBER
  void *library;
  struct isolated_clone *isolated_clone;  // NULL if it cannot be unloaded
  uintptr_t start, end;
  struct instance *_Atomic instance;  // NULL if it is untracked, and calls the shim
  struct instance_comm *_Atomic comms;
  _Atomic unsigned pending_abort_count;
  _Atomic unsigned creation_count;  // threads that are creating a communicator for the program
  struct nccl_allocation *allocations, *kernel_libraries;
  _Atomic bool is_closed;  // its allocations have been released
  struct nccl *_Atomic next;
};

struct nccl *get_or_load_nccl(struct instance *instance);
struct nccl *get_program_nccl(void);
void disable_nccl_functions(struct nccl *nccl);
void unregister_nccl(const struct instance *instance);
struct nccl *get_direct_library(const void *caller);
struct nccl *find_loaded_nccl(const struct instance *instance);
void *resolve_function(const struct nccl *nccl, const char *name);
void adopt_library(const void *function);
bool is_in_tracked_library(const void *address);
bool needs_wrapper(const char *name);
bool check_nccl_imports(void);
int get_nccl_version(void);

// Starts each wrapper. NCCL also calls its own exports, and those calls are passed through.
#define RETURN_IF_DIRECT(name, ...)                                              \
  struct nccl *direct_library = get_direct_library(__builtin_return_address(0)); \
  if (direct_library) return direct_library->name(__VA_ARGS__)

// Evaluates `call` with `nccl` as the active instance's, and again after each recovery.
#define NCCL_FORWARD(call)                            \
  ({                                                  \
    ncclResult nccl_result;                           \
    (void)FORWARD(({                                  \
      struct nccl *nccl = get_or_load_nccl(instance); \
      nccl_result = (call);                           \
      CUDA_SUCCESS;                                   \
    }));                                              \
    nccl_result;                                      \
  })

struct nccl *find_calling_nccl(const void *caller);
bool is_nccl_name(const char *name);
