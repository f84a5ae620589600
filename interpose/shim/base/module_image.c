#include "base/module_image.h"

#include <elf.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/types.h>
#include <unistd.h>

#include "base/library_clone.h"

enum { WRAPPER_MAGIC = 0x466243B1 };

static const uint32_t fatbin_magic = 0xBA55ED50;

struct fatbin_header {
  uint32_t magic;
  uint16_t version, header_size;
  uint64_t size;
};

// Returns NULL unless `image` is a fatbin wrapper. That is part of a binary, so it stays mapped.
const struct fatbin_wrapper *get_fatbin_wrapper(const void *image) {
  return image && ((const struct fatbin_wrapper *)image)->magic == WRAPPER_MAGIC ? image : NULL;
}

// The driver may not have validated the image yet. If a size in a header is wrong, pwrite fails
// where memcpy would fault.
static bool write_bytes(int fd, const char *bytes, size_t size) {
  if (!check_file_size_limit(size)) return false;
  size_t written = 0;
  for (ssize_t written_now; written < size; written += written_now)
    if ((written_now = pwrite(fd, bytes + written, size - written, written)) <= 0) return false;
  return true;
}

static size_t get_max(size_t a, size_t b) { return a > b ? a : b; }

static size_t get_cubin_size(int scratch_fd, const Elf64_Ehdr *elf) {
  if (!write_bytes(scratch_fd, (const char *)elf, sizeof *elf)) return 0;
  const Elf64_Shdr *sections = (const void *)((const char *)elf + elf->e_shoff);
  if (!write_bytes(scratch_fd, (const char *)sections, elf->e_shnum * sizeof *sections)) return 0;
  size_t size = get_max(elf->e_shoff + elf->e_shnum * sizeof *sections,
                        elf->e_phoff + (size_t)elf->e_phnum * elf->e_phentsize);
  for (unsigned i = 0; i < elf->e_shnum; i++)
    if (sections[i].sh_type != SHT_NOBITS && sections[i].sh_type < SHT_LOPROC)
      size = get_max(size, sections[i].sh_offset + sections[i].sh_size);
  return size;
}

// This and `copy_file` return the size of the copy, or 0 on failure.
static size_t copy_bytes(int copy_fd, const void *image) {
  if (get_fatbin_wrapper(image)) image = get_fatbin_wrapper(image)->fatbin;
  if (!image || !write_bytes(copy_fd, image, 1)) return 0;
  const struct fatbin_header *fatbin = image;
  size_t size = !strncmp(image, ELFMAG, SELFMAG) ? get_cubin_size(copy_fd, image)
                : fatbin->magic == fatbin_magic  ? fatbin->header_size + fatbin->size
                                                 : strlen(image) + 1;
  return write_bytes(copy_fd, image, size) ? size : 0;
}

// Appends a NUL byte, which PTX needs.
static size_t copy_file(int copy_fd, const char *path) {
  struct stat status;
  int file =
      stat(path, &status) || !S_ISREG(status.st_mode) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  off_t size = copy_file_contents(copy_fd, file);
  close(file);
  return size < 0 || !check_file_size_limit(size + 1) || ftruncate(copy_fd, size + 1) ? 0
                                                                                      : size + 1;
}

struct image copy_image(const struct load_request *load) {
  struct image copy = {.fd = memfd_create("concordia-image", MFD_CLOEXEC)};
  if (copy.fd < 0) return copy;
  copy.size = load->path ? copy_file(copy.fd, load->path) : copy_bytes(copy.fd, load->image);
  if (!copy.size) close(copy.fd), copy.fd = -1;
  return copy;
}

void *map_image(struct image image) {
  void *mapped = mmap(NULL, image.size, PROT_READ | PROT_WRITE, MAP_PRIVATE, image.fd, 0);
  return mapped == MAP_FAILED ? NULL : mapped;
}

void close_image(struct image image) {
  if (image.fd >= 0) close(image.fd);
}
