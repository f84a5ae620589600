// Tables in device memory that hold the addresses of module variables. Variables move with the
// instance, so a kernel that follows such an address makes the replay fault. Only then, in the
// second replay, does the shim search for tables: in each variable, and where the parameters of
// each launch point. It rewrites the words that point into a variable of the same module, and every
// later recovery rewrites those tables at once.
#pragma once

#include <stdbool.h>

#include "base/driver.gen.h"
#include "core/instance.h"
#include "journal/entry.h"

// Both wait for the instance's stream, and set `*has_relocated` if they rewrite a word.
CUresult relocate_restored_tables(struct instance *instance, bool is_searching,
                                  bool *has_relocated);
CUresult relocate_launch_tables(struct instance *instance, const struct entry *launch,
                                bool *has_relocated);
