// Programs that are linked to libcuda. Usage: driver MODE

#include <cuda.h>

#include "steps.cuh"

static std::string image_path;  // this file's kernels, built on their own

// Makes no call to the runtime.
static void run_direct() {
  CUdevice device;
  CUcontext context;
  CUmodule module;
  CUfunction kernel;
  CUdeviceptr words;
  CHECK(cuInit(0));
  CHECK(cuDeviceGet(&device, 0));
  CHECK(cuDevicePrimaryCtxRetain(&context, device));
  CHECK(cuCtxSetCurrent(context));
  CHECK(cuModuleLoad(&module, image_path.c_str()));
  CHECK(cuModuleGetFunction(&kernel, module, "mix"));
  CHECK(cuMemAlloc(&words, BYTES));
  CHECK(cuMemsetD32(words, 0, WORDS));
  serve([&](int) {
    for (unsigned i = 0; i < LAUNCHES; i++) {
      unsigned salt = get_next_salt();
      void *arguments[] = {&words, &salt};
      CHECK(cuLaunchKernel(kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, nullptr, arguments, nullptr));
    }
    std::vector<unsigned> host(WORDS);
    CHECK(cuMemcpyDtoH(host.data(), words, BYTES));
    return compute_digest(host);
  });
}

// The state's block moves between two addresses, and each step maps a scratch block at the other.
static void run_pool() {
  CHECK(cudaSetDevice(0));
  CUmemAllocationProp kind = {};
  kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemAccessDesc access = {kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  size_t size;
  CHECK(cuMemGetAllocationGranularity(&size, &kind, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED));
  auto map = [&](CUdeviceptr address, CUmemGenericAllocationHandle block) {
    CHECK(cuMemMap(address, size, 0, block, 0));
    CHECK(cuMemSetAccess(address, size, &access, 1));
  };

  CUdeviceptr current;
  CUmemGenericAllocationHandle state, scratch;
  CHECK(cuMemAddressReserve(&current, 1ull << 30, 0, 0, 0));
  CUdeviceptr other = current + size;
  CHECK(cuMemCreate(&state, size, &kind, 0));
  map(current, state);
  CHECK(cuMemsetD32(current, 0, WORDS));
  serve([&](int) {
    CHECK(cuMemCreate(&scratch, size, &kind, 0));
    map(other, scratch);
    CHECK(cuMemRelease(scratch));
    CHECK(cuMemcpyDtoD(other, current, BYTES));
    for (unsigned i = 0; i < LAUNCHES / 2; i++) launch_mix((unsigned *)other);
    CHECK(cuMemcpyDtoD(current, other, BYTES));
    CHECK(cuCtxSynchronize());
    CHECK(cuMemUnmap(other, size));
    CHECK(cuMemUnmap(current, size));
    std::swap(current, other);
    map(current, state);
    for (unsigned i = 0; i < LAUNCHES / 2; i++) launch_mix((unsigned *)current);
    return download_digest((unsigned *)current);
  });
}

constexpr unsigned SIDE = 512, TILE = 16;
static_assert(SIDE * SIDE == WORDS && TILE * TILE == THREADS);

// Each block has the copy engine fetch one tile of the square, and stores it as a row.
__global__ void untile(const __grid_constant__ CUtensorMap square, unsigned *rows) {
  __shared__ alignas(128) unsigned tile[THREADS];
  __shared__ uint64_t arrival;
  unsigned barrier = __cvta_generic_to_shared(&arrival), target = __cvta_generic_to_shared(tile);
  if (threadIdx.x == 0) {
    unsigned x = blockIdx.x * TILE % SIDE, y = blockIdx.x * TILE / SIDE * TILE;
    asm volatile(
        "mbarrier.init.shared::cta.b64 [%0], 1;\n"
        "fence.proxy.async.shared::cta;\n"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;\n"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%2], [%3, {%4, %5}], [%0];"
        :
        : "r"(barrier), "n"(sizeof tile), "r"(target), "l"(&square), "r"(x), "r"(y)
        : "memory");
  }
  __syncthreads();
  long long deadline = clock64() + 10'000'000'000;  // about 5 s
  for (unsigned arrived = 0; !arrived;) {
    if (clock64() > deadline) __trap();
    asm volatile(
        "{ .reg .pred done;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%1], 0;\n"
        "selp.u32 %0, 1, 0, done; }"
        : "=r"(arrived)
        : "r"(barrier)
        : "memory");
  }
  rows[get_thread_index()] = tile[threadIdx.x];
}

static void run_tensor_map() {
  unsigned *words = allocate_words(), *rows = allocate_words();
  CUtensorMap square;
  cuuint64_t sides[] = {SIDE, SIDE}, pitch[] = {SIDE * sizeof *words};
  cuuint32_t box[] = {TILE, TILE}, strides[] = {1, 1};
  CHECK(cuTensorMapEncodeTiled(&square, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, words, sides, pitch, box,
                               strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_NONE,
                               CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  serve_repeating(LAUNCHES, words, 0, [&] {
    untile<<<BLOCKS, THREADS>>>(square, rows);
    launch_mix(rows);
    CHECK(cudaMemcpyAsync(words, rows, BYTES, cudaMemcpyDeviceToDevice));
  });
}

int main(int argc, char **argv) {
  image_path = std::string(argv[0]) + ".fatbin";
  return run_mode(argc, argv,
                  {{"direct", run_direct}, {"pool", run_pool}, {"tensor-map", run_tensor_map}});
}
