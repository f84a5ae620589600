#include "library.h"

#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "base/dynamic_library.h"
#include "base/library_clone.h"
#include "base/macros.h"
#include "calls.h"
#include "clones/isolated_clone.h"
#include "core/dispatch.h"
#include "core/instance.h"
#include "core/state.h"
#include "ipc/process_state.h"

// Older versions let a peer in the same process access the program's buffers without registration.
enum { MIN_NCCL_VERSION = 22300 };

static struct nccl program_nccl, stub_nccl;
static struct nccl *_Atomic libraries;
static _Atomic enum { NOT_FOUND, UNDECIDED, TRACKED, UNTRACKED } tracking_state;
static int program_nccl_fd = -1;
static __thread struct nccl *loading_nccl;
static pthread_mutex_t library_lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

static ncclResult return_invalid_usage(void) { return NCCL_INVALID_USAGE; }

// Never NULL: a missing function returns NCCL_INVALID_USAGE.
void *resolve_function(const struct nccl *nccl, const char *name) {
  void *function = nccl->library ? call_next_dlsym(nccl->library, name) : NULL;
  if (!function) dlerror();
  return function ?: return_invalid_usage;
}

static int find_library_end(struct dl_phdr_info *object, size_t size, void *library) {
  struct nccl *nccl = library;
  if (object->dlpi_addr != nccl->start) return 0;
  for (size = 0; size < object->dlpi_phnum; size++) {
    const ElfW(Phdr) *segment = &object->dlpi_phdr[size];
    if (segment->p_type == PT_LOAD) nccl->end = nccl->start + segment->p_vaddr + segment->p_memsz;
  }
  return 1;
}

static void resolve_functions(struct nccl *nccl, void *library) {
  nccl->library = library;
#define FIND(name, ...) nccl->name = resolve_function(nccl, #name);
  TRACKED_CALLS(FIND)
}

// Every later call to `nccl` fails without entering its library.
void disable_nccl_functions(struct nccl *nccl) { resolve_functions(nccl, NULL); }

static void register_library(struct nccl *nccl, void *library) {
  resolve_functions(nccl, library);
  struct link_map *map;
  if (!library || dlinfo(library, RTLD_DI_LINKMAP, &map)) return;
  nccl->start = map->l_addr;
  dl_iterate_phdr(find_library_end, nccl);
  nccl->next = libraries;
  libraries = nccl;
}

static struct nccl *find_containing_library(const void *address) {
  struct nccl *nccl = libraries;
  while (nccl && (uintptr_t)address - nccl->start >= nccl->end - nccl->start) nccl = nccl->next;
  return nccl;
}

