"""Which configurations of vLLM step retry supports."""

from itertools import chain
from typing import Any

import torch
from concordia_retry.errors import UnsupportedError

from .versions import (
    get_kv_cache_specs,
    get_version_features,
    uses_sequence_parallelism,
    uses_v1_runner,
)

_KV_SPECS = ("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec")
# These keep no tensor from one step to the next, other than buffers that each step rewrites.
_ATTENTION_BACKENDS = ("FLASH_ATTN", "TRITON_ATTN")
_SCHEDULERS = ("Scheduler", "AsyncScheduler")


def uses_worker_processes(config: Any) -> bool:
    return bool(config.parallel_config.distributed_executor_backend == "mp")


def _get_worker_features(config: Any) -> dict[str, object]:
    parallel = config.parallel_config
    return {
        "workers without a CUDA device": config.device_config.device_type != "cuda",
        "pipeline or context parallelism": parallel.world_size != parallel.tensor_parallel_size
        or parallel.decode_context_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "sequence parallelism": uses_sequence_parallelism(config),
        "MiniMax's norm, which maps its peers' memory": any(
            "MiniMaxM2" in name for name in config.model_config.architectures
        ),
        "microbatches": parallel.use_ubatching,
    }


def check_config(config: Any) -> None:
    """Raises UnsupportedError for a feature with state that a retry would not rebuild."""
    model, parallel, offload = config.model_config, config.parallel_config, config.offload_config
    features = {
        "data parallelism": parallel.data_parallel_size > 1,
        f"the {parallel.distributed_executor_backend} executor": (
            parallel.distributed_executor_backend not in ("uni", "mp")
        ),
        **(_get_worker_features(config) if uses_worker_processes(config) else {}),
        "a pooling model": model.runner_type != "generate",
        "a multimodal model": model.is_multimodal_model,
        "a hybrid, attention-free or diffusion model": (
            model.is_hybrid or model.is_attention_free or model.is_diffusion
        ),
        "speculative decoding": config.speculative_config,
        "a KV or encoder connector": config.kv_transfer_config or config.ec_transfer_config,
        "weights in host memory": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "prompt embeddings": model.enable_prompt_embeds,
        "custom logits processors": model.logits_processors,
        "a custom scheduler": config.scheduler_config.get_scheduler_cls().__name__
        not in _SCHEDULERS,
        "PyTorch's cudaMallocAsync allocator": torch.cuda.get_allocator_backend() != "native",
        "the V1 model runner (try VLLM_USE_V2_MODEL_RUNNER=1)": uses_v1_runner(config),
        **get_version_features(config),
    }
    for feature, is_used in features.items():
        if is_used:
            raise UnsupportedError(f"the vLLM adapter does not support {feature}")


def check_parity_config(config: Any, kv_cache_config: Any) -> None:
    """A request finds its rebuilt blocks in the prefix cache, and needs all of them."""
    if not config.cache_config.enable_prefix_caching:
        raise UnsupportedError("it needs prefix caching")
    if len(kv_cache_config.kv_cache_groups) != 1 or config.model_config.get_sliding_window():
        raise UnsupportedError("it needs full attention in every layer")


def check_attention_backends(runner: Any) -> None:
    for group in chain(*runner.attn_groups):
        if (name := group.backend.get_name()) not in _ATTENTION_BACKENDS:
            raise UnsupportedError(
                f"the vLLM adapter does not support the attention back end {name} "
                f"(try --attention-backend {' or '.join(_ATTENTION_BACKENDS)})"
            )


def get_page_shape(kv_cache_config: Any) -> tuple[int, int]:
    """The tokens and bytes in one block of one layer, which all KV cache groups must share."""
    specs = get_kv_cache_specs(kv_cache_config)
    for spec in specs:
        if type(spec).__name__ not in _KV_SPECS:
            raise UnsupportedError(f"the vLLM adapter does not support {type(spec).__name__}")
    shapes = {(spec.block_size, spec.page_size_bytes) for spec in specs}
    if len(shapes) != 1:
        raise UnsupportedError(f"the KV cache groups have {len(shapes)} page shapes, not one")
    return shapes.pop()
