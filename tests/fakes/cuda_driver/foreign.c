// A kernel whose code is in another library, as NCCL's are.
#include "foreign.h"

static CUresult foreign(const void *packed) {
  const ForeignLaunch *launch = packed;
  return launch->run(launch->arguments, fake_memory);
}

__attribute__((constructor)) static void add_foreign_kernel(void) {
  static const FakeKernel kernel = {"ncclDevKernel_fake", {sizeof(ForeignLaunch)}, foreign};
  fake_add_kernel(&kernel);
}
