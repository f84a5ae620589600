"""Follows the steps that SGLang's overlap scheduler has in flight.

A step is in flight from `run_batch` until it is accepted: its outputs have arrived, match their
checksums, and no fault is pending. The scheduler reads no output before that.
"""

# mypy: disable-error-code="import-not-found"

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from concordia_retry.errors import OutputDamagedError, StepFaultedError, absorb_error
from concordia_retry.gpu_state import is_fault_pending
from concordia_retry.kv_pool import KVPool
from concordia_retry.outputs import OutputChecker
from sglang.srt.utils.device import async_d2h

from .outputs import copy_to_pageable, map_outputs, view_bytes
from .slot_history import SlotHistory


@dataclass
class _Step:
    number: int
    requests: list[Any]
    token_counts: list[int]  # of each request, with this step's
    new_token_counts: list[int] | None  # None in decoding, which adds one token to each
    has_logprobs: bool
    # The slots that the step writes. In prefill, then those of all tokens of its requests.
    slot_tensors: list[Any]
    result: Any = None
    checksum_index: int = 0


class StepTracker:
    """The methods with `original` wrap those of the scheduler."""

    def __init__(
        self,
        scheduler: Any,
        pool: KVPool,
        checker: OutputChecker,
        must_discard_step: Callable[[], bool],
    ) -> None:
        self._scheduler, self._pool, self._checker = scheduler, pool, checker
        self._must_discard_step = must_discard_step
        self._in_flight: deque[_Step] = deque()
        self._scheduling_event = torch.cuda.Event()
        self.history = SlotHistory(pool.slot_count)
        self.scheduled_step_number = self.accepted_step_number = 0
        self.scheduled_token_count = 0  # of the newest step
        self.batch_kinds: set[Hashable] = set()  # each may run code that has not run before

    def get_in_flight_positions(self) -> dict[Any, range]:
        """The tokens in flight, by unfinished request."""
        positions: dict[Any, range] = {}
        for step in self._in_flight:
            for index, request in enumerate(step.requests):
                stop = step.token_counts[index]
                start = stop - (step.new_token_counts[index] if step.new_token_counts else 1)
                if not request.finished():
                    positions[request] = range(positions.get(request, range(start, 0)).start, stop)
        return positions

    def discard_steps(self) -> None:
        self._in_flight.clear()

    def run_batch(self, original: Callable[[Any], Any], batch: Any) -> Any:
        """Returns None if the step fails after a fault. Its result is then never read."""
        self.scheduled_step_number += 1
        self.scheduled_token_count = len(batch.out_cache_loc)
        step = _Step(
            self.scheduled_step_number,
            list(batch.reqs),
            batch.seq_lens_cpu.tolist(),
            None if batch.forward_mode.is_decode() else list(batch.extend_lens),
            batch.return_logprob,
            [batch.out_cache_loc.to(torch.int64).contiguous()],
        )
        self._in_flight.append(step)
        try:
            if step.new_token_counts:
                table = self._scheduler.req_to_token_pool.req_to_token
                pairs = zip(step.requests, step.token_counts, strict=True)
                rows = [table[request.kv.req_pool_idx, :count] for request, count in pairs]
                step.slot_tensors.append(torch.cat(rows))
            self._scheduling_event.record()
            step.result = original(batch)
        except Exception as error:
            absorb_error(error, is_fault_pending())
        else:
            self._record_batch_kind(batch)
            if penalties := batch.sampling_info.penalties:
                penalties._logit_penalties = None  # this step's, which would pass as a constant
        return step.result

    def copy_result(self, original: Callable[[Any, Any], None], result: Any, batch: Any) -> None:
        """Runs on the forward stream, so no later step can overwrite what it fingerprints."""
        step, scheduler = self._in_flight[-1], self._scheduler
        outputs = map_outputs(result, step.has_logprobs, lambda tensor: tensor)
        self._pool.select_slots(step.slot_tensors[0])
        step.checksum_index = self._checker.record_checksums([*step.slot_tensors, *outputs])
        # `original` waits for the forward stream too, and then records `copy_done`.
        scheduler.copy_stream.wait_stream(scheduler.forward_stream)
        with scheduler.copy_stream_ctx:
            step.slot_tensors = [async_d2h(each) for each in step.slot_tensors]
        original(result, batch)
        # The result outlives its step, and nothing reads these again.
        result.logits_output.next_token_logits = result.logits_output.hidden_states = None

    def pass_sampling_barrier(self, original: Callable[[], Any]) -> Any:
        """The barrier advances grammars by the previous step's tokens, which cannot be undone."""
        for step in self._scheduler.inflight_steps:
            if step.batch.has_grammar and not self.accept_result(step.result):
                raise StepFaultedError
        return original()

    def accept_result(self, result: Any) -> bool:
        """Returns whether the scheduler may read `result`, which must be the oldest unread one."""
        if not any(step.result is result for step in self._in_flight):
            return True
        step = self._in_flight[0]
        if is_fault_pending():
            return False
        result.copy_done.synchronize()
        self._scheduling_event.synchronize()  # those kernels ran beside this step's
        tensors = [copy_to_pageable(each) for each in step.slot_tensors]
        outputs = map_outputs(result, step.has_logprobs, copy_to_pageable)
        try:
            arrays = [view_bytes(each) for each in (*tensors, *outputs)]
            self._checker.verify_checksums(step.checksum_index, arrays)
        except OutputDamagedError as error:
            absorb_error(error, is_fault_pending())
        if self._must_discard_step():
            return False
        self._record_slots(self._in_flight.popleft(), *(each.numpy() for each in tensors))
        self.accepted_step_number = step.number
        return True

    def _record_slots(self, step: _Step, written_slots: Any, all_slots: Any = None) -> None:
        self.history.record_writes(written_slots, step.number)
        if all_slots is None:
            self.history.record_decode(step.requests, written_slots, step.number)
            return
        start = 0
        for request, token_count in zip(step.requests, step.token_counts, strict=True):
            self.history.record_prefill(request, all_slots[start:][:token_count], step.number)
            start += token_count

    def _record_batch_kind(self, batch: Any) -> None:
        mode, facts = batch.forward_mode, batch.sampling_info.facts
        self.batch_kinds.add((mode, self.scheduled_token_count.bit_length()))
        self.batch_kinds.add(
            (
                *(mode, batch.return_logprob, facts.all_greedy, facts.seeded),
                *(facts.need_top_k, facts.need_top_p, facts.need_min_p),
                *(facts.grammar, facts.penalties, facts.logit_bias),
            )
        )
