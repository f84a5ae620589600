"""The state that vLLM's model runner keeps across steps.

Each request's state, on the GPU and in pinned memory, is written when the request is added. So
removing every request makes the runner rewrite all of it before it is read again.
"""

from importlib import import_module
from typing import Any

from .versions import has_partial_token_scores, invalidate_upload_flags


def keep_lora_weights_pageable() -> None:
    """A retry loads adapters from these copies, and a faulting kernel can write pinned memory."""
    for name in ("vllm.lora.lora_model", "vllm.lora.model_manager"):
        vars(import_module(name))["PIN_MEMORY"] = False


def holds_step_tensors(runner: Any) -> bool:
    """Whether GPU tensors of an unfinished step or prompt are alive."""
    partial_logprobs = runner.prompt_logprobs_worker.in_progress_prompt_logprobs
    has_partial_prompt = any(partial_logprobs.values()) or has_partial_token_scores(runner)
    return runner.execute_model_state is not None or has_partial_prompt


def reset_runner(runner: Any) -> None:
    runner.execute_model_state = None
    for request_id in list(runner.req_states.req_id_to_index):
        runner._remove_request(request_id)
    # It is in pinned memory. Prompt log-probabilities use the stale entry after a request's last
    # token as an index, and discard the result.
    runner.req_states.all_token_ids.gpu.zero_()
    invalidate_upload_flags(runner)
    if runner.lora_config:
        _reload_lora_slots(runner.lora_manager._adapter_manager)


def _reload_lora_slots(manager: Any) -> None:
    """The slots on the GPU were rolled back to the baseline. Each is filled again on next use."""
    active_adapters = manager._active_adapters
    pinned_ids = list(active_adapters.pinned_items)
    active_adapters.pinned_items.clear()
    for adapter_id in list(active_adapters):
        manager.deactivate_adapter(adapter_id)
    manager._last_mapping = None
    for adapter_id in pinned_ids:
        manager._pin_lora_in_gpu_cache(adapter_id)
