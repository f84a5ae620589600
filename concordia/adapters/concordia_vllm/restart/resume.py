"""The engine's side: a request is added with the tokens that an earlier engine generated.

It then continues as after a preemption, with its penalties, seed and grammar.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from concordia_retry.wrapping import wrap_method
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ..versions import advance_grammar, uses_v1_runner

RESUME_METHOD = "concordia_resume_requests"

_output_token_ids: dict[str, list[int]] = {}  # by the id of a request that is about to be added


def install_resume_hooks() -> None:
    setattr(EngineCore, RESUME_METHOD, _resume_requests)
    wrap_method(EngineCore, "preprocess_add_request", _preprocess_request)
    wrap_method(WorkerWrapperBase, "init_device", _initialize_device)


def _resume_requests(core: Any, output_token_ids: Any) -> None:
    global _is_v1_scheduler_wrapped
    if uses_v1_runner(core.vllm_config) and not _is_v1_scheduler_wrapped:
        _is_v1_scheduler_wrapped = True
        wrap_method(NewRequestData, "from_request", _create_request_data)
    _output_token_ids.update(output_token_ids)


def _preprocess_request(original: Callable[..., Any], core: Any, core_request: Any) -> Any:
    """Runs in the engine's input thread. vLLM fails only this request if it raises."""
    token_ids = _output_token_ids.pop(core_request.request_id, None)
    request, wave = original(core, core_request)
    if token_ids:
        # Already reported. With them, the scheduler asserts that no output token is cached.
        request.prefill_stats = None
    if token_ids and not request.use_structured_output:
        request.append_output_token_ids(token_ids)
    elif token_ids:
        structured = request.structured_output_request
        if isinstance(structured._grammar, Future):
            structured.grammar = structured._grammar.result()
        for token_id in token_ids:
            request.append_output_token_ids(token_id)
            if not advance_grammar(core.structured_output_manager, request, token_id):
                raise ValueError(f"the grammar of {request.request_id} rejects its earlier output")
    return request, wave


# The V1 model runner assumes that a new request has no output.

_is_v1_scheduler_wrapped = False


def _create_request_data(original: Callable[..., Any], request: Any, *args: Any) -> Any:
    data = original(request, *args)
    if request.num_output_tokens:
        data.prefill_token_ids = list(request.all_token_ids)
    return data


def _initialize_device(original: Callable[..., Any], wrapper: Any) -> Any:
    result = original(wrapper)
    runner = getattr(wrapper.worker, "model_runner", None)
    if uses_v1_runner(wrapper.vllm_config) and hasattr(runner, "_update_states"):
        _wrap_v1_runner(runner, wrapper.vllm_config.model_config.get_vocab_size())
    return result


def _skip_tokens(generator: Any, token_count: int, vocabulary_size: int) -> None:
    """Each token consumed one row of noise."""
    noise = torch.empty(vocabulary_size, device=generator.device)
    for _ in range(token_count):
        noise.exponential_(generator=generator)


class RewindableCpuGenerator(torch.Generator):  # type: ignore[misc]
    """After a partial prefill, vLLM takes back one draw by an offset. A CPU generator has none and
    raises, and resubmitting all requests at once makes partial prefills.
    """

    def save_state(self) -> None:
        """Call before each step. `set_offset` returns to this state."""
        self._saved_state = self.get_state()

    def get_offset(self) -> int:
        return 0

    def set_offset(self, _offset: int) -> None:
        self.set_state(self._saved_state)


def _wrap_v1_runner(runner: Any, vocabulary_size: int) -> None:
    new_requests: list[Any] = []
    is_cpu = torch.device(runner.device).type == "cpu"

    def update_states(original: Callable[..., Any], self: Any, scheduler_output: Any) -> Any:
        new_requests[:] = (
            each for each in scheduler_output.scheduled_new_reqs if each.prefill_token_ids
        )
        result = original(self, scheduler_output)
        for generator in self.input_batch.generators.values() if is_cpu else ():
            generator.save_state()
        return result

    def create_state(original: Callable[..., Any], **fields: Any) -> Any:
        for data in new_requests:
            if data.req_id == fields["req_id"]:
                prompt = data.prompt_token_ids or data.prompt_embeds
                fields["output_token_ids"] = data.prefill_token_ids[len(prompt) :]
        if generator := fields["generator"]:
            if is_cpu:
                seed = generator.initial_seed()
                fields["generator"] = generator = RewindableCpuGenerator().manual_seed(seed)
            if token_count := len(fields["output_token_ids"]):
                _skip_tokens(generator, token_count, vocabulary_size)
        return original(**fields)

    wrap_method(type(runner), "_update_states", update_states)
    wrap_method(sys.modules["vllm.v1.worker.gpu_model_runner"], "CachedRequestState", create_state)
