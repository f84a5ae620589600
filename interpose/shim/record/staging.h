// The copies of pinned buffers that a replayed launch runs on, so that the program's buffers are
// never written twice.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "journal/entry.h"

struct staging {
  const struct pinned_arguments *pinned_arguments;
  char *start;
  size_t size;
  char *buffers[MAX_PINNED_ARGUMENTS];  // the copy of each item
};

bool create_staging(struct staging *staging, const struct pinned_arguments *pinned_arguments);
bool is_in_pinned_arguments(const struct pinned_arguments *pinned_arguments, uintptr_t address);
void redirect_addresses(const struct staging *staging, uintptr_t *words, size_t count,
                        bool is_undo);
bool verify_staging(const struct staging *staging);
void release_staging(const struct staging *staging);
