#include "record/pinned_search.h"

#include "base/macros.h"
#include "ipc/supervisor_client.h"
#include "journal/budget.h"
#include "memory/pinned.h"
#include "objects/functions.h"
#include "record/pointer_tables.h"

// A buffer over this size is large: its snapshots cost more than a launch does.
#define SMALL_BUFFER_BYTES (64 * KIB)
// A larger parameter is a struct, whose padding often holds stale pinned addresses.
#define MAX_POINTER_PARAMETER_BYTES 64
// A launch's large buffers may total this fraction of the journal's limit. With two snapshots each,
// 16 such launches fill half of it.
enum { LIMIT_DIVISOR = 64 };

// Changes with the set of pinned buffers and with any pointer table. It is never 0.
uint64_t get_pinned_generation(void) {
  return 1 + pinned_buffer_generation + pointer_table_generation;
}

size_t count_large_buffer_bytes(const struct pinned_arguments *pinned_arguments) {
  size_t total_bytes = 0;
  for (unsigned i = 0; i < pinned_arguments->count; i++)
    if (pinned_arguments->items[i].size > SMALL_BUFFER_BYTES)
      total_bytes += pinned_arguments->items[i].size;
  return total_bytes;
}

bool can_snapshot(const struct pinned_search *search) {
  size_t max_bytes = shim_config->strict_overhead ? 0 : get_journal_limit() / LIMIT_DIVISOR;
  return search->found.count && !search->is_unsupported &&
         count_large_buffer_bytes(&search->found) <= max_bytes;
}

static bool has_buffer(const struct pinned_arguments *found, const struct pinned_buffer *buffer) {
  for (unsigned i = 0; i < found->count; i++)
    if (found->items[i].start == buffer->start) return true;
  return false;
}

// `buffer` may be NULL.
static void add_buffer(struct pinned_search *search, struct pinned_buffer *buffer) {
  struct pinned_arguments *found = &search->found;
  if (!buffer || has_buffer(found, buffer)) return;
  buffer->is_written_by_device = true;
  // If two buffers are adjacent, the end of one is ambiguous with the start of the other.
  for (struct pinned_argument *known = found->items; known < found->items + found->count; known++)
    search->is_unsupported |=
        buffer->start == known->start + known->size || known->start == buffer->start + buffer->size;
  if (found->count == ARRAY_LENGTH(found->items)) {
    search->is_unsupported = true;
  } else {
    found->items[found->count++] =
        (struct pinned_argument){.start = buffer->start, .size = buffer->size};
  }
}

// `table` may be NULL.
static void add_table(struct pinned_search *search, const struct pointer_table *table) {
  struct pinned_arguments *found = &search->found;
  if (!table) return;
  for (unsigned i = 0; i < found->table_count; i++)
    if (found->tables[i].address == table->range.address) return;
  if (found->table_count == ARRAY_LENGTH(found->tables)) {
    search->is_unsupported = true;
  } else {
    found->tables[found->table_count++] = table->range;
  }
  for (unsigned i = 0; i < table->address_count; i++)
    add_buffer(search, find_pinned_buffer(table->addresses[i]));
}

// Searches the parameters that are pointers or small structs.
static void search_pointers(const struct entry *launch, struct pinned_search *search) {
  const uintptr_t *words = (const uintptr_t *)get_launch_parameters(launch);
  const struct function *function = find_function(launch->launch.function);
  for (uint32_t i = 0; function && i < function->parameter_count; i++) {
    struct parameter parameter = function->parameters[i];
    if (parameter.size > MAX_POINTER_PARAMETER_BYTES || parameter.offset % sizeof *words) continue;
    for (size_t j = 0; j < parameter.size / sizeof *words; j++) {
      uintptr_t word = words[parameter.offset / sizeof *words + j];
      add_buffer(search, find_pinned_buffer(word));
      add_table(search, find_pointer_table(word));
    }
  }
}

// Searches what `search_pointers` left. A graph runs for long, so the host may well write to a
// buffer whose address is stale padding, and its snapshots would then cause a refusal.
static void search_structs(const struct entry *launch, bool is_in_graph,
                           struct pinned_search *search) {
  const uintptr_t *words = (const uintptr_t *)get_launch_parameters(launch);
  const struct function *function = find_function(launch->launch.function);
  if (!function || !has_pinned_address(words, function->parameter_bytes)) return;
  for (size_t i = 0; i < function->parameter_bytes / sizeof *words; i++) {
    struct pinned_buffer *buffer = find_pinned_buffer(words[i]);
    if (!buffer || has_buffer(&search->found, buffer)) continue;
    if (!is_in_graph) add_buffer(search, buffer);
    search->is_unsupported |= !is_in_graph && buffer->size > SMALL_BUFFER_BYTES;
    search->has_untracked_address |= is_in_graph;
  }
}

static void reset_search(struct pinned_search *search) {
  search->generation = get_pinned_generation();
  search->is_unsupported = search->has_untracked_address = false;
  search->found.count = search->found.table_count = 0;
}

void search_launch(const struct entry *launch, struct pinned_search *search) {
  reset_search(search);
  search_pointers(launch, search);
  search_structs(launch, false, search);
}

void search_recording(const struct recording *recording, struct pinned_search *search) {
  reset_search(search);
  FOR_EACH_ENTRY(entry, &recording->entries)
    if (entry->kind == LAUNCH) search_pointers(entry, search);
  FOR_EACH_ENTRY(entry, &recording->entries)
    if (entry->kind == LAUNCH) search_structs(entry, true, search);
}
