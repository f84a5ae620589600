#include "record/pointer_tables.h"

#include <string.h>
#include <sys/param.h>

#include "base/dynamic_library.h"
#include "base/macros.h"
#include "core/address_space.h"
#include "core/errors.h"
#include "journal/journal.h"
#include "memory/pinned.h"

#define MAX_INTEGER ((uintptr_t)1 << 32)  // a smaller word is a size, an index or NULL
enum { MAX_TABLES = 64, MAX_LEADING_INTEGERS = 16 };

unsigned pointer_table_count;
uint64_t pointer_table_generation;
static struct pointer_table tables[MAX_TABLES];  // oldest first

static void add_address(struct pointer_table *table, uintptr_t address) {
  for (unsigned i = 0; i < table->address_count; i++)
    if (table->addresses[i] == address) return;
  if (table->address_count < ARRAY_LENGTH(table->addresses))
    table->addresses[table->address_count++] = address;
}

// Fills in `table->addresses`, and returns whether `bytes` is a table. A word that is no integer,
// device address or pinned address rules that out, so most uploads cost a few comparisons.
//
// Queued work may still be writing to a pinned source. The table is then wrong until its refresh,
// and the replay refuses any address that it lacks.
static UNINSTRUMENTED bool parse_table(struct pointer_table *table, const char *bytes) {
  typedef uintptr_t unaligned_word __attribute__((aligned(1), may_alias));
  table->address_count = 0;
  for (size_t i = 0, integer_count = 0; i < table->range.size / sizeof(uintptr_t); i++) {
    uintptr_t word = ((const unaligned_word *)bytes)[i];
    if (word < MAX_INTEGER && !table->address_count && ++integer_count > MAX_LEADING_INTEGERS)
      return false;
    if (word < MAX_INTEGER || is_in_arena(word)) continue;
    const struct pinned_buffer *buffer = find_pinned_buffer(word) ?: find_pinned_buffer(word - 1);
    if (!buffer) return false;
    add_address(table, (uintptr_t)buffer->start);
  }
  return table->address_count;
}

static void remove_table(struct pointer_table *table) {
  memmove(table, table + 1, (tables + --pointer_table_count - table) * sizeof *table);
  pointer_table_generation++;
}

static CUdeviceptr get_end(struct device_range range) { return range.address + range.size; }

// Extends `table` by `other` if they overlap or are adjacent, as when a program uploads one element
// at a time. Returns whether it did.
static bool merge_table(struct pointer_table *table, const struct pointer_table *other) {
  CUdeviceptr start = MIN(table->range.address, other->range.address);
  size_t size = MAX(get_end(table->range), get_end(other->range)) - start;
  if (size > table->range.size + other->range.size || size > MAX_POINTER_TABLE_BYTES) return false;
  table->range = (struct device_range){start, size};
  for (unsigned i = 0; i < other->address_count; i++) add_address(table, other->addresses[i]);
  return true;
}

void track_uploaded_table(CUdeviceptr destination, const void *source, size_t size) {
  struct pointer_table uploaded;
  uploaded.range = (struct device_range){destination, size / sizeof(uintptr_t) * sizeof(uintptr_t)};
  uploaded.contents = NULL;
  for (unsigned i = pointer_table_count; i--;)
    if (destination <= tables[i].range.address && get_end(tables[i].range) <= destination + size)
      remove_table(&tables[i]);
  if (size > MAX_POINTER_TABLE_BYTES || destination % sizeof(uintptr_t) ||
      !is_in_arena(destination) || !parse_table(&uploaded, source))
    return;
  for (unsigned i = pointer_table_count; i--;)
    if (merge_table(&uploaded, &tables[i])) remove_table(&tables[i]);
  if (pointer_table_count == MAX_TABLES) remove_table(tables);
  tables[pointer_table_count++] = uploaded;
  pointer_table_generation++;
}

static struct pointer_table *find_table(CUdeviceptr address) {
  for (struct pointer_table *table = tables; table < tables + pointer_table_count; table++)
    if (address - table->range.address < table->range.size) return table;
  return NULL;
}

// The result is valid until a table is added or removed.
const struct pointer_table *find_pointer_table(CUdeviceptr address) { return find_table(address); }

// A table's memory may have been unmapped. A copy then fails, where the gather kernel would fault.
static CUresult download_table(struct instance *instance, CUstream stream,
                               struct pointer_table *table) {
  if (table->contents || !(table->contents = allocate_snapshot(table->range.size)))
    return CUDA_SUCCESS;
  TRY(instance->driver.cuMemcpyDtoHAsync_v2(table->contents->bytes, table->range.address,
                                            table->range.size, stream));
  return instance->driver.cuStreamWriteValue32_v2(stream, (CUdeviceptr)&table->contents->done, true,
                                                  0);
}

// Call ahead of the launch. After an error that is not sticky, a table has been removed.
CUresult download_pointer_tables(struct instance *instance, struct stream *stream,
                                 const struct pinned_arguments *pinned_arguments) {
  for (unsigned i = 0; i < pinned_arguments->table_count; i++) {
    struct pointer_table *table = find_table(pinned_arguments->tables[i].address);
    CUresult result =
        download_table(instance, stream->object.driver_handles[instance->slot], table);
    if (result && !is_sticky_error(result)) remove_table(table);
    TRY(result);
  }
  return CUDA_SUCCESS;
}

// Call before each commit, which releases snapshots.
void refresh_pointer_tables(void) {
  for (unsigned i = pointer_table_count; i--;) {
    const struct snapshot *contents = tables[i].contents;
    tables[i].contents = NULL;
    if (!contents || !contents->done) continue;
    pointer_table_generation++;
    if (!parse_table(&tables[i], contents->bytes)) remove_table(&tables[i]);
  }
}
