#include "base/library_clone.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

#include "base/macros.h"

// RLIMIT_FSIZE applies to a memfd too, and a write past it raises SIGXFSZ, which kills the program.
// Returns false, with errno set to EFBIG, if a file cannot grow to `size` bytes.
bool check_file_size_limit(size_t size) {
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) || size <= limit.rlim_cur) return true;
  errno = EFBIG;
  return false;
}

// Returns the file's size, or -1.
off_t copy_file_contents(int destination_fd, int source_fd) {
  struct stat status;
  if (fstat(source_fd, &status) || !check_file_size_limit(status.st_size)) return -1;
  off_t size = 0;
  ssize_t sent;
  while ((sent = sendfile(destination_fd, source_fd, &size, 64 * MIB)) > 0) continue;
  return sent ? -1 : size;
}

struct descriptor_path get_descriptor_path(int fd) {
  struct descriptor_path path;
  snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", fd);
  return path;
}

// Returns a memory file, or -1.
int create_clone_file(int original_fd, const char *name) {
  int fd = memfd_create(name, MFD_CLOEXEC);
  return fd >= 0 && copy_file_contents(fd, original_fd) < 0 ? (close(fd), -1) : fd;
}

// `clone_fd` stays open: if its /proc/self/fd path were reused, dlopen would return this library.
struct library_clone load_library_clone(int original_fd, const char *name) {
  struct library_clone clone = {NULL, original_fd, create_clone_file(original_fd, name)};
  if (clone.clone_fd < 0) return clone;
  clone.library = dlopen(get_descriptor_path(clone.clone_fd).text, RTLD_NOW | RTLD_LOCAL);
  if (!clone.library) close(clone.clone_fd);
  return clone;
}

static int remap_read_only_segments(struct dl_phdr_info *library, size_t size, void *argument) {
  struct library_clone *clone = argument;
  struct link_map *map;
  if (dlinfo(clone->library, RTLD_DI_LINKMAP, &map) || library->dlpi_addr != map->l_addr) return 0;
  size_t page_size = getpagesize();
  for (int i = 0; i < library->dlpi_phnum; i++) {
    ElfW(Phdr) segment = library->dlpi_phdr[i];
    size_t skipped_bytes = -segment.p_offset % page_size, offset = segment.p_offset + skipped_bytes;
    if (segment.p_type != PT_LOAD || segment.p_flags & PF_W || segment.p_filesz < MIB) continue;
    size = (segment.p_filesz - skipped_bytes) / page_size * page_size;
    int access = PROT_READ | (segment.p_flags & PF_X ? PROT_EXEC : 0);
    void *start = (void *)(library->dlpi_addr + segment.p_vaddr + skipped_bytes);
    if (mmap(start, size, access, MAP_PRIVATE | MAP_FIXED, clone->original_fd, offset) == start)
      fallocate(clone->clone_fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  }
  return 1;
}

// Frees most of the clone's memory, by remapping its read-only segments from `original_fd`.
void share_clone_segments(struct library_clone clone) {
  if (clone.library) dl_iterate_phdr(remap_read_only_segments, &clone);
}
