"""Applies the decisions of `Isolation` to vLLM's scheduler."""

import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from concordia_retry import supervisor
from concordia_retry.isolation import Isolation, Phase, Progress
from concordia_retry.wrapping import wrap_method

from .quarantine import Quarantine
from .versions import get_batch_limit_name, list_waiting_queues


def _count_accepted_tokens(request: Any) -> int:
    return int(request.num_computed_tokens - request.num_in_flight_tokens)


def _count_output_tokens(request: Any) -> int:
    return int(request.num_tokens - request.num_prompt_tokens)


def _is_waiting_for_input(request: Any) -> bool:
    """A streaming-input session may never get more, so its trial or probe must end there."""
    return bool(request.status.name == "WAITING_FOR_STREAMING_REQ")


def preempt_requests(scheduler: Any) -> int:
    """Preempts every running request, and returns their count."""
    request_count, timestamp = len(scheduler.running), time.monotonic()
    while scheduler.running:
        scheduler._preempt_request(scheduler.running.pop(), timestamp)
    return request_count


class IsolatingScheduler:
    """`list_in_flight_ids` returns the unfinished requests that have tokens in flight."""

    def __init__(
        self,
        scheduler: Any,
        list_in_flight_ids: Callable[[], list[str]],
        is_standby_pending: Callable[[], bool],
    ) -> None:
        self._scheduler, self._list_in_flight_ids = scheduler, list_in_flight_ids
        self._isolation, self._quarantine = Isolation(is_standby_pending), Quarantine()
        self._failed_requests: list[Any] = []  # whose error output has not been returned yet
        self._batch_limit = 0
        self._stream_count = 0  # requests that had output at the last fault, until the next step
        self._batch_limit_name = get_batch_limit_name(scheduler)
        self._default_batch_limit = getattr(scheduler, self._batch_limit_name)
        wrap_method(scheduler, "add_request", self._add_request)

    def record_fault(self) -> None:
        """Call before the steps in flight are discarded."""
        # An idle engine needs a step to replace the discarded one that would return these errors.
        for request in self._failed_requests:
            self._scheduler.finished_req_ids.add(request.request_id)
        requests = self._scheduler.requests
        in_flight = {
            each: range(_count_accepted_tokens(requests[each]), requests[each].num_computed_tokens)
            for each in self._list_in_flight_ids()
        }
        output_counts = {key: _count_output_tokens(each) for key, each in requests.items()}
        self._stream_count = sum(map(bool, output_counts.values()))
        is_decoding = all(
            positions.stop > requests[each].num_prompt_tokens
            for each, positions in in_flight.items()
        )
        phase: Phase = "decode" if is_decoding else "any"
        if (
            request_id := self._isolation.record_fault(in_flight, phase, output_counts)
        ) is not None:
            self._quarantine.add_request(requests[request_id])

    def schedule_step(self, schedule: Callable[[], Any]) -> Any:
        scheduler, isolation = self._scheduler, self._isolation
        self._update_batch_limit()
        if not isolation.is_active:
            return schedule()
        probe_id, held_ids, failed_ids = isolation.plan_step(
            {
                key: Progress(_count_accepted_tokens(each), _count_output_tokens(each))
                for key, each in scheduler.requests.items()
                if not _is_waiting_for_input(each)
            }
        )
        for request_id in failed_ids:
            self._fail_request(scheduler.requests[request_id])
        if probe_id is None:
            if isolation.needs_decode_step and scheduler.running:
                held_ids = set(scheduler.requests)
        elif any(each != probe_id for each in self._list_in_flight_ids()):
            with self._pause_scheduler():
                return schedule()
        elif any(each.request_id != probe_id for each in scheduler.running):
            preempt_requests(scheduler)
        with self._hold_requests(held_ids):
            return schedule()

    def complete_step(self, scheduler_output: Any, outputs: dict[int, Any]) -> None:
        """Adds the error outputs of failed requests to `outputs`, which is by client index."""
        if token_count := scheduler_output.total_num_scheduled_tokens:
            is_decoding = token_count == len(scheduler_output.num_scheduled_tokens)
            self._isolation.count_accepted_step("decode" if is_decoding else "any")
        while self._failed_requests:
            engine, request = import_module("vllm.v1.engine"), self._failed_requests.pop()
            error = engine.EngineCoreOutput(
                request.request_id, [], finish_reason=engine.FinishReason.ERROR
            )
            client_outputs = outputs.setdefault(request.client_index, engine.EngineCoreOutputs())
            client_outputs.outputs = [*client_outputs.outputs, error]

    def _update_batch_limit(self) -> None:
        """The first step after a fault admits only as many requests as had output. They are first
        in the queue and have nearly all their KV, so another prompt's prefill would delay them all.
        In a priority queue they need not be first.
        """
        batch_limit = self._isolation.get_batch_limit()
        if self._stream_count and self._scheduler.scheduler_config.policy != "priority":
            batch_limit = min(self._stream_count, batch_limit or self._default_batch_limit)
            self._stream_count = 0
        if batch_limit != self._batch_limit:
            self._batch_limit = batch_limit
            name = self._batch_limit_name
            setattr(self._scheduler, name, batch_limit or self._default_batch_limit)

    def _add_request(self, original: Callable[[Any], None], request: Any) -> None:
        original(request)
        if self._quarantine.has_request(request):
            self._fail_request(request)
            supervisor.report_event("quarantined", request_id=request.request_id)

    def _fail_request(self, request: Any) -> None:
        """A finished request makes the engine run a step, which returns the error."""
        self._scheduler.finish_requests(request.request_id, type(request.status).FINISHED_ERROR)
        self._failed_requests.append(request)

    @contextmanager
    def _hold_requests(self, request_ids: Set[str]) -> Iterator[None]:
        """Takes waiting requests out of their queues. They return at the front."""
        held = [
            (queue, [each for each in queue if each.request_id in request_ids])
            for queue in (list_waiting_queues(self._scheduler) if request_ids else ())
        ]
        for queue, requests in held:
            queue.remove_requests(requests)
        try:
            yield
        finally:
            for queue, requests in held:
                for request in reversed(requests):
                    queue.prepend_request(request)

    @contextmanager
    def _pause_scheduler(self) -> Iterator[None]:
        """Makes the step empty, so that the steps in flight drain."""
        state = self._scheduler._pause_state
        self._scheduler._pause_state = type(state).PAUSED_ALL
        try:
            yield
        finally:
            self._scheduler._pause_state = state
