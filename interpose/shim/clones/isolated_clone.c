#include "clones/isolated_clone.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/dynamic_library.h"
#include "clones/cxx_threads.h"
#include "clones/descriptors.h"
#include "clones/exit_handlers.h"
#include "clones/heap.h"
#include "clones/imports.h"
#include "clones/keys.h"
#include "clones/mappings.h"
#include "clones/references.h"
#include "clones/threads.h"
#include "clones/verbs.h"

// interpose/build.py links the forwarder, and defines the placeholders of its dependencies.
__asm__(
    ".pushsection .rodata\n"
    "forwarder_image: .incbin \"forwarder.so\"\n"
    "forwarder_image_end:\n"
    ".popsection");
extern const char forwarder_image[] __attribute__((visibility("hidden"))),
    forwarder_image_end[] __attribute__((visibility("hidden")));

struct isolated_clone {
  struct import imports[IMPORT_COUNT];
  struct clone_heap heap;
  struct clone_descriptors descriptors;
  struct clone_threads threads;
  struct clone_keys keys;
  struct clone_references references;
  struct clone_mappings mappings;
  struct clone_exit_handlers exit_handlers;
  struct clone_verbs verbs;
  struct isolated_clone *dependent;
  void *forwarder;
  int clone_fd, forwarder_fd;
};

#define IMPORT_NAME(name, ...) #name,

// The driver finds pipe2 and eventfd this way, and NCCL finds libibverbs' functions.
static void *find_versioned_symbol(void **forwarder, void *library, const char *name,
                                   const char *version) {
  static const char *const names[] = {CLONE_IMPORTS(IMPORT_NAME)};
  void *symbol = dlvsym(library, name, version);
  for (unsigned i = 0; symbol && *forwarder && i < IMPORT_COUNT; i++)
    if (!strcmp(name, names[i])) return call_next_dlsym(*forwarder, name);
  return symbol;
}

// Returns a memory file with a copy of the forwarder that is bound to `clone`, or -1.
static int create_forwarder_file(struct isolated_clone *clone, const struct isolated_clone *base) {
  size_t size = forwarder_image_end - forwarder_image;
  uintptr_t placeholder = IMPORTS_PLACEHOLDER, imports = (uintptr_t)clone->imports;
  char *image = malloc(size);
  if (!image) return -1;
  memcpy(image, forwarder_image, size);
  memcpy(memmem(image, size, &placeholder, sizeof placeholder), &imports, sizeof imports);
  strcpy(memmem(image, size, CLONE_PATH_PLACEHOLDER, sizeof CLONE_PATH_PLACEHOLDER),
         get_descriptor_path(clone->clone_fd).text);
  strcpy(memmem(image, size, BASE_PATH_PLACEHOLDER, sizeof BASE_PATH_PLACEHOLDER),
         get_descriptor_path(base ? base->forwarder_fd : clone->clone_fd).text);
  int fd = memfd_create("concordia-forwarder", MFD_CLOEXEC);
  if (fd >= 0 && write(fd, image, size) != (ssize_t)size) close(fd), fd = -1;
  free(image);
  return fd;
}

// No code of `clone` may be loaded.
static void release_clone(struct isolated_clone *clone) {
  release_clone_threads(&clone->threads);
  delete_clone_keys(&clone->keys);
  close_tracked_descriptors(&clone->descriptors);
  release_clone_mappings(&clone->mappings);
  release_heap(&clone->heap);
  close(clone->forwarder_fd);
  close(clone->clone_fd);
  free(clone);
}

// Returns the handle of the library loaded from `fd`, without a reference, or NULL.
static void *find_loaded_library(int fd) {
  void *library = dlopen(get_descriptor_path(fd).text, RTLD_NOW | RTLD_NOLOAD);
  if (library) dlclose(library);
  return library;
}

#define BIND_IMPORT(name, member, handler) \
  clone->imports[IMPORT_##name] = (struct import){handler, &clone->member};

// Sets `*library_clone`, or returns NULL. `base` is NULL, or has no dependent yet.
struct isolated_clone *load_isolated_clone(int original_fd, const char *name,
                                           struct isolated_clone *base,
                                           struct library_clone *library_clone) {
  struct isolated_clone *clone = calloc(1, sizeof *clone);
  if (!clone) return NULL;
  CLONE_IMPORTS(BIND_IMPORT)
  clone->descriptors.is_tracking = true;
  clone->descriptors.threads = clone->verbs.threads = &clone->threads;
  clone->threads.stops_at_any_wait = base;
  pthread_mutex_init(&clone->threads.waiter_lock, NULL);
  clone->threads.stop_fd = eventfd(0, EFD_CLOEXEC);
  clone->clone_fd = create_clone_file(original_fd, name);
  clone->forwarder_fd = clone->clone_fd < 0 ? -1 : create_forwarder_file(clone, base);
  // A sanitizer's dlopen ends a program that passes RTLD_DEEPBIND.
  if (clone->threads.stop_fd >= 0 && clone->forwarder_fd >= 0 && reserve_heap(&clone->heap))
    clone->forwarder = dlmopen(LM_ID_BASE, get_descriptor_path(clone->forwarder_fd).text,
                               RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
  if (!clone->forwarder) return release_clone(clone), NULL;
  void *library = find_loaded_library(clone->clone_fd);  // the forwarder keeps it loaded
  *library_clone = (struct library_clone){library, original_fd, clone->clone_fd};
  if (base) base->dependent = clone;
  return clone;
}

void finish_clone_initialization(struct isolated_clone *clone) {
  clone->descriptors.is_tracking = false;
}

// Ends the threads and connections of `clone`, without running its code.
void stop_dependent_clone(struct isolated_clone *clone) {
  clone->exit_handlers.are_disabled = true;
  if (!stop_clone_threads(&clone->threads)) return;
  close_verbs_devices(&clone->verbs);
  close_tracked_descriptors(&clone->descriptors);
}

#define FOR_EACH_CLONE(each, base) \
  for (struct isolated_clone *each = base; each; each = each->dependent)

// Returns NULL once no thread can run the code of `clone`, or else the reason.
static const char *prepare_unload(struct isolated_clone *clone) {
  if (clone->references.reason) return clone->references.reason;
  if (!stop_clone_threads(&clone->threads)) return "one of its threads does not stop";
  return disable_key_destructors(&clone->keys) ? NULL : "a thread may run its destructors";
}

// None of the program's threads may call `base` or its dependent again, and that dependent must
// have been stopped. Returns NULL, or why they stay loaded.
const char *unload_isolated_clone(struct isolated_clone *base) {
  struct isolated_clone *dependent = base->dependent;
  const char *reason = (dependent ? prepare_unload(dependent) : NULL) ?: prepare_unload(base);
  if (reason) return reason;
  // The destructors would also unmap the arena, which the live instance has reserved since.
  base->mappings.keeps_mappings = true;
  FOR_EACH_CLONE(clone, base) dlclose(clone->forwarder);
  FOR_EACH_CLONE(clone, base)
    if (find_loaded_library(clone->clone_fd) || find_loaded_library(clone->forwarder_fd))
      return "the loader keeps it";
  if (dependent) release_clone(dependent);
  return release_clone(base), NULL;
}

// For a clone that stays loaded.
void trim_isolated_clone(struct isolated_clone *base) {
  FOR_EACH_CLONE(clone, base) discard_free_blocks(&clone->heap);
}
