// What the CUDA C++ programs share. The protocol is described in steps.py.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <vector>

#define CHECK(call)                                        \
  do {                                                     \
    if (int error = (call)) {                              \
      fprintf(stderr, "error %d from %s\n", error, #call); \
      exit(1);                                             \
    }                                                      \
  } while (0)

constexpr unsigned THREADS = 256, BLOCKS = 1024, WORDS = THREADS * BLOCKS, LAUNCHES = 128;
constexpr size_t BYTES = WORDS * sizeof(unsigned);

inline __device__ unsigned get_thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Bijective, so a lost or repeated launch changes all later digests. The loop only takes time.
extern "C" __global__ void mix(unsigned *words, unsigned salt) {
  unsigned index = get_thread_index(), word = words[index];
  for (int i = 0; i < 16000; i++) word = (word ^ word >> 15) * 0x2c1b3c6d + salt;
  words[index] = word + index;
}

inline unsigned get_next_salt() {
  static unsigned salt;
  return ++salt;
}

inline uint64_t fold(uint64_t digest, uint64_t value) { return (digest ^ value) * 0x100000001b3; }

inline uint64_t compute_digest(const std::vector<unsigned> &words) {
  uint64_t digest = 0;
  for (unsigned word : words) digest = fold(digest, word);
  return digest;
}

inline unsigned *allocate_words() {
  unsigned *words;
  CHECK(cudaMalloc(&words, BYTES));
  CHECK(cudaMemset(words, 0, BYTES));
  CHECK(cudaDeviceSynchronize());
  return words;
}

inline void launch_mix(unsigned *words, cudaStream_t stream = 0) {
  mix<<<BLOCKS, THREADS, 0, stream>>>(words, get_next_salt());
  CHECK(cudaGetLastError());
}

inline uint64_t download_digest(const unsigned *words, cudaStream_t stream = 0) {
  std::vector<unsigned> host(WORDS);
  CHECK(cudaMemcpyAsync(host.data(), words, BYTES, cudaMemcpyDefault, stream));
  CHECK(cudaStreamSynchronize(stream));
  return compute_digest(host);
}

inline void serve(const std::function<uint64_t(int)> &step) {
  for (int round; scanf("%d", &round) == 1; fflush(stdout)) printf("%016lx\n", step(round));
}

// Each step is `times` rounds of `work`, and the digest of `words`.
inline void serve_repeating(unsigned times, const unsigned *words, cudaStream_t stream,
                            const std::function<void()> &work) {
  serve([&](int) {
    for (unsigned i = 0; i < times; i++) work();
    return download_digest(words, stream);
  });
}

inline int run_mode(int argc, char **argv, const std::map<std::string, void (*)()> &modes) {
  if (argc != 2 || !modes.count(argv[1])) return fprintf(stderr, "usage: %s MODE\n", argv[0]), 2;
  modes.at(argv[1])();
  return 0;
}