static void *open_containing_object(const void *address) {
  Dl_info info;
  return address && dladdr(address, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

// A clone of such an NCCL would call the active instance, not its own.
static bool uses_shared_runtime(void) {
  return resolve_function(&program_nccl, "cudaGetDevice") != return_invalid_usage;
}

static bool is_standalone_nccl(const char *path) { return strstr(basename(path), "libnccl"); }

int get_nccl_version(void) {
  int version = 0;
  ((ncclResult (*)(int *))resolve_function(&program_nccl, "ncclGetVersion"))(&version);
  return version;
}

static bool can_track(const char *path) {
  return get_nccl_version() >= MIN_NCCL_VERSION && is_standalone_nccl(path) &&
         !uses_shared_runtime();
}

// The first NCCL that the program uses is tracked, if it is a standalone library. Any other is only
// registered, since its calls to its own exports reach the shim too.
void adopt_library(const void *function) {
  Dl_info info;
  // The caller may hold the loader's lock, which a thread that holds `library_lock` may be waiting
  // for.
  if (tracking_state != NOT_FOUND && find_containing_library(function)) return;
  if (!function || !dladdr(function, &info)) return;
  pthread_mutex_lock(&library_lock);
  if (tracking_state == NOT_FOUND) {
    register_library(&program_nccl, open_containing_object(function));
    if (can_track(info.dli_fname)) program_nccl_fd = open(info.dli_fname, O_RDONLY | O_CLOEXEC);
    tracking_state = program_nccl_fd < 0 ? UNTRACKED : UNDECIDED;
  } else if (!find_containing_library(function)) {
    struct nccl *other = calloc(1, sizeof *other);
    if (other) register_library(other, open_containing_object(function));
  }
  pthread_mutex_unlock(&library_lock);
  if (is_standalone_nccl(info.dli_fname) && uses_shared_runtime())
    disable_protection("the program's NCCL is linked to a shared CUDA runtime");
}

// Returns the ncclGetVersion that the loader would have bound `caller` to without the shim.
static void *find_bound_function(const void *caller) {
  void *function = call_next_dlsym(RTLD_NEXT, "ncclGetVersion");
  void *scopes[] = {open_containing_object(caller),
                    dlopen("libnccl.so.2", RTLD_LAZY | RTLD_NOLOAD)};
  for (size_t i = 0; i < ARRAY_LENGTH(scopes); i++)
    if (!function && scopes[i]) function = call_next_dlsym(scopes[i], "ncclGetVersion");
  dlerror();
  return function;
}

static void set_tracking(bool should_track) {
  pthread_mutex_lock(&library_lock);
  if (tracking_state == UNDECIDED && should_track) program_nccl.instance = active_instance;
  if (tracking_state == UNDECIDED) tracking_state = should_track ? TRACKED : UNTRACKED;
  if (!stub_nccl.ncclGroupEnd) register_library(&stub_nccl, NULL);
  pthread_mutex_unlock(&library_lock);
}

// Returns the library to which a call from `caller` is passed directly, or NULL if the call is
// tracked. An untracked NCCL calls the driver through the shim, where its first kernel disables
// protection.
struct nccl *get_direct_library(const void *caller) {
  if (tracking_state == NOT_FOUND) adopt_library(find_bound_function(caller));
  if (tracking_state <= UNDECIDED) load_first_instance(), set_tracking(is_protecting());
  struct nccl *direct_library = find_containing_library(caller);
  if (direct_library || tracking_state == TRACKED) return direct_library;
  return tracking_state == NOT_FOUND ? &stub_nccl : &program_nccl;
}

// Also true while the program's NCCL is UNDECIDED.
bool is_in_tracked_library(const void *address) {
  return find_containing_library(address) == &program_nccl && tracking_state != UNTRACKED;
}

struct nccl *find_loaded_nccl(const struct instance *instance) {
  struct nccl *nccl = libraries;
  while (nccl && nccl->instance != instance) nccl = nccl->next;
  return nccl;
}

struct nccl *get_program_nccl(void) { return &program_nccl; }

static struct library_clone load_nccl_clone(struct nccl *nccl, struct instance *instance) {
  static const char name[] = "libnccl-standby";
  struct library_clone clone;
  if (instance->isolated_clone)
    nccl->isolated_clone =
        load_isolated_clone(program_nccl_fd, name, instance->isolated_clone, &clone);
  if (nccl->isolated_clone) return clone;
  instance->has_shared_pointers = true;
  return load_library_clone(program_nccl_fd, name);
}

// Call once the NCCL of `instance` has been unloaded. Other threads walk the list without a lock,
// so its entry stays allocated.
void unregister_nccl(const struct instance *instance) {
  pthread_mutex_lock(&library_lock);
  struct nccl *_Atomic *link = &libraries;
  while (*link && (*link)->instance != instance) link = &(*link)->next;
  if (*link) *link = (*link)->next;
  pthread_mutex_unlock(&library_lock);
}

// If no clone can be loaded, returns `stub_nccl`, all of whose calls fail.
struct nccl *get_or_load_nccl(struct instance *instance) {
  struct nccl *nccl = find_loaded_nccl(instance);
  if (nccl) return nccl;
  pthread_mutex_lock(&library_lock);
  if (!(nccl = find_loaded_nccl(instance)) && instance->library &&
      (nccl = calloc(1, sizeof *nccl))) {
    nccl->instance = instance;
    loading_nccl = nccl;
    struct library_clone clone = load_nccl_clone(nccl, instance);
    loading_nccl = NULL;
    share_clone_segments(clone);
    register_library(nccl, clone.library);
    if (!clone.library) free(nccl), nccl = NULL;
  }
  pthread_mutex_unlock(&library_lock);
  return nccl ?: &stub_nccl;
}

// Returns the NCCL that makes a driver call from `caller`, or NULL. A clone's constructors run
// before its address range is known, and an unloaded clone may still be registered at that range.
struct nccl *find_calling_nccl(const void *caller) {
  if (loading_nccl) return loading_nccl;
  struct nccl *nccl = find_containing_library(caller);
  // If `tracking_state` is still UNDECIDED, an unwrapped call came first.
  if (nccl == &program_nccl && tracking_state == UNDECIDED) set_tracking(false);
  return nccl;
}

#define NAME(name, ...) #name,

static bool is_exported(const char *name) {
  static const char *const names[] = {TRACKED_CALLS(NAME) FORWARDED_CALLS(NAME)
                                          UNSUPPORTED_CALLS(NAME)};
  for (size_t i = 0; i < ARRAY_LENGTH(names); i++)
    if (!strcmp(name, names[i])) return true;
  return false;
}

bool needs_wrapper(const char *name) {
  static const char *const prefixes[] = {UNWRAPPED_CALLS};
  for (size_t i = 0; i < ARRAY_LENGTH(prefixes); i++)
    if (!strncmp(name, prefixes[i], strlen(prefixes[i]))) return false;
  return true;
}

// Each function also has an alias with the prefix "p", for profilers.
bool is_nccl_name(const char *name) {
  name += *name == 'p';
  return !strncmp(name, "nccl", 4) && isupper(name[4]);
}

// A linked call that the shim does not export would reach NCCL untracked. The names that an object
// imports are in its dynamic string table.
static int find_unknown_import(struct dl_phdr_info *object, size_t size, void *unknown_name) {
  const ElfW(Dyn) *entry = NULL;
  for (size = 0; size < object->dlpi_phnum; size++)
    if (object->dlpi_phdr[size].p_type == PT_DYNAMIC)
      entry = (const void *)(object->dlpi_addr + object->dlpi_phdr[size].p_vaddr);
  if (!entry || find_containing_library(entry)) return 0;
  uintptr_t strings = size = 0;
  for (; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag == DT_STRTAB) strings = entry->d_un.d_ptr;
    if (entry->d_tag == DT_STRSZ) size = entry->d_un.d_val;
  }
  if (strings < object->dlpi_addr) strings += object->dlpi_addr;  // the vDSO's is not relocated
  const char *name = (const char *)strings, *end = name + size;
  for (; name < end; name += strlen(name) + 1) {
    bool is_unwrapped = is_nccl_name(name) && needs_wrapper(name) && !is_exported(name);
    if (is_unwrapped && resolve_function(&program_nccl, name) != return_invalid_usage)
      return *(const char **)unknown_name = name, 1;
  }
  return 0;
}

bool check_nccl_imports(void) {
  const char *unknown_name = NULL;
  pthread_mutex_lock(&library_lock);
  dl_iterate_phdr(find_unknown_import, &unknown_name);
  pthread_mutex_unlock(&library_lock);
  if (unknown_name)
    disable_protectionf("the program is linked to %s, which is unknown", unknown_name);
  return !unknown_name;
}
