#include "recovery/dead_modules.h"

#include <stdlib.h>
#include <string.h>

#include "core/kernels.h"
#include "objects/modules.h"
#include "objects/variables.h"

struct dead_module {
  struct dead_module *next;
  struct instance *instance;
  const struct object *object;
  CUlibrary library;
  size_t range_count;
  struct copy_range ranges[];  // of variables
};

// In the order of creation, so that a library is unloaded before its variables' pages are reserved.
static struct dead_module *dead_modules, **last_link = &dead_modules;

// Does nothing unless `object` is a library or a set of variables in `instance`.
void add_dead_module(struct instance *instance, struct object *object) {
  const struct copy_range *ranges;
  size_t range_count = get_variable_ranges(instance, object, &ranges);
  CUlibrary library = get_library_handle(instance, object);
  struct dead_module *module =
      library || range_count ? malloc(sizeof *module + range_count * sizeof *ranges) : NULL;
  if (!module) return;
  *module = (struct dead_module){NULL, instance, object, library, range_count};
  if (range_count) memcpy(module->ranges, ranges, range_count * sizeof *ranges);
  *last_link = module;
  last_link = &module->next;
}

static void remove_entry(struct dead_module **link) {
  struct dead_module *module = *link;
  if (!(*link = module->next)) last_link = link;
  free(module);
}

// Call before `object` is removed, which may unmap its image.
void remove_dead_modules(const struct object *object) {
  for (struct dead_module **link = &dead_modules; *link;) {
    if ((*link)->object == object) {
      remove_entry(link);
    } else {
      link = &(*link)->next;
    }
  }
}

// Without `is_shut_down`, the instance keeps its modules, and only their entries are freed.
void release_dead_modules(struct instance *instance, bool is_shut_down) {
  for (struct dead_module **link = &dead_modules, *module; (module = *link);) {
    if (module->instance != instance) {
      link = &module->next;
      continue;
    }
    if (is_shut_down && module->library) instance->driver.cuLibraryUnload(module->library);
    if (is_shut_down) reserve_variable_addresses(module->ranges, module->range_count);
    remove_entry(link);
  }
}
