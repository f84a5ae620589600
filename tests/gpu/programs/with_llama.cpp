// Generates with llama.cpp from the model that is its argument. The protocol is described in
// steps.py. What it carries from step to step is the KV cache.

#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string_view>
#include <vector>

// A prompt this long goes through cuBLAS and the VMM pool, and single tokens through a graph.
constexpr int PROMPT = 48, REPLY = 112, CONTEXT = 2048;

static void require(bool holds, const char *complaint) {
  if (!holds) fprintf(stderr, "%s\n", complaint), exit(1);
}

int main(int argc, char **argv) {
  require(argc == 2, "the one argument is a GGUF model");
  llama_backend_init();
  llama_model_params placement = llama_model_default_params();
  placement.n_gpu_layers = 999;
  llama_model *model = llama_model_load_from_file(argv[1], placement);
  require(model, "llama.cpp cannot load the model");
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = CONTEXT;
  settings.n_threads = settings.n_threads_batch = 1;  // many share the cores
  llama_context *context = llama_init_from_model(model, settings);
  require(context, "llama.cpp cannot make a context");
  llama_memory_t cache = llama_get_memory(context);
  int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

  std::minstd_rand random;
  size_t digest = 0;
  for (int round; scanf("%d", &round) == 1; fflush(stdout)) {
    if (llama_memory_seq_pos_max(cache, 0) + PROMPT + REPLY >= CONTEXT)
      llama_memory_clear(cache, true);
    std::vector<llama_token> tokens(PROMPT);
    for (llama_token &token : tokens) token = random() % vocabulary;
    for (int i = 0; i < REPLY; i++) {
      require(!llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size())),
              "llama.cpp cannot decode");
      const float *logits = llama_get_logits_ith(context, -1);
      std::string_view bytes(reinterpret_cast<const char *>(logits), vocabulary * sizeof *logits);
      digest = digest * 31 + std::hash<std::string_view>{}(bytes);
      tokens = {llama_token(std::max_element(logits, logits + vocabulary) - logits)};
    }
    printf("%016zx\n", digest);
  }
  llama_free(context);
  llama_model_free(model);
}
