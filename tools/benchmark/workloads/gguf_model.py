"""Converts a model from vllm_models.py to GGUF 3, for llama.cpp.

Usage: python -m tools.benchmark.workloads.gguf_model MODEL_DIRECTORY OUTPUT_PATH
"""

import json
import sys
from pathlib import Path
from struct import pack
from typing import Any

import torch
from safetensors.torch import load_file

ALIGNMENT = 32
UINT32, FLOAT32, STRING, ARRAY = 4, 6, 8, 9  # the types of metadata values
TENSOR_TYPES = {torch.float32: 0, torch.bfloat16: 30}
NAME_REPLACEMENTS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.": "attn_",
    "mlp.": "ffn_",
    "_proj": "",
}
CONFIG_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def encode_string(text: str) -> bytes:
    return pack("<Q", len(data := text.encode())) + data


def encode_value(value: str | int | float | list[str]) -> bytes:
    match value:
        case str():
            return pack("<I", STRING) + encode_string(value)
        case int():
            return pack("<II", UINT32, value)
        case float():
            return pack("<If", FLOAT32, value)
    return pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(encode_string, value))


def create_metadata(config: dict[str, Any]) -> dict[str, Any]:
    return {f"qwen3.{key}": config[name] for key, name in CONFIG_KEYS.items()} | {
        "general.architecture": "qwen3",
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [f"▁t{index}" for index in range(config["vocab_size"])],
    }


def write_gguf(model_directory: Path, output_path: Path) -> None:
    metadata = create_metadata(json.loads((model_directory / "config.json").read_text()))
    weights = load_file(model_directory / "model.safetensors")
    header = b"GGUF" + pack("<IQQ", 3, len(weights), len(metadata))
    header += b"".join(encode_string(key) + encode_value(each) for key, each in metadata.items())
    tensors, offset = [], 0
    for name, weight in weights.items():
        for old, new in NAME_REPLACEMENTS.items():
            name = name.replace(old, new)
        tensor = weight.float() if weight.dim() == 1 else weight
        header += encode_string(name) + pack(
            f"<I{tensor.dim()}Q", tensor.dim(), *tensor.shape[::-1]
        )
        header += pack("<IQ", TENSOR_TYPES[tensor.dtype], offset)
        offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        tensors.append(tensor.view(torch.uint8).numpy().data)
    with output_path.open("wb") as output:
        for data in (header, *tensors):
            output.write(data)
            output.write(bytes(-output.tell() % ALIGNMENT))


if __name__ == "__main__":
    write_gguf(Path(sys.argv[1]), Path(sys.argv[2]))
