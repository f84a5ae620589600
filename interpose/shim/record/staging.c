#include "record/staging.h"

#include <string.h>
#include <sys/mman.h>

#include "base/macros.h"

#define STAGING_ALIGNMENT (64 * KIB)

// A staged buffer keeps its alignment, and its end is not the start of the next.
static size_t get_staged_size(const struct pinned_argument *argument) {
  return round_up((uintptr_t)argument->start % STAGING_ALIGNMENT + argument->size + 1,
                  STAGING_ALIGNMENT);
}

// Call once all earlier entries have been replayed. Returns false if the host is out of memory.
bool create_staging(struct staging *staging, const struct pinned_arguments *pinned_arguments) {
  *staging = (struct staging){.pinned_arguments = pinned_arguments};
  for (unsigned i = 0; i < pinned_arguments->count; i++)
    staging->size += get_staged_size(&pinned_arguments->items[i]);
  char *next_start = staging->start =
      mmap(NULL, staging->size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (staging->start == MAP_FAILED) return false;
  for (unsigned i = 0; i < pinned_arguments->count; i++) {
    const struct pinned_argument *argument = &pinned_arguments->items[i];
    staging->buffers[i] = next_start + (uintptr_t)argument->start % STAGING_ALIGNMENT;
    next_start += get_staged_size(argument);
    if (!argument->before->done) memcpy(argument->before->bytes, argument->start, argument->size);
    memcpy(staging->buffers[i], argument->before->bytes, argument->size);
  }
  return true;
}

// Frees the pages but keeps the range reserved, so that a staging address that a kernel has stored
// faults when it is used later, even under HMM or in another staged launch.
void release_staging(const struct staging *staging) {
  mmap(staging->start, staging->size, PROT_NONE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

// Includes the address one past the end, which a kernel may also be given.
static bool contains_address(const char *start, size_t size, uintptr_t address) {
  return address - (uintptr_t)start <= size;
}

// `pinned_arguments` may be NULL.
bool is_in_pinned_arguments(const struct pinned_arguments *pinned_arguments, uintptr_t address) {
  for (unsigned i = 0; pinned_arguments && i < pinned_arguments->count; i++)
    if (contains_address(pinned_arguments->items[i].start, pinned_arguments->items[i].size,
                         address))
      return true;
  return false;
}

// Replaces addresses in the program's buffers by those in the copies, or the reverse if `is_undo`.
void redirect_addresses(const struct staging *staging, uintptr_t *words, size_t count,
                        bool is_undo) {
  for (unsigned index = 0; index < staging->pinned_arguments->count; index++) {
    const struct pinned_argument *argument = &staging->pinned_arguments->items[index];
    const char *source = is_undo ? staging->buffers[index] : argument->start,
               *destination = is_undo ? argument->start : staging->buffers[index];
    for (size_t i = 0; i < count; i++)
      if (contains_address(source, argument->size, words[i])) words[i] += destination - source;
  }
}

// Copies the replay's writes to the program's buffer. An interrupted kernel may have corrupted that
// buffer, so this returns false if a byte that the replay did not change differs from `before`:
// either that kernel or the program could have written it.
static bool write_back_argument(const struct pinned_argument *argument, const char *staged) {
  const char *before = argument->before->bytes;
  for (size_t i = 0; argument->before->done && i < argument->size; i++)
    if (staged[i] == before[i] && argument->start[i] != before[i]) return false;
  for (size_t i = 0; i < argument->size; i++)
    if (staged[i] != before[i]) argument->start[i] = staged[i];
  memcpy(argument->after->bytes, staged, argument->size);
  return argument->before->done = argument->after->done = true;
}

// Call once the replayed launch has finished. Returns whether its output matches what the program
// may have seen.
bool verify_staging(const struct staging *staging) {
  bool is_matching = true;
  for (unsigned i = 0; is_matching && i < staging->pinned_arguments->count; i++) {
    const struct pinned_argument *argument = &staging->pinned_arguments->items[i];
    is_matching = argument->after->done
                      ? !memcmp(staging->buffers[i], argument->after->bytes, argument->size)
                      : write_back_argument(argument, staging->buffers[i]);
  }
  return is_matching;
}
