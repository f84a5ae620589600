"""A real engine core over a small model, whose GPU memory is on the host."""

import json
import os
from collections import defaultdict
from itertools import count
from random import Random

import pytest
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from .engine import CLOCK, FakeGrammar
from .model import VOCABULARY_SIZE

# LoRA's kernels need 16 bits, whose rounding on some CPUs could change a recomputed token.
HAS_LORA = "RUNNER_HAS_LORA" in os.environ
SEED_COUNT = int(os.environ.get("RUNNER_SEED_COUNT", "1"))
HIDDEN_SIZE, LORA_RANK, MAX_BATCH_REQUESTS = 64, 8, 6
SAMPLING = {
    "greedy": {"temperature": 0, "logprobs": 1},
    "seeded": {"top_k": 50, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"frequency_penalty": 2, "repetition_penalty": 2, "logit_bias": {7: 6}},
    "structured": {"structured_outputs": StructuredOutputsParams(regex=".*")},
    "prompt_logprobs": {"prompt_logprobs": 0},
    "lora": {"temperature": 0},
}


def write_model(directory, **options):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=HIDDEN_SIZE,
        intermediate_size=HIDDEN_SIZE,
        initializer_range=0.2,
        **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1} | options,
    )
    LlamaForCausalLM(config).save_pretrained(directory)
    prefix, shape = "base_model.model.model.layers.0.self_attn.q_proj", (LORA_RANK, HIDDEN_SIZE)
    weights = {f"{prefix}.lora_A.weight": torch.randn(shape)}
    weights[f"{prefix}.lora_B.weight"] = torch.randn(shape[::-1])
    (directory / "lora").mkdir()
    save_file(weights, directory / "lora/adapter_model.safetensors")
    settings = {"r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": ["q_proj"]}
    (directory / "lora/adapter_config.json").write_text(json.dumps(settings))


class Server:
    def __init__(self, directory, gpu, max_model_len=64, **options):
        self.gpu, self._round_numbers = gpu, count()
        self._lora_request = LoRARequest("lora", 1, str(directory / "lora"))
        arguments = EngineArgs(
            model=str(directory),
            skip_tokenizer_init=True,
            dtype="float16" if HAS_LORA else "float32",
            enforce_eager=True,
            enable_lora=HAS_LORA,
            max_lora_rank=LORA_RANK,
            max_model_len=max_model_len,
            max_num_seqs=MAX_BATCH_REQUESTS,
            max_num_batched_tokens=32,
            kv_cache_memory_bytes=1 << 17,
            attention_backend="TRITON_ATTN",
            compilation_config={"custom_ops": ["none"]},
            kernel_config={
                "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}
            },
            **options,
        )
        config = arguments.create_engine_config()
        self.core = EngineCore(config, Executor.get_class(config), False)
        bitmask = torch.zeros(MAX_BATCH_REQUESTS, VOCABULARY_SIZE // 32, dtype=torch.int32)
        self.core.structured_output_manager._grammar_bitmask = bitmask

    def serve_requests(self, is_seeded=True):
        """Returns the tokens and the prompt log-probabilities of each kind of request."""
        salt, tokens, logprobs = (
            str(next(self._round_numbers)),
            defaultdict(list),
            defaultdict(list),
        )
        for index, (name, sampling) in enumerate(SAMPLING.items()):
            request = Request(
                f"{name}-{salt}",
                Random(index).choices(range(VOCABULARY_SIZE), k=5 + 4 * index),
                SamplingParams(max_tokens=5, seed=index if is_seeded else None, **sampling),
                None,
                cache_salt=salt,
                lora_request=self._lora_request if HAS_LORA and name == "lora" else None,
                block_hasher=self.core.request_block_hasher,
            )
            if name == "structured":
                request.structured_output_request.grammar = FakeGrammar()
            self.core.add_request(request)
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            CLOCK.seconds += 0.1
            outputs, _ = self.core.step_fn()
            for output in (each for client in (outputs or {}).values() for each in client.outputs):
                name = output.request_id.partition("-")[0]
                tokens[name] += output.new_token_ids
                if values := output.new_prompt_logprobs_tensors:
                    logprobs[name] += values.logprobs.flatten().tolist()
        return tokens, logprobs

    def assert_same_outputs(self):
        tokens, logprobs = self.serve_requests()
        assert tokens == self.expected_tokens
        assert logprobs == {
            name: pytest.approx(values, abs=0.05) for name, values in self.expected_logprobs.items()
        }
