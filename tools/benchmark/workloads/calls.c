// For each line on stdin, prints the nanoseconds that a forwarded call and a launch take.

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { QUERIES = 20000, LAUNCHES = 400 };  // few enough never to fill the driver's queue

static const char PTX[] =
    ".version 7.0\n.target sm_80\n.address_size 64\n"
    ".visible .entry nothing(.param .u64 a, .param .u64 b, .param .u64 c, .param .u64 d) { ret; }";

static void check(CUresult result) {
  if (result) fprintf(stderr, "CUDA error %d\n", result), exit(1);
}

static double get_time_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(void) {
  CUcontext context;
  CUmodule module;
  CUfunction kernel;
  CUdeviceptr memory;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, 0));
  check(cuCtxSetCurrent(context));
  check(cuModuleLoadData(&module, PTX));
  check(cuModuleGetFunction(&kernel, module, "nothing"));
  check(cuMemAlloc(&memory, 1));
  void *parameters[] = {&memory, &memory, &memory, &memory};
  for (char line[256]; fgets(line, sizeof line, stdin); fflush(stdout)) {
    double start_ns = get_time_ns();
    for (int i = 0; i < QUERIES; i++) check(cuCtxGetCurrent(&context));
    double queried_ns = get_time_ns();
    for (int i = 0; i < LAUNCHES; i++)
      check(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, parameters, NULL));
    double launched_ns = get_time_ns();
    check(cuCtxSynchronize());
    printf("{\"call\": %f, \"launch\": %f}\n", (queried_ns - start_ns) / QUERIES,
           (launched_ns - queried_ns) / LAUNCHES);
  }
}
