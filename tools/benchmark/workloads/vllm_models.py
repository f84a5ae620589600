"""Writes a Qwen3-shaped model with seeded weights, and LoRA adapters for it.

Usage: python -m tools.benchmark.workloads.vllm_models DIRECTORY SHAPE
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

SHAPES = {
    "0.6B": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "tie_word_embeddings": True,
    },
    "8B": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "tie_word_embeddings": False,
    },
}
SHAPES["4-layer"] = SHAPES["0.6B"] | {"num_hidden_layers": 4}
VOCABULARY_SIZE, LORA_RANK, LORA_COUNT = 151936, 16, 3


def write_model(directory: Path, shape: str) -> Qwen3Config:
    config = Qwen3Config(
        vocab_size=VOCABULARY_SIZE,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        eos_token_id=1,
        architectures=["Qwen3ForCausalLM"],
        dtype="bfloat16",
        **SHAPES[shape],
    )
    config.save_pretrained(directory)
    with torch.device("meta"):
        parameters = dict(Qwen3ForCausalLM(config).named_parameters())
    torch.manual_seed(0)
    weights = {}
    for name, parameter in parameters.items():
        weight = torch.ones(parameter.shape, dtype=torch.bfloat16, device="cuda")
        if parameter.dim() == 2:
            weight.normal_(std=0.02)
        elif name == "model.norm.weight":  # wide logits, so that damage changes the tokens
            weight *= 4
        weights[name] = weight.cpu()
    save_file(weights, directory / "model.safetensors")
    vocabulary = {f"t{index}": index for index in range(VOCABULARY_SIZE)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="t1").save_pretrained(directory)
    return config


def write_lora(directory: Path, config: Qwen3Config) -> None:
    directory.mkdir(exist_ok=True)
    weights = {}
    for layer in range(config.num_hidden_layers):
        prefix = f"base_model.model.model.layers.{layer}.self_attn.q_proj"
        shapes = {
            "A": (LORA_RANK, config.hidden_size),
            "B": (config.num_attention_heads * config.head_dim, LORA_RANK),
        }
        for part, shape in shapes.items():
            weights[f"{prefix}.lora_{part}.weight"] = (0.05 * torch.randn(shape)).bfloat16()
    save_file(weights, directory / "adapter_model.safetensors")
    settings = {"r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": ["q_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(settings))


def main() -> None:
    config = write_model(Path(sys.argv[1]), sys.argv[2])
    for index in range(LORA_COUNT):
        write_lora(Path(sys.argv[1], f"lora{index}"), config)


if __name__ == "__main__":
    main()
