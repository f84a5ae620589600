// The libraries and variables of dead instances. They are released after an instance's shutdown,
// when its slot in `object.driver_handles` may belong to another. The caller holds `mirror_lock`.
#pragma once

#include "core/handle_table.h"
#include "core/instance.h"

void add_dead_module(struct instance *instance, struct object *object);
void remove_dead_modules(const struct object *object);
void release_dead_modules(struct instance *instance, bool is_shut_down);
