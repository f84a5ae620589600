"""Which releases, options, models and requests of SGLang step retry supports.

SGLang has some 600 options, so each list names what is known to keep no GPU state that a retry
would not rebuild. All else is unsupported.
"""

# mypy: disable-error-code="import-not-found"

from typing import Any

import torch
from concordia_retry.errors import UnsupportedError

SUPPORTED_VERSION = "1.0"

# Besides the options of SGLang's groups `Serving` and `Observability`, which concern the host.
_OPTIONS = """
    model_path revision download_dir trust_remote_code load_format model_loader_extra_config
    weight_loader_disable_mmap weight_loader_prefetch_checkpoints weight_loader_prefetch_num_threads
    weight_loader_drop_cache_after_load model_checksum json_model_override_args context_length
    dtype quantization quantization_param_path kv_cache_dtype enable_fp32_lm_head enable_tf32_matmul
    device base_gpu_id gpu_id_step nccl_port dist_timeout numa_node random_seed
    watchdog_timeout soft_watchdog_timeout sleep_on_idle gc_threshold custom_sigquit_handler
    mem_fraction_static max_total_tokens page_size disable_radix_cache radix_eviction_policy
    max_running_requests max_queued_requests chunked_prefill_size max_prefill_tokens
    prefill_max_requests schedule_policy schedule_conservativeness retraction_policy
    attention_backend triton_attention_num_kv_splits triton_attention_split_tile_size
    sampling_backend grammar_backend enable_deterministic_inference disable_custom_all_reduce
    disable_prefill_cuda_graph disable_decode_cuda_graph
    disable_cuda_graph_padding cuda_graph_max_bs_decode cuda_graph_max_bs_prefill
    cuda_graph_bs_decode cuda_graph_bs_prefill cuda_graph_backend_decode cuda_graph_backend_prefill
""".split()  # noqa: SIM905
_EXCLUDED_OPTIONS = (  # of those two groups
    "checkpoint_prepare_on_startup",
    "debug_tensor_dump_output_folder",
    "enable_streaming_session",
    "forward_hooks",
    "kv_canary",
    "msprobe_dump_config",
)
_UNSUPPORTED_VARIABLES = (
    "SGLANG_ENABLE_CUDA_GRAPH_DEDUP",
    "SGLANG_ENABLE_GRAPH_POOL_BORROW",
    "SGLANG_ENABLE_METADATA_GLUE_GRAPH",
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING",
    "SGLANG_OPT_SPEC_VERIFY_REUSE_STAGED_INPUTS",
    "SGLANG_RUST_SERVER",
    "SGLANG_USE_HND_KVCACHE",
)
_MODEL_FAMILIES = ("Llama", "Mistral", "Mixtral", "Phi3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")
# These keep no tensor from one step to the next, other than buffers that each step rewrites and
# what `release_forward_tensors` frees.
_ATTENTION_BACKENDS = ("FlashAttentionBackend", "TritonAttnBackend")
_CONTROL_MESSAGES = (
    "AbortReq",
    "ConfigureLoggingReq",
    "ContinueGenerationReqInput",
    "FlushCacheReqInput",
    "FreezeGCReq",
    "GetInternalStateReq",
    "PauseGenerationReqInput",
    "ShutdownReq",
)
# A request with one of these cannot be retracted, or has outputs without a checksum.
_REQUEST_FIELDS = (
    "decision_layout",
    "input_embeds",
    "mm_inputs",
    "positional_embed_overrides",
    "return_hidden_states",
    "return_sampling_mask",
    "session_params",
    "token_indices_to_pool",
)


def describe_unsupported(feature: str) -> str:
    return f"the SGLang adapter does not support {feature}"


def _reject_features(features: dict[str, object]) -> None:
    for feature, is_used in features.items():
        if is_used:
            raise UnsupportedError(describe_unsupported(feature))


def check_version() -> None:
    from sglang.version import __version__ as version

    if ".".join(version.split(".")[:2]) != SUPPORTED_VERSION:
        raise UnsupportedError(f"the adapter supports SGLang {SUPPORTED_VERSION}, not {version}")


def check_arguments(arguments: Any) -> None:
    """`arguments` is the ServerArgs, which holds what the user gave."""
    from sglang.srt.arg_groups.fields.observability import Observability
    from sglang.srt.arg_groups.fields.serving import Serving
    from sglang.srt.environ import envs

    defaults = type(arguments)(model_path=arguments.model_path)
    host_options = {*Serving.__struct_fields__, *Observability.__struct_fields__}
    options = host_options.difference(_EXCLUDED_OPTIONS).union(_OPTIONS)
    _reject_features(
        {
            f"--{name.replace('_', '-')}": getattr(arguments, name) != getattr(defaults, name)
            for name in arguments.__struct_fields__
            if name not in options
        }
    )
    _reject_features({name: getattr(envs, name).get() for name in _UNSUPPORTED_VARIABLES})


def check_scheduler(scheduler: Any) -> None:
    """Checks what SGLang has chosen for the model and the GPU."""
    from sglang.srt.runtime_context import get_schedule

    runner = scheduler.tp_worker.model_runner
    for component, class_names, hint in (
        (runner.model, [f"{each}ForCausalLM" for each in _MODEL_FAMILIES], ""),
        (runner.attn_backend, _ATTENTION_BACKENDS, " (try --attention-backend fa3 or triton)"),
        (runner.token_to_kv_pool, ["MHATokenToKVPool"], ""),
        (scheduler.req_to_token_pool, ["ReqToTokenPool"], ""),
        (scheduler.tree_cache, ["UnifiedRadixCache"], ""),
        (
            scheduler.token_to_kv_pool_allocator,
            ["TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator"],
            "",
        ),
    ):
        name = type(component).__name__
        _reject_features({name + hint: name not in class_names})
    _reject_features(
        {
            "an embedding or reward model": not scheduler.is_generation,
            "a scheduler without overlap": not get_schedule().launches_before_result,
            "confidential computing": scheduler.enable_async_d2h_copy,
            "a KV cache with scale buffers": runner.token_to_kv_pool.is_quantized_kv_cache,
            "PyTorch's cudaMallocAsync allocator": torch.cuda.get_allocator_backend() != "native",
        }
    )


def find_unsupported_feature(message: Any) -> str | None:
    """`message` is one that the tokenizer process has sent to the scheduler."""
    name = type(message).__name__
    if name == "BatchTokenizedGenerateReqInput":
        return next(filter(None, map(find_unsupported_feature, message)), None)
    if name != "TokenizedGenerateReqInput":
        return None if name in _CONTROL_MESSAGES else f"the request {name}"
    fields = [each for each in _REQUEST_FIELDS if getattr(message, each)]
    if (message.sampling_params.beam_width or 1) > 1:
        fields.append("beam_width")
    if message.bidir_prefix_len >= 0:
        fields.append("bidir_prefix_len")
    return f"a request with {fields[0]}" if fields else None
