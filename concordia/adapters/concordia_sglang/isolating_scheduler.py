"""Applies the decisions of `Isolation` to SGLang's scheduler."""

# mypy: disable-error-code="import-not-found"

import hashlib
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from concordia_retry import shim, supervisor
from concordia_retry.isolation import ISOLATION_REASON, Isolation, Phase, Progress
from concordia_retry.quarantine import BaseQuarantine
from sglang.srt.managers.req_types import FINISH_ABORT
from sglang.srt.managers.scheduler_components.request_list import KeyedReqList, ListKind, move

from .scheduler_state import list_admitted_requests, rebuild_cache, requeue_requests
from .slot_history import SlotHistory


class Quarantine(BaseQuarantine):
    def compute_digest(self, request: Any) -> bytes:
        parameters = request.sampling_params
        values = [getattr(parameters, name) for name in parameters.__struct_fields__]
        logprob = request.logprob
        values += request.return_logprob, request.logprob_start_len
        values += logprob.top_logprobs_num, logprob.token_ids_logprob
        return hashlib.sha256(repr((values, request.origin_input_ids)).encode()).digest()


class IsolatingScheduler:
    """The methods with `original` wrap those of the scheduler."""

    def __init__(self, scheduler: Any, history: SlotHistory) -> None:
        self._scheduler, self._history = scheduler, history
        self._isolation, self._quarantine = Isolation(shim.is_standby_pending), Quarantine()

    def count_accepted_step(self, batch: Any) -> None:
        self._isolation.count_accepted_step("decode" if batch.forward_mode.is_decode() else "any")

    def record_fault(self, in_flight: Mapping[Any, range]) -> None:
        """Call once all requests are in the waiting queue."""
        is_decoding = all(
            span.stop > len(each.origin_input_ids) for each, span in in_flight.items()
        )
        phase: Phase = "decode" if is_decoding else "any"
        positions = {request.rid: span for request, span in in_flight.items()}
        output_counts = {each.rid: len(each.output_ids) for each in self._scheduler.waiting_queue}
        if self._isolation.record_fault(positions, phase, output_counts):
            (request,) = in_flight
            self._quarantine.add_request(request)

    def add_request(self, original: Callable[..., None], request: Any, **kwargs: Any) -> None:
        if kwargs.get("is_retracted") or not self._quarantine.has_request(request):
            return original(request, **kwargs)
        self._scheduler.invariant_checker.expect_output(request)
        self._fail_request(request)
        return supervisor.report_event("quarantined", request_id=request.rid)

    def get_admission_cap(self, original: Callable[[], int]) -> int:
        cap = original()
        return min(cap, self._isolation.get_batch_limit() or cap)

    def schedule_step(self, original: Callable[..., Any], **batches: Any) -> Any:
        if not self._isolation.is_active:
            return original(**batches)
        scheduler = self._scheduler
        held_requests = self._select_held_requests()
        move(held_requests, KeyedReqList(ListKind.WAITING))
        try:
            return original(running_batch=scheduler.running_batch, last_batch=scheduler.last_batch)
        finally:
            move(held_requests, scheduler.waiting_queue, at=0)

    def _select_held_requests(self) -> list[Any]:
        """The waiting requests that must not start now. Stops the others for a probe."""
        scheduler, isolation = self._scheduler, self._isolation
        admitted = list_admitted_requests(scheduler)
        requests = {each.rid: each for each in (*admitted, *scheduler.waiting_queue)}
        probe_id, held_ids, failed_ids = isolation.plan_step(
            {
                key: Progress(self._history.count_tokens(each), len(each.output_ids))
                for key, each in requests.items()
            }
        )
        for request_id in failed_ids:
            self._fail_request(requests[request_id])
        if probe_id is None:
            if isolation.needs_decode_step and admitted:
                held_ids = set(requests)
        elif any(each.rid != probe_id for each in admitted):
            self._stop_requests()
        return [each for each in scheduler.waiting_queue if each.rid in held_ids]

    def _stop_requests(self) -> None:
        scheduler = self._scheduler
        for step in list(scheduler.inflight_steps):
            scheduler.process_batch_result(step.batch, step.result)
        requeue_requests(scheduler)
        rebuild_cache(scheduler, self._history)

    def _fail_request(self, request: Any) -> None:
        reason = FINISH_ABORT(
            f"Concordia failed this request: {ISOLATION_REASON}", HTTPStatus.INTERNAL_SERVER_ERROR
        )
        self._scheduler.request_retirer.abort(
            request, reason=reason, finished_reason=reason.to_json()
        )
