"""Derives the connector's options, requirements and KV identity from vLLM's configuration."""

from dataclasses import dataclass, fields
from typing import Any, Self

from concordia.integrations.engines import compute_files_digest
from concordia.record_cache.archive import compute_digest

# With any other load format, such as "dummy", the weights need not come from the model's files.
_FILE_LOAD_FORMATS = {"auto", "hf", "safetensors", "pt"}


@dataclass(frozen=True)
class Options:
    state_dir: str | None = None
    budget: int | str | None = None
    chunk_tokens: int = 256
    revision: str = ""

    def __post_init__(self) -> None:
        if type(self.chunk_tokens) is not int or self.chunk_tokens < 1:
            raise ValueError(f"chunk_tokens is {self.chunk_tokens!r}, not a positive integer")

    @classmethod
    def from_config(cls, config: Any) -> Self:
        options = config.kv_transfer_config.kv_connector_extra_config
        known_names = [field.name for field in fields(cls)]
        if unknown_names := sorted(set(options).difference(known_names)):
            raise ValueError(
                f"Concordia's connector has the options {known_names}, and not {unknown_names}"
            )
        return cls(**options)

    def count_blocks_per_chunk(self, block_tokens: int) -> int:
        return -(-self.chunk_tokens // block_tokens)


def require_support(config: Any, cache: Any) -> None:
    """Rejects settings that could load another request's KV, or fail a request on a lost record."""
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    requirements = {
        '"kv_role": "kv_both"': transfer.kv_role == "kv_both",
        '"kv_load_failure_policy": "recompute"': transfer.kv_load_failure_policy == "recompute",
        "a sha256 --prefix-caching-hash-algo": (
            config.cache_config.prefix_caching_hash_algo.startswith("sha256")
        ),
        "a model that allows prefix caching": config.model_config.is_prefix_caching_supported,
        "one KV cache group, with an entry for each token": (
            len(cache.kv_cache_groups) == 1
            and all(_count_tokens_per_entry(spec) == 1 for spec in get_layer_specs(cache))
        ),
        "no speculative decoding": config.speculative_config is None,
        "no context parallelism": (
            parallel.decode_context_parallel_size == parallel.prefill_context_parallel_size == 1
        ),
        "no weight transfer": config.weight_transfer_config is None,
    }
    if unmet := [requirement for requirement, is_met in requirements.items() if not is_met]:
        raise ValueError(f"Concordia's connector needs {'; '.join(unmet)}")


def _count_tokens_per_entry(spec: Any) -> int:
    """vLLM 0.26 has only `compress_ratio`, and only in the specs that can compress."""
    return int(getattr(spec, "tokens_per_state", getattr(spec, "compress_ratio", 1)))


def get_layer_specs(cache: Any) -> list[Any]:
    """Returns the first group's layer specs: one per layer in vLLM 0.36, usually one before."""
    group = cache.kv_cache_groups[0]
    group_spec = getattr(group, "kv_cache_spec", group)
    return list(getattr(group_spec, "kv_cache_specs", {"": group_spec}).values())


def compute_identity(
    config: Any, cache: Any, layers: list[str], revision: str, parameter_digest: str | None
) -> dict[str, Any]:
    """Returns everything that the KV of given tokens depends on, except vLLM's release and rank."""
    model, parallel = config.model_config, config.parallel_config
    files_digest = compute_files_digest(model.model_weights or model.model)
    # A hub's revision is a str that also carries its commit.
    commit = (
        None if files_digest or model.model_weights else getattr(model.revision, "resolved", None)
    )
    weights, load_format = files_digest or commit, str(config.load_config.load_format)
    is_from_files = load_format in _FILE_LOAD_FORMATS
    if not (revision or (weights and (is_from_files or parameter_digest))):
        raise ValueError(
            f"Concordia cannot tell which weights {model.model!r} has: give its connector the "
            "option revision, and change it whenever they change"
        )
    is_content_addressed = commit and is_from_files
    attention = config.compilation_config.static_forward_context
    backends = [(name, attention[name].get_attn_backend().get_name()) for name in layers]
    return {
        "engine": "vllm",
        "model": model.model,
        "weights": weights,
        "revision": revision,
        "load_format": load_format,
        "config": compute_digest(model.hf_config.to_json_string(use_diff=False)).hex(),
        "dtypes": [str(model.dtype), config.cache_config.cache_dtype],
        "quantization": [model.quantization, repr(model.quantization_config)],
        "max_model_len": model.max_model_len,  # some rotary embeddings are scaled by it
        "layers": compute_digest([backends, [repr(spec) for spec in get_layer_specs(cache)]]).hex(),
        "parallel": [parallel.tensor_parallel_size, parallel.pipeline_parallel_size],
        "replica": parallel.data_parallel_index,
    } | ({} if is_content_addressed else {"parameters": parameter_digest})
