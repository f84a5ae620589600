// Programs that use only the runtime API. Usage: runtime MODE

#include <cooperative_groups.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <set>
#include <thread>

#include "steps.cuh"

namespace cg = cooperative_groups;

static cudaStream_t create_stream() {
  cudaStream_t stream;
  CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static void run_plain() {
  unsigned *words = allocate_words();
  serve_repeating(LAUNCHES, words, 0, [&] { launch_mix(words); });
}

static void run_threads() {
  std::vector<unsigned *> buffers = {allocate_words(), allocate_words(), allocate_words()};
  serve([&](int) {
    std::vector<std::thread> running;
    for (unsigned *words : buffers)
      running.emplace_back([words, salt = get_next_salt()] {
        for (unsigned i = 0; i < LAUNCHES / 3; i++) mix<<<BLOCKS, THREADS>>>(words, salt);
        CHECK(cudaGetLastError());
        CHECK(cudaStreamSynchronize(0));
      });
    for (std::thread &each : running) each.join();
    uint64_t digest = 0;
    for (unsigned *words : buffers) digest = fold(digest, download_digest(words));
    return digest;
  });
}

constexpr unsigned NODES = 8;

static void run_graph_update() {
  unsigned *words = allocate_words();
  cudaStream_t stream = create_stream();
  cudaGraphExec_t executable = nullptr;
  serve_repeating(LAUNCHES / NODES, words, stream, [&] {
    cudaGraph_t graph;
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    for (unsigned i = 0; i < NODES; i++) launch_mix(words, stream);
    CHECK(cudaStreamEndCapture(stream, &graph));
    cudaGraphExecUpdateResultInfo result;
    CHECK(executable ? cudaGraphExecUpdate(executable, graph, &result)
                     : cudaGraphInstantiate(&executable, graph, 0));
    CHECK(cudaGraphDestroy(graph));
    CHECK(cudaGraphLaunch(executable, stream));
  });
}

static void run_graph_nodes() {
  unsigned *words = allocate_words(), salt = 0;
  cudaStream_t stream = create_stream();
  void *arguments[] = {&words, &salt};
  cudaKernelNodeParams kernel = {(void *)mix, BLOCKS, THREADS, 0, arguments, nullptr};
  cudaGraph_t graph;
  cudaGraphNode_t nodes[NODES];
  cudaGraphExec_t executable;
  CHECK(cudaGraphCreate(&graph, 0));
  for (unsigned i = 0; i < NODES; i++)
    CHECK(cudaGraphAddKernelNode(&nodes[i], graph, i ? &nodes[i - 1] : nullptr, i > 0, &kernel));
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  serve_repeating(LAUNCHES / NODES, words, stream, [&] {
    salt = get_next_salt();
    CHECK(cudaGraphExecKernelNodeSetParams(executable, nodes[salt % NODES], &kernel));
    CHECK(cudaGraphLaunch(executable, stream));
  });
}

__global__ void rotate_grid(unsigned *words) {
  unsigned word = words[(get_thread_index() + THREADS) % (gridDim.x * THREADS)];
  cg::this_grid().sync();
  words[get_thread_index()] = word;
}

__global__ void rotate_cluster(unsigned *words) {
  __shared__ unsigned local[THREADS];
  cg::cluster_group cluster = cg::this_cluster();
  local[threadIdx.x] = words[get_thread_index()];
  cluster.sync();
  unsigned *remote =
      cluster.map_shared_rank(local, (cluster.block_rank() + 1) % cluster.num_blocks());
  words[get_thread_index()] = remote[threadIdx.x];
  cluster.sync();
}

static void run_launches() {
  unsigned *words = allocate_words();
  void *arguments[] = {&words};
  cudaLaunchAttribute cluster = {};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {4, 1, 1};
  cudaLaunchConfig_t config = {BLOCKS, THREADS, 0, 0, &cluster, 1};
  serve_repeating(LAUNCHES, words, 0, [&] {
    launch_mix(words);
    CHECK(cudaLaunchCooperativeKernel((void *)rotate_grid, 64, THREADS, arguments));
    CHECK(cudaLaunchKernelEx(&config, rotate_cluster, words));
  });
}

// Copies a 3D region through pitched memory, and a 2D one through the host, to other offsets.
static void run_copies() {
  constexpr size_t ROW = 256, ROWS = 64, WIDTH = 100, HEIGHT = 16;
  unsigned *words = allocate_words();
  cudaMemcpy3DParms out = {};
  out.srcPtr = make_cudaPitchedPtr(words, ROW, ROW, ROWS);
  out.extent = make_cudaExtent(WIDTH, HEIGHT, 8);
  out.kind = cudaMemcpyDeviceToDevice;
  CHECK(cudaMalloc3D(&out.dstPtr, out.extent));
  cudaMemcpy3DParms back = out;
  std::swap(back.srcPtr, back.dstPtr);
  back.dstPos = make_cudaPos(32, 5, 20);
  char host[HEIGHT][WIDTH];
  serve_repeating(LAUNCHES / 4, words, 0, [&] {
    CHECK(cudaMemcpy3DAsync(&out));
    for (int i = 0; i < 4; i++) launch_mix(words);
    CHECK(cudaMemcpy3DAsync(&back));
    CHECK(cudaMemcpy2D(host, WIDTH, words, ROW, WIDTH, HEIGHT, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpy2D(words + WORDS / 2, ROW, host, WIDTH, WIDTH, HEIGHT, cudaMemcpyHostToDevice));
  });
}

__device__ unsigned totals[THREADS] = {1, 2, 3};
__constant__ unsigned addend = 7;

__global__ void use_variables(unsigned *words) {
  words[threadIdx.x] += totals[threadIdx.x] += words[threadIdx.x] + addend;
}

static void run_variables() {
  unsigned *words = allocate_words();
  serve([&](int) {
    for (unsigned i = 0; i < LAUNCHES; i++) {
      unsigned salt = get_next_salt();
      if (i % 32 == 31) CHECK(cudaMemcpyToSymbol(addend, &salt, sizeof salt));
      use_variables<<<1, THREADS>>>(words);
      launch_mix(words);
    }
    std::vector<unsigned> host(THREADS);
    CHECK(cudaMemcpyFromSymbol(host.data(), totals, sizeof totals));
    return fold(download_digest(words), compute_digest(host));
  });
}

static void run_callbacks() {
  static std::atomic<uint64_t> functions, stream_callbacks, errors;
  unsigned *words = allocate_words();
  cudaStream_t stream = create_stream();
  cudaHostFn_t function = [](void *) { functions++; };
  cudaStreamCallback_t callback = [](cudaStream_t, cudaError_t error, void *) {
    stream_callbacks++;
    errors += error != cudaSuccess;
  };
  serve([&](int) {
    for (unsigned i = 0; i < LAUNCHES; i++) {
      launch_mix(words, stream);
      if (i % 8 == 0) CHECK(cudaLaunchHostFunc(stream, function, nullptr));
      if (i % 8 == 4) CHECK(cudaStreamAddCallback(stream, callback, nullptr, 0));
    }
    uint64_t digest = download_digest(words, stream);
    return fold(fold(fold(digest, functions), stream_callbacks), errors);
  });
}

__global__ void exchange(unsigned *words, const unsigned *in, unsigned *out) {
  out[threadIdx.x] = words[threadIdx.x] += in[threadIdx.x];
}

static void run_pinned() {
  unsigned *words = allocate_words(), *in, *out;
  CHECK(cudaMallocHost(&in, THREADS * sizeof *in));
  CHECK(cudaMallocHost(&out, THREADS * sizeof *out));
  for (unsigned i = 0; i < THREADS; i++) out[i] = i;
  serve_repeating(LAUNCHES / 4, words, 0, [&] {
    for (unsigned i = 0; i < THREADS; i++) in[i] = out[THREADS - 1 - i];
    exchange<<<1, THREADS>>>(words, in, out);
    for (int i = 0; i < 4; i++) launch_mix(words);
    CHECK(cudaStreamSynchronize(0));
  });
}

static void run_stream_ordered() {
  cudaStream_t stream = create_stream();
  unsigned *words;
  CHECK(cudaMallocAsync(&words, BYTES, stream));
  CHECK(cudaMemsetAsync(words, 0, BYTES, stream));
  serve([&](int) {
    for (unsigned i = 0; i < LAUNCHES; i++) {
      unsigned *next;
      CHECK(cudaMallocAsync(&next, BYTES * (1 + i % 3), stream));
      CHECK(cudaMemcpyAsync(next, words, BYTES, cudaMemcpyDeviceToDevice, stream));
      CHECK(cudaFreeAsync(words, stream));
      launch_mix(words = next, stream);
    }
    return download_digest(words, stream);
  });
}

static void run_managed() {
  unsigned *words;
  CHECK(cudaMallocManaged(&words, BYTES));
  std::fill_n(words, WORDS, 0);
  serve([&](int) {
    words[0]++;
    for (unsigned i = 0; i < LAUNCHES; i++) launch_mix(words);
    CHECK(cudaDeviceSynchronize());
    return compute_digest({words, words + WORDS});
  });
}

// The second process: mixes the owner's words each time that it is sent their handle.
static void import_words(int owner) {
  unsigned *words = nullptr;
  for (cudaIpcMemHandle_t handle; read(owner, &handle, sizeof handle) > 0;) {
    if (!words)
      CHECK(cudaIpcOpenMemHandle((void **)&words, handle, cudaIpcMemLazyEnablePeerAccess));
    launch_mix(words);
    CHECK(cudaDeviceSynchronize());
    CHECK(write(owner, "", 1) != 1);
  }
  if (words) CHECK(cudaIpcCloseMemHandle(words));
}

static void export_words(int first_round) {
  int ends[2], status;
  CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
  bool owner = fork();  // before CUDA starts, or the child could not use it
  close(ends[owner]);
  int other = ends[!owner];
  if (!owner) return import_words(other);
  unsigned *words = allocate_words();
  serve([&](int round) {
    for (unsigned i = 0; i < LAUNCHES; i++) launch_mix(words);
    if (round >= first_round) {
      cudaIpcMemHandle_t handle;
      char done;
      CHECK(cudaDeviceSynchronize());
      CHECK(cudaIpcGetMemHandle(&handle, words));
      CHECK(write(other, &handle, sizeof handle) < 0 || read(other, &done, 1) != 1);
    }
    return download_digest(words);
  });
  close(other);
  CHECK(wait(&status) < 0 || status);
}

__global__ void sum_words(const unsigned *words, float *sum) {
  atomicAdd(sum, (int)words[get_thread_index()] * 1e-6f);
}

// Each sum depends on the order of its additions, and the host reads it as soon as it is made. The
// reply is the number of downloaded sums that differ from those now on the GPU.
static void run_atomics() {
  unsigned *words = allocate_words(), *sums = allocate_words();
  std::vector<unsigned> downloaded;
  launch_mix(words);
  serve([&](int) {
    for (unsigned i = 0; i < LAUNCHES / 2 && downloaded.size() < WORDS; i++) {
      unsigned *sum = sums + downloaded.size();
      sum_words<<<BLOCKS, THREADS>>>(words, (float *)sum);
      CHECK(cudaGetLastError());
      CHECK(cudaMemcpy(&downloaded.emplace_back(), sum, sizeof *sum, cudaMemcpyDeviceToHost));
    }
    std::vector<unsigned> current(downloaded.size());
    CHECK(cudaMemcpy(current.data(), sums, current.size() * sizeof *sums, cudaMemcpyDeviceToHost));
    size_t distinct = std::set<unsigned>(downloaded.begin(), downloaded.end()).size(), changed = 0;
    fprintf(stderr, "%zu sums of the same numbers, %zu distinct\n", downloaded.size(), distinct);
    CHECK(distinct == 1);  // or there would be nothing to test
    for (size_t i = 0; i < downloaded.size(); i++) changed += current[i] != downloaded[i];
    return changed;
  });
}

int main(int argc, char **argv) {
  return run_mode(argc, argv,
                  {
                      {"plain", run_plain},
                      {"threads", run_threads},
                      {"graph-update", run_graph_update},
                      {"graph-nodes", run_graph_nodes},
                      {"launches", run_launches},
                      {"copies", run_copies},
                      {"variables", run_variables},
                      {"callbacks", run_callbacks},
                      {"pinned", run_pinned},
                      {"stream-ordered", run_stream_ordered},
                      {"managed", run_managed},
                      {"ipc", [] { export_words(0); }},
                      {"ipc-late", [] { export_words(3); }},
                      {"atomics", run_atomics},
                  });
}
