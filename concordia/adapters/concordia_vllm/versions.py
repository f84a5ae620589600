"""All that differs between the supported releases of vLLM."""

from typing import Any

from concordia_retry.errors import UnsupportedError

SUPPORTED_VERSIONS = ("0.26", "0.36")

# Each release has only some of these attributes.
_REQUEST_DEFAULTS = {
    "num_in_flight_tokens": 0,
    "num_output_placeholders": 0,
    "async_tokens_to_discard": 0,  # 0.26
    "num_output_placeholder_steps": 0,  # 0.36
    "num_stale_output_tokens": 0,  # 0.36
    "drop_stale_output": False,  # 0.36
}
_CORE_DEFAULTS = {"deferred_step": None}  # 0.36
_SCHEDULER_DEFAULTS = {"_idle_step": None}  # 0.36


def is_supported_version(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in SUPPORTED_VERSIONS


def check_version(version: str) -> None:
    if not is_supported_version(version):
        supported = " and ".join(SUPPORTED_VERSIONS)
        raise UnsupportedError(f"the adapter supports vLLM {supported}, not {version}")


def _reset_attributes(target: Any, defaults: dict[str, Any]) -> None:
    for name, value in defaults.items():
        if hasattr(target, name):
            setattr(target, name, value)


def reset_in_flight_state(core: Any) -> None:
    """Makes the engine core and its scheduler expect no output from any scheduled step."""
    if core.batch_queue:
        core.batch_queue.clear()
    _reset_attributes(core, _CORE_DEFAULTS)
    _reset_attributes(core.scheduler, _SCHEDULER_DEFAULTS)
    for request in core.scheduler.requests.values():
        _reset_attributes(request, _REQUEST_DEFAULTS)
    # With a KV connector, a block is freed only once the last step that used it is processed.
    core.scheduler.processed_step_seq = core.scheduler.sched_step_seq
    core.scheduler._drain_deferred_frees()


def uses_v1_runner(config: Any) -> bool:
    return not getattr(config, "use_v2_model_runner", True)  # 0.36 has only V2


def uses_sequence_parallelism(config: Any) -> bool:
    passes = config.compilation_config.pass_config
    return any(getattr(passes, name, False) for name in ("enable_sp", "fuse_gemm_comms"))  # 0.26


def get_version_features(config: Any) -> dict[str, object]:
    """Unsupported features that only some releases have, and whether each is used."""
    auxiliary_output = getattr(config, "aux_output_config", None)
    return {
        "--calculate-kv-scales": getattr(config.cache_config, "calculate_kv_scales", False),
        "auxiliary outputs": (auxiliary_output and auxiliary_output.enabled)
        or getattr(config.model_config, "enable_return_routed_experts", False),
        "--return-sampling-mask": getattr(config.model_config, "return_sampling_mask", False),
        "HiSparse": getattr(config.attention_config, "hisparse_config", None),
        "batch-sharded sampling": getattr(
            config.parallel_config, "enable_batch_sharded_sampling", False
        ),
        "vLLM's fault tolerance": getattr(config.parallel_config, "enable_fault_tolerance", False),
        "watermarking": getattr(config, "watermark_config", None),
    }


def get_kv_cache_specs(kv_cache_config: Any) -> list[Any]:
    groups = kv_cache_config.kv_cache_groups
    if all(hasattr(group, "kv_cache_spec") for group in groups):  # 0.26
        return [group.kv_cache_spec for group in groups]
    return [spec for group in groups for spec in group.kv_cache_specs.values()]


def invalidate_upload_flags(runner: Any) -> None:
    """0.36 skips some writes when a flag says that the GPU or a pinned buffer is current."""
    _reset_attributes(runner.block_tables, {"_num_dirty_rows": runner.max_num_reqs})
    budget_state = getattr(runner.sampler, "thinking_budget_state", None)
    _reset_attributes(budget_state, {"_budget_dirty": True})


def get_token_scores(output: Any) -> dict[str, Any]:
    """The tensors that 0.36 returns for `prompt_logprob_token_ids`, by request id."""
    return getattr(output, "prompt_token_id_logprobs_dict", None) or {}


def has_partial_token_scores(runner: Any) -> bool:
    return bool(getattr(runner.prompt_logprobs_worker, "token_id_scores", None))


def get_sleep_methods(executor: Any) -> list[str]:
    """The executor's methods that unmap or map GPU memory."""
    return [name for name in ("sleep", "wake_up", "discard") if hasattr(executor, name)]


def list_waiting_queues(scheduler: Any) -> list[Any]:
    names = ("waiting", "skipped_waiting", "kv_holding_waiting", "async_kv_waiting")
    return [getattr(scheduler, name) for name in names if hasattr(scheduler, name)]


def get_batch_limit_name(scheduler: Any) -> str:
    """The scheduler's attribute that limits how many requests it admits."""
    name = "max_num_active_reqs"  # 0.36
    return name if hasattr(scheduler, name) else "max_num_running_reqs"


def advance_grammar(manager: Any, request: Any, token_id: int) -> bool:
    """Call after `token_id` has been appended to `request`. Returns whether it is accepted."""
    if hasattr(manager, "accept_tokens"):  # 0.36
        return bool(manager.accept_tokens(request, [token_id]))
    request.num_computed_tokens = request.num_tokens - 1  # tells the reasoning parser what is new
    try:
        if not manager.should_advance(request):
            return True
    finally:
        request.num_computed_tokens = 0
    token_ids = manager.trim_reasoning_for_advance(request, [token_id])
    grammar = request.structured_output_request.grammar
    return not token_ids or bool(grammar.accept_tokens(request.request_id, token_ids))


def remove_prompt_scoring(parameters: Any) -> None:
    """For a request whose prompt's log-probabilities have been returned already."""
    names = ("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start")
    _reset_attributes(parameters, dict.fromkeys(names))
