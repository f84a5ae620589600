#include "control/provenance.h"

#include <execinfo.h>
#include <fcntl.h>
#include <link.h>
#include <string.h>
#include <unistd.h>

#include "base/module_image.h"
#include "core/hook_state.h"
#include "ipc/message.h"
#include "ipc/supervisor_client.h"

enum { MAX_FRAMES = 64 };

static _Atomic bool has_linked_proprietary_code;

struct file_search {
  uintptr_t address;
  const char *file;
};

static int search_binary(struct dl_phdr_info *binary, size_t size, void *data) {
  (void)size;
  struct file_search *search = data;
  for (const ElfW(Phdr) *segment = binary->dlpi_phdr, *end = segment + binary->dlpi_phnum;
       segment < end; segment++)
    if (segment->p_type == PT_LOAD &&
        search->address - binary->dlpi_addr - segment->p_vaddr < segment->p_memsz)
      search->file = *binary->dlpi_name ? binary->dlpi_name : "/proc/self/exe";
  return search->file != NULL;
}

// Returns NULL if `address` is not in a loaded binary. dladdr would also search for a symbol, which
// takes a millisecond in PyTorch's libraries.
static const char *find_containing_file(const void *address) {
  struct file_search search = {.address = (uintptr_t)address};
  if (address) dl_iterate_phdr(search_binary, &search);
  return search.file;
}

// Returns whether the supervisor allows hooks for `path`. If not, `report` gets the path and the
// reason.
static bool query_hook_permission(const char *path, bool is_caller, struct hook_report *report) {
  struct message query = {.kind = MAY_HOOK, .may_hook.is_caller = is_caller};
  COPY_TEXT(query.may_hook.path, path);
  int file = open(path, O_PATH | O_CLOEXEC);
  bool is_allowed = send_request_with_fd(&query, file, NULL);
  if (file >= 0) close(file);
  if (is_allowed) return true;
  COPY_TEXT(report->path, path);
  COPY_TEXT(report->reason, query.rejection.reason);
  return false;
}

static bool check_caller_permissions(struct hook_report *report) {
  void *frames[MAX_FRAMES];
  // The first is the shim itself.
  const char *checked_files[MAX_FRAMES + 1] = {find_containing_file(find_containing_file)};
  for (int i = 0, count = backtrace(frames, MAX_FRAMES), file_count = 1; i < count; i++) {
    const char *file = find_containing_file(frames[i]);
    for (int k = 0; k < file_count; k++)
      if (checked_files[k] == file) file = NULL;
    if (file && !query_hook_permission(checked_files[file_count++] = file, true, report))
      return false;
  }
  return true;
}

bool is_hooking_allowed(const struct load_request *load, struct hook_report *report) {
  const struct fatbin_wrapper *wrapper = get_fatbin_wrapper(load->image);
  const char *file = load->path ?: find_containing_file(wrapper ? wrapper->fatbin : load->image);
  COPY_TEXT(report->path, file ?: "");
  if (!wrapper && has_linked_proprietary_code)
    return strcpy(report->reason, "the program has linked code that may not have hooks"), false;
  return (!file || query_hook_permission(file, false, report)) && check_caller_permissions(report);
}

// The linker's output is hooked when it is loaded, and by then its inputs cannot be distinguished.
// A proprietary library that links its own code also loads it, so `check_caller_permissions` covers
// that.
void record_link_provenance(const void *image, const char *path) {
  struct hook_report unused;
  const char *file = hooks_enabled ? path ?: find_containing_file(image) : NULL;
  if (file && !query_hook_permission(file, false, &unused) && check_caller_permissions(&unused))
    has_linked_proprietary_code = true;
}
