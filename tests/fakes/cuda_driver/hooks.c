#include "hooks.h"

#include <elf.h>
#include <unistd.h>

#include "driver.h"

#define CONTAINS(text) memmem(image, size, text, strlen(text))

static size_t get_image_size(const void *image) {
  const Elf64_Ehdr *elf = image;
  if (!strncmp(image, ELFMAG, SELFMAG)) return elf->e_shoff;
  return strncmp(image, "\x50\xed\x55\xba", 4) ? strlen(image) : 16 + ((const uint64_t *)image)[1];
}

// An entry stub moves the address's halves to R0 and R1, and loads through them.
static CUdeviceptr find_control_address_in_sass(const char *image, size_t size) {
  for (size_t offset = 0; offset + 48 <= size; offset += 8) {
    uint32_t words[12];
    memcpy(words, image + offset, sizeof words);
    if (words[0] == 0x7802 && words[4] == 0x17802 && words[8] == 0x17381)
      return (CUdeviceptr)words[5] << 32 | words[1];
  }
  return 0;
}

CUresult find_hooks(const void *image, Hooks *hooks) {
  static const char ptx_prefix[] = "mov.u64 %__hook_address, ";
  if (*(const uint16_t *)image == 0x43B1) image = ((const void *const *)image)[1];  // a wrapper
  size_t size = get_image_size(image);
  if (size >> 32) return CUDA_ERROR_INVALID_IMAGE;
  const char *move = CONTAINS(ptx_prefix);
  hooks->control_address = move ? strtoull(move + strlen(ptx_prefix), NULL, 16)
                                : find_control_address_in_sass(image, size);
  hooks->is_rejected = hooks->control_address && CONTAINS("refuses_hooks");
  hooks->has_few_registers = !hooks->control_address && CONTAINS("frugal");
  return CUDA_SUCCESS;
}

CUresult poll_hook(void) {
  if (!fake_control_word()) return CUDA_SUCCESS;
  uint32_t *word = fake_memory(fake_control_word(), sizeof *word);
  if (!word) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (*word == 1) usleep(1000);
  return *word == 0 ? CUDA_SUCCESS : *word == 1 ? CUDA_ERROR_NOT_READY : CUDA_ERROR_LAUNCH_FAILED;
}
