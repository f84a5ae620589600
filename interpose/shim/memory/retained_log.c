#include "memory/retained_log.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/address_space.h"
#include "ipc/message.h"
#include "ipc/supervisor_client.h"
#include "memory/chunks.h"

enum { GRANULE_PAGES = GRANULE / LOG_PAGE_BYTES };

static int log_fd = -1, page_table_fd = -1;

void release_retained_log(void) {
  if (log_fd >= 0) close(log_fd);
  if (page_table_fd >= 0) close(page_table_fd);
  log_fd = page_table_fd = -1;
}

static bool does_page_table_match_chunks(void) {
  size_t page_count = 0;
  FOR_EACH_CHUNK(chunk) page_count += chunk->size / LOG_PAGE_BYTES;
  struct stat status;
  return !fstat(page_table_fd, &status) && (size_t)status.st_size == page_count * sizeof(uint32_t);
}

const char *retain_log(void) {
  if (send_request(&(struct message){.kind = GET_LOG}, &log_fd) &&
      send_request(&(struct message){.kind = GET_PAGE_TABLE}, &page_table_fd) && log_fd >= 0 &&
      does_page_table_match_chunks())
    return NULL;
  release_retained_log();
  return "it cannot open its log: is it out of file descriptors?";
}

static bool read_granule(size_t granule_index, char *bytes) {
  uint32_t slots[GRANULE_PAGES];
  if (pread(page_table_fd, slots, sizeof slots, granule_index * sizeof slots) != sizeof slots)
    return false;
  for (size_t i = 0; i < GRANULE_PAGES; i++, bytes += LOG_PAGE_BYTES) {
    off_t offset = (off_t)slots[i] * LOG_PAGE_BYTES;
    if (!offset) memset(bytes, 0, LOG_PAGE_BYTES);
    if (offset && pread(log_fd, bytes, LOG_PAGE_BYTES, offset) != LOG_PAGE_BYTES) return false;
  }
  return true;
}

static const char *upload_chunks(struct instance *instance, char *staging) {
  size_t granule_index = 0;
  FOR_EACH_CHUNK(chunk) {
    for (size_t offset = 0; offset < chunk->size; offset += GRANULE) {
      if (!read_granule(granule_index++, staging)) return "the log cannot be read";
      if (instance->driver.cuMemcpyHtoDAsync_v2(chunk->address + offset, staging, GRANULE,
                                                instance->stream)
              ?: instance->driver.cuStreamSynchronize(instance->stream))
        return "the log cannot be copied to the GPU";
    }
  }
  return NULL;
}

// The context of `instance` must be current, with every chunk mapped.
const char *restore_from_retained_log(struct instance *instance) {
  char *staging = malloc(GRANULE);
  const char *failure_reason =
      staging ? upload_chunks(instance, staging) : "the host is out of memory";
  free(staging);
  return failure_reason;
}
