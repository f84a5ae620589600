#include "core/kernels.h"

#include "core/errors.h"
#include "core/instance.h"
#include "ipc/supervisor_client.h"

_Static_assert(sizeof(struct copy_range) * RANGES_PER_LAUNCH == 3840, "the size of `ranges` below");

// A thread has one load in flight, and filling PCIe takes about 128 KiB of them in all.
enum { GATHER_THREADS = 128 };

static const char ptx[] =
    ".version 7.0\n"
    ".target sm_50\n"
    ".address_size 64\n"

    ".visible .entry concordia_fault(.param .u64 address) {\n"
    "  .reg .b64 pointer;\n"
    "  ld.param.u64 pointer, [address];\n"
    "  st.global.u64 [pointer], pointer;\n"
    "  ret;\n"
    "}\n"

    ".visible .entry concordia_abort(.param .u64 word, .param .u64 value) {\n"
    "  .reg .pred is_triggered;\n"
    "  .reg .b64 pointer, actual, expected;\n"
    "  ld.param.u64 pointer, [word];\n"
    "  ld.param.u64 expected, [value];\n"
    "  ld.volatile.global.u64 actual, [pointer];\n"
    "  setp.eq.u64 is_triggered, actual, expected;\n"
    "  mov.u64 pointer, 16;\n"
    "  @is_triggered st.global.u64 [pointer], pointer;\n"
    "  ret;\n"
    "}\n"

    // Block i copies range i to its offset in `shadow`, or in reverse if `is_restore` is not 0.
    ".visible .entry concordia_gather(.param .u64 shadow, .param .u64 is_restore,\n"
    "                                 .param .align 8 .b8 ranges[3840]) {\n"
    "  .reg .pred reversed, is_aligned, done;\n"
    "  .reg .b16 byte;\n"
    "  .reg .b32 block, thread, stride, index, size, vector_bytes, offset;\n"
    "  .reg .b64 range, variable, copy, source, destination, from, to, flag;\n"
    "  .reg .b64 low_bits, low, high;\n"
    "  mov.u32 block, %ctaid.x;\n"
    "  mov.u64 range, ranges;\n"
    "  mad.wide.u32 range, block, 16, range;\n"
    "  ld.param.u64 variable, [range];\n"
    "  ld.param.u32 size, [range+8];\n"
    "  ld.param.u32 offset, [range+12];\n"
    "  ld.param.u64 copy, [shadow];\n"
    "  mad.wide.u32 copy, offset, 1, copy;\n"
    "  ld.param.u64 flag, [is_restore];\n"
    "  setp.ne.u64 reversed, flag, 0;\n"
    "  selp.b64 source, copy, variable, reversed;\n"
    "  selp.b64 destination, variable, copy, reversed;\n"
    "  mov.u32 thread, %tid.x;\n"
    "  mov.u32 stride, %ntid.x;\n"
    // The first `vector_bytes` are copied 16 at a time. That is none if an address is unaligned.
    "  or.b64 low_bits, source, destination;\n"
    "  and.b64 low_bits, low_bits, 15;\n"
    "  setp.eq.u64 is_aligned, low_bits, 0;\n"
    "  and.b32 vector_bytes, size, 0xfffffff0;\n"
    "  selp.b32 vector_bytes, vector_bytes, 0, is_aligned;\n"
    "  shl.b32 index, thread, 4;\n"
    "next_vector:\n"
    "  setp.ge.u32 done, index, vector_bytes;\n"
    "  @done bra first_byte;\n"
    "  mad.wide.u32 from, index, 1, source;\n"
    "  mad.wide.u32 to, index, 1, destination;\n"
    "  ld.global.v2.u64 {low, high}, [from];\n"
    "  st.global.v2.u64 [to], {low, high};\n"
    "  mad.lo.u32 index, stride, 16, index;\n"
    "  bra next_vector;\n"
    "first_byte:\n"
    "  add.u32 index, vector_bytes, thread;\n"
    "next_byte:\n"
    "  setp.ge.u32 done, index, size;\n"
    "  @done ret;\n"
    "  mad.wide.u32 from, index, 1, source;\n"
    "  mad.wide.u32 to, index, 1, destination;\n"
    "  ld.global.u8 byte, [from];\n"
    "  st.global.u8 [to], byte;\n"
    "  add.u32 index, index, stride;\n"
    "  bra next_byte;\n"
    "}\n";

// Called when the instance starts: a later module load could wait indefinitely for one of the
// program's kernels.
CUresult load_shim_kernels(struct instance *instance) {
  CUmodule module;
  TRY(instance->driver.cuModuleLoadData(&module, ptx));
  TRY(instance->driver.cuModuleGetFunction(&instance->fault_kernel, module, "concordia_fault"));
  TRY(instance->driver.cuModuleGetFunction(&instance->abort_kernel, module, "concordia_abort"));
  return instance->driver.cuModuleGetFunction(&instance->gather_kernel, module, "concordia_gather");
}

CUresult launch_fault(struct instance *instance, CUstream stream) {
  void *parameters[] = {&(uint64_t){16}};
  return instance->driver.cuLaunchKernel(instance->fault_kernel, 1, 1, 1, 1, 1, 1, 0, stream,
                                         parameters, NULL);
}

// The kernel faults only if `trigger_abort_kernels` has been called for `instance`.
CUresult launch_abort_kernel(struct instance *instance) {
  void *parameters[] = {&(void *){&shared_page->aborted_instance}, &instance};
  return instance->driver.cuLaunchKernel(instance->abort_kernel, 1, 1, 1, 1, 1, 1, 0,
                                         instance->abort_stream, parameters, NULL);
}

CUresult create_priority_stream(struct instance *instance, CUstream *stream) {
  int min_priority, max_priority;
  TRY(instance->driver.cuCtxGetStreamPriorityRange(&min_priority, &max_priority));
  return instance->driver.cuStreamCreateWithPriority(stream, CU_STREAM_NON_BLOCKING, max_priority);
}

CUresult launch_gather(struct instance *instance, CUstream stream, CUdeviceptr shadow,
                       bool is_restore, struct copy_range ranges[RANGES_PER_LAUNCH],
                       unsigned count) {
  void *parameters[] = {&shadow, &(uint64_t){is_restore}, ranges};
  return instance->driver.cuLaunchKernel(instance->gather_kernel, count, 1, 1, GATHER_THREADS, 1, 1,
                                         0, stream, parameters, NULL);
}
