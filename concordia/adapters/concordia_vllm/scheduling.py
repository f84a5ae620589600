"""Follows the steps that vLLM's scheduler has in flight, and takes them back after a fault.

A step is in flight from `schedule` until `update_from_output` accepts its output. Nothing here
touches the GPU.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from concordia_retry.errors import RetryRefusedError, StepFaultedError

from .isolating_scheduler import IsolatingScheduler, preempt_requests
from .versions import reset_in_flight_state


class _Step(NamedTuple):
    number: int
    scheduler_output: Any
    # Blocks enter the prefix cache when they are scheduled, before their KV is computed.
    cached_block_ids: list[int]


class StepTracker:
    """Once `is_fault_pending` is true, `update_from_output` raises StepFaultedError and accepts no
    output. Outputs that a step function returns were accepted before the fault, and must be
    delivered.
    """

    def __init__(self) -> None:
        self.is_attached = False
        self.scheduled_step_number = self.accepted_step_number = 0
        self.scheduled_token_count = 0  # of the newest step
        self._in_flight: deque[_Step] = deque()
        self._newest_cached_block_ids: list[int] = []
        self._scheduler_error: Exception | None = None

    def attach_core(
        self,
        core: Any,
        is_fault_pending: Callable[[], object],
        is_standby_pending: Callable[[], bool],
    ) -> None:
        """Wraps the scheduler and the executor of `core`, which must have no step in flight."""
        self.is_attached, self._core, self._scheduler = True, core, core.scheduler
        self._block_pool = self._scheduler.kv_cache_manager.block_pool
        self._is_fault_pending = is_fault_pending
        self._isolating_scheduler = IsolatingScheduler(
            self._scheduler, self._list_in_flight_ids, is_standby_pending
        )

        self._original_schedule = self._scheduler.schedule
        self._original_update = self._scheduler.update_from_output
        self._original_insert = self._block_pool._insert_block_hash
        self._scheduler.schedule = self._schedule_step
        self._scheduler.update_from_output = self._accept_output
        self._block_pool._insert_block_hash = self._insert_block_hash

        # With structured output, `step_with_batch_queue` calls these two after it has accepted a
        # step. An exception from them would lose that step's outputs.
        executor = core.model_executor
        self._original_sample = executor.sample_tokens
        self._original_take_drafts = executor.take_draft_token_ids
        executor.sample_tokens = self._sample_tokens
        executor.take_draft_token_ids = self._take_draft_token_ids

    def discard_steps(self) -> int:
        """Discards every step in flight and preempts the running requests. Returns their count."""
        scheduler = self._scheduler
        if self._scheduler_error is not None:
            raise RetryRefusedError(
                f"the scheduler raised {self._scheduler_error!r}, so its state is unknown"
            ) from self._scheduler_error
        self._isolating_scheduler.record_fault()
        for step in self._in_flight:
            self.evict_blocks(step.cached_block_ids)
        self._in_flight.clear()
        reset_in_flight_state(self._core)
        request_count = preempt_requests(scheduler)
        for request in scheduler.requests.values():
            if request.num_computed_tokens:
                raise RetryRefusedError(
                    f"request {request.request_id} holds KV but cannot be preempted "
                    f"(its status is {request.status})"
                )
        return request_count

    def evict_blocks(self, block_ids: Iterable[int]) -> int:
        """Removes blocks from the prefix cache. Returns how many of them were in it."""
        blocks = self._block_pool.blocks
        cached_ids = {block_id for block_id in block_ids if blocks[block_id].block_hash is not None}
        self._block_pool.evict_blocks(cached_ids)
        return len(cached_ids)

    def has_cached_block(self, block_ids: Iterable[int]) -> bool:
        blocks = self._block_pool.blocks
        return any(blocks[block_id].block_hash is not None for block_id in block_ids)

    def get_in_flight_block_ids(self) -> set[int]:
        """The blocks in the prefix cache whose KV may not be computed yet."""
        return {each for step in self._in_flight for each in step.cached_block_ids}

    def _list_in_flight_ids(self) -> list[str]:
        request_ids = (
            each for step in self._in_flight for each in step.scheduler_output.num_scheduled_tokens
        )
        return [each for each in dict.fromkeys(request_ids) if each in self._scheduler.requests]

    def _schedule_step(self, *args: Any, **kwargs: Any) -> Any:
        self.scheduled_step_number += 1
        block_ids: list[int] = []
        self._newest_cached_block_ids = block_ids
        try:
            scheduler_output = self._isolating_scheduler.schedule_step(
                partial(self._original_schedule, *args, **kwargs)
            )
        except Exception as error:
            self._scheduler_error = error
            raise
        self._in_flight.append(_Step(self.scheduled_step_number, scheduler_output, block_ids))
        self.scheduled_token_count = scheduler_output.total_num_scheduled_tokens
        return scheduler_output

    def _accept_output(self, scheduler_output: Any, model_output: Any) -> Any:
        if self._is_fault_pending():
            raise StepFaultedError
        if self._in_flight and self._in_flight[0].scheduler_output is scheduler_output:
            self.accepted_step_number = self._in_flight.popleft().number
        try:
            outputs = self._original_update(scheduler_output, model_output)
        except Exception as error:
            self._scheduler_error = error
            raise
        self._isolating_scheduler.complete_step(scheduler_output, outputs)
        return outputs

    def _insert_block_hash(self, block_hash: Any, block: Any, *args: Any, **kwargs: Any) -> Any:
        # Async scheduling hashes a decoded block only after the step that fills it, so a discard
        # can evict one intact block per request.
        self._newest_cached_block_ids.append(block.block_id)
        return self._original_insert(block_hash, block, *args, **kwargs)

    def _sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        try:
            return self._original_sample(grammar_output, non_block=non_block)
        except Exception as error:
            if not (non_block and self._is_fault_pending()):
                raise
            future: Future[Any] = Future()
            future.set_exception(error)
            return future

    def _take_draft_token_ids(self) -> Any:
        """Returns None, which means no drafts, while a fault is pending."""
        try:
            draft_token_ids = self._original_take_drafts()
        except Exception:
            if not self._is_fault_pending():
                raise
            return None
        return None if self._is_fault_pending() else draft_token_ids
