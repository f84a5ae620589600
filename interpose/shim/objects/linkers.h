// The program's CUlinkState is a `struct linker`. It keeps its inputs, so that it can go on in
// another instance. Only one thread uses a linker at a time, so these need no lock.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "base/driver.gen.h"
#include "base/module_image.h"
#include "core/instance.h"

struct linker;

extern unsigned untracked_linker_count;

bool can_store_options(struct jit_options jit);
struct linker *allocate_linker(struct jit_options jit);
void free_linker(struct linker *linker);
void stop_tracking_linker(struct linker *linker);
CUlinkState *bind_linker(struct instance *instance, struct linker *linker);
CUlinkState get_link_state(const struct linker *linker);
CUresult migrate_linker(struct instance *instance, struct linker *linker);
void record_linker_input(struct linker *linker, CUjitInputType type, const void *data, size_t size,
                         const char *name, struct jit_options jit);
CUresult retain_linker_output(struct linker *linker, void **image, size_t size);
CUresult destroy_link_state(struct instance *instance, struct linker *linker);
