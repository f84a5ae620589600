// <sys/queue.h>, and two macros for a LIST whose entry field is named `link`.
#pragma once

#include <stddef.h>
#include <sys/queue.h>

// Declares `each`. The body must not remove it.
#define FOR_EACH_IN_LIST(each, list) \
  for (__typeof__(LIST_FIRST(list)) each = LIST_FIRST(list); each; each = LIST_NEXT(each, link))

// Yields the first element `each` for which `condition` holds, or NULL.
#define FIND_IN_LIST(each, list, condition)                    \
  ({                                                           \
    __typeof__(LIST_FIRST(list)) each = LIST_FIRST(list);      \
    while (each && !(condition)) each = LIST_NEXT(each, link); \
    each;                                                      \
  })
