#include "control/hooked_load.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/clock.h"
#include "base/macros.h"
#include "base/module_image.h"
#include "control/provenance.h"
#include "core/dispatch.h"
#include "core/errors.h"
#include "core/handle_table.h"
#include "core/hook_state.h"
#include "core/instance.h"
#include "ipc/message.h"
#include "ipc/process_state.h"
#include "ipc/supervisor_client.h"
#include "journal/recording.h"
#include "objects/context.h"
#include "objects/modules.h"

enum { REGISTER_UNIT = 8, REGISTERS_AT_FULL_OCCUPANCY = 32 };

struct load_attempt {
  const struct load_request *load;
  struct image original, hooked;
  const char *failure_reason;
};

static struct jit_options_copy copy_options(struct jit_options jit) {
  struct jit_options_copy copy = {.count = jit.count};
  for (unsigned i = 0; i < jit.count; i++) {
    copy.keys[i] = jit.keys[i];
    copy.values[i] = jit.values[i];
  }
  return copy;
}

static CUresult load_trial_module(struct instance *instance, CUmodule *module, struct image image,
                                  struct jit_options options) {
  struct jit_options_copy jit = copy_options(options);
  void *bytes = map_image(image);
  if (!bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result =
      instance->driver.cuModuleLoadDataEx(module, bytes, jit.count, jit.keys, jit.values);
  munmap(bytes, image.size);
  return result;
}

static CUresult get_allocated_registers(struct instance *instance, CUfunction function,
                                        size_t *allocated_count) {
  int used_count;
  TRY(instance->driver.cuFuncLoad(function));
  TRY(instance->driver.cuFuncGetAttribute(&used_count, CU_FUNC_ATTRIBUTE_NUM_REGS, function));
  *allocated_count = round_up(used_count, REGISTER_UNIT);
  if (*allocated_count < REGISTERS_AT_FULL_OCCUPANCY)
    *allocated_count = REGISTERS_AT_FULL_OCCUPANCY;
  return CUDA_SUCCESS;
}

static CUresult compare_kernel(struct instance *instance, CUfunction original, CUmodule hooked,
                               bool *is_equal) {
  const char *symbol;
  CUfunction hooked_function;
  size_t original_count, hooked_count;
  TRY(instance->driver.cuFuncGetName(&symbol, original));
  TRY(instance->driver.cuModuleGetFunction(&hooked_function, hooked, symbol));
  TRY(get_allocated_registers(instance, original, &original_count)
          ?: get_allocated_registers(instance, hooked_function, &hooked_count));
  *is_equal = original_count == hooked_count;
  return CUDA_SUCCESS;
}

static CUresult compare_modules(struct instance *instance, CUmodule original, CUmodule hooked,
                                bool *is_equal) {
  unsigned count;
  TRY(instance->driver.cuModuleGetFunctionCount(&count, original));
  CUfunction *functions = calloc(count + 1, sizeof *functions);
  if (!functions) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result = instance->driver.cuModuleEnumerateFunctions(functions, count, original);
  for (unsigned i = 0; i < count && *is_equal && !result; i++)
    result = compare_kernel(instance, functions[i], hooked, is_equal);
  free(functions);
  return result;
}

// Hooks in PTX can change a kernel's register count, and so how many threads fit on an SM. A launch
// could then fail, or a program that queries occupancy could sum in another order.
static CUresult compare_registers(struct instance *instance, struct load_attempt *attempt) {
  CUmodule original = NULL, hooked = NULL;
  bool is_equal = true;
  CUresult result = load_trial_module(instance, &original, attempt->original, attempt->load->jit)
                        ?: load_trial_module(instance, &hooked, attempt->hooked, attempt->load->jit)
                        ?: compare_modules(instance, original, hooked, &is_equal);
  if (original) instance->driver.cuModuleUnload(original);
  if (hooked) instance->driver.cuModuleUnload(hooked);
  if (!is_equal)
    attempt->failure_reason = "hooks would change how many of a kernel's threads fit on the GPU";
  return result;
}

// A library's code is normally loaded lazily, too late to fall back to the original image.
static CUresult load_eagerly(struct instance *instance, CUlibrary *library, const void *image,
                             struct jit_options_copy *jit) {
  TRY(load_library(instance, library, image, jit));
  CUresult result = instance->driver.cuLibraryGetModule(&(CUmodule){0}, *library);
  if (result) instance->driver.cuLibraryUnload(*library);
  return result;
}

static CUresult load_and_record(struct instance *instance, struct load_attempt *attempt) {
  const struct load_request *load = attempt->load;
  struct jit_options_copy jit = copy_options(load->jit);
  void *driver_handle, *image = map_image(attempt->hooked);
  if (!image) return CUDA_ERROR_OUT_OF_MEMORY;
  CUresult result = load->is_library
                        ? load_eagerly(instance, (CUlibrary *)&driver_handle, image, &jit)
                        : instance->driver.cuModuleLoadDataEx((CUmodule *)&driver_handle, image,
                                                              jit.count, jit.keys, jit.values);
  if (result) return munmap(image, attempt->hooked.size), result;
  for (unsigned i = 0; i < jit.count; i++) ((void **)load->jit.values)[i] = jit.values[i];
  *load->virtual_handle = TO_VIRTUAL_HANDLE(driver_handle);
  return RECORD(record_hooked_load(instance, load, attempt->original, image, attempt->hooked.size));
}

static const char *load_hooked(struct load_attempt *attempt, bool is_ptx) {
  const struct fatbin_wrapper *wrapper = get_fatbin_wrapper(attempt->load->image);
  if (is_ptx && wrapper && wrapper->version != 1) return "the driver has to link it again";
  if (is_ptx && open_capture_count)
    return "PTX cannot be test-loaded while a graph is being captured";
  if ((is_ptx && FORWARD(compare_registers(instance, attempt))) ||
      (!attempt->failure_reason && FORWARD(load_and_record(instance, attempt))))
    return "the driver does not accept it with hooks";
  return attempt->failure_reason;
}

static const char *patch_and_load(const struct load_request *load, struct hook_report *report) {
  if (load->jit.count > MAX_JIT_OPTIONS || !has_supported_options(load))
    return "it has unsupported load options";
  if (!is_in_primary_context()) return "the loading thread is not in the primary context";
  if (load->is_library && !is_control_word_on_all_devices)
    return "it is a library, and not every visible GPU can reach this one's memory";
  if (!is_hooking_allowed(load, report)) return report->reason;

  struct load_attempt attempt = {load, copy_image(load), .hooked.fd = -1};
  if (attempt.original.fd < 0) return "it cannot be read";
  struct message message = {.kind = HOOK, .hook = {attempt.original.size, CONTROL_WORD}};
  const char *failure_reason = report->reason;
  if (send_request_with_fd(&message, attempt.original.fd, &attempt.hooked.fd)) {
    attempt.hooked.size = message.reply.size;
    failure_reason = load_hooked(&attempt, message.reply.is_ptx);
    if (!failure_reason) report->kernel_count = message.reply.kernel_count;
  } else {
    COPY_TEXT(report->reason, message.rejection.reason);
  }
  close_image(attempt.original);
  close_image(attempt.hooked);
  return failure_reason;
}

bool load_with_hooks(const struct load_request *load) {
  if (!is_protecting() || !load->virtual_handle || (!load->image && !load->path)) return false;
  struct hook_report report = {0};
  uint64_t start_ns = get_time_ns();
  const char *failure_reason = patch_and_load(load, &report);
  if (failure_reason && failure_reason != report.reason) strcpy(report.reason, failure_reason);
  report.duration_ns = get_time_ns() - start_ns;
  send_notification((struct message){.kind = HOOKED, .hooked = report}, -1);
  return !failure_reason;
}
