"""Runs SGLang's overlap event loop under step retry. Each iteration of that loop is a step."""

# mypy: disable-error-code="import-not-found"

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from concordia_retry import shim
from concordia_retry.baseline import Baseline, Volatile
from concordia_retry.errors import RetryRefusedError, absorb_error
from concordia_retry.gpu_state import is_fault_pending
from concordia_retry.kv_pool import DAMAGED, WRITTEN, KVPool
from concordia_retry.retry import StepRetry
from concordia_retry.wrapping import wrap_method
from sglang.srt.managers.scheduler import NextBatchPlan

from .isolating_scheduler import IsolatingScheduler
from .scheduler_state import (
    list_penalty_tables,
    rebuild_cache,
    release_forward_tensors,
    requeue_requests,
)
from .steps import StepTracker
from .support import describe_unsupported, find_unsupported_feature

# An inspection lists every tensor in the radix tree, so it is rare unless something is new.
_MAX_INSPECTION_INTERVAL_SECONDS = 30.0


def _create_pool(scheduler: Any) -> KVPool:
    cache = scheduler.tp_worker.model_runner.token_to_kv_pool
    # Each buffer has shape (slots, heads, content), so a block is one slot.
    layers = [each.unsqueeze(2) for each in (*cache.k_buffer, *cache.v_buffer)]
    no_slots = torch.empty(1, 0, dtype=torch.int64)
    return KVPool(layers, no_slots, len(layers[0]), 1, layers[0][0].nbytes)


class SchedulerRetry(StepRetry):
    """Create it on the schedule stream, before the scheduler has received a request."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        device = self._runner.token_to_kv_pool.k_buffer[0].device
        torch.cuda.synchronize()
        with scheduler.forward_stream_ctx:
            pool = _create_pool(scheduler)
            volatile = Volatile(
                scheduler.schedule_stream.cuda_stream, partial(list_penalty_tables, scheduler)
            )
            super().__init__(pool, Baseline(device, pool.address_ranges, volatile), device)
        self._tracker = StepTracker(scheduler, pool, self._output_checker, self.must_discard_step)
        self._isolating_scheduler = IsolatingScheduler(scheduler, self._tracker.history)
        self._inspected_state = (0, 0)  # the count of batch kinds, and allocated bytes
        self._inspection_time, self._inspected_step_number = time.monotonic(), 0
        self._idle_step_number = 0
        self._originals: list[tuple[Any, str, Any]] = []

        release_forward_tensors(scheduler)
        scheduler.token_to_kv_pool_allocator.clear()  # the free list moves to the schedule stream
        with scheduler.forward_stream_ctx:
            self.save_baseline()
        self._install_hooks()

    def run_event_loop(self, original: Callable[[], None]) -> None:
        try:
            original()
        except Exception as error:
            if is_fault_pending() and not isinstance(error, RetryRefusedError):
                reason = f"the scheduler raised {error!r} after the fault"
                self._recovery_loop.refuse_retry(RetryRefusedError(reason))
            raise
        finally:
            self.end_step()

    def _install_hooks(self) -> None:
        scheduler, tracker, isolating = self._scheduler, self._tracker, self._isolating_scheduler
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (scheduler, "ingest_requests", self._start_iteration),
            (scheduler, "_process_input_request", self._process_message),
            (scheduler, "_add_request_to_queue", isolating.add_request),
            (scheduler, "get_next_batch_to_run", self._schedule_step),
            (scheduler, "get_admission_cap", isolating.get_admission_cap),
            (scheduler, "run_batch", tracker.run_batch),
            (scheduler.tp_worker, "sampling_barrier", tracker.pass_sampling_barrier),
            (scheduler, "_copy_result_to_cpu", tracker.copy_result),
            (scheduler, "process_batch_result", self._process_result),
            (scheduler, "on_idle", self._run_idle_tasks),
        ]
        self._originals = [(owner, name, getattr(owner, name)) for owner, name, _ in hooks]
        for hook in hooks:
            wrap_method(*hook)

    def _start_iteration(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.begin_step()
        return original(*args, **kwargs)

    def _process_message(self, original: Callable[[Any], None], message: Any) -> None:
        if self._originals and (feature := find_unsupported_feature(message)):
            self.end_step()
            self.recover()
            shim.disable_step_retry(describe_unsupported(feature))
            self.recover()  # from a fault just before that call
            while self._originals:
                setattr(*self._originals.pop())
        original(message)

    def _schedule_step(self, original: Callable[..., Any], **batches: Any) -> Any:
        try:
            return self._isolating_scheduler.schedule_step(original, **batches)
        except Exception as error:
            # A retry needs only the lists of requests, which no GPU call interrupts.
            absorb_error(error, is_fault_pending())
            return NextBatchPlan(batch_to_run=None, running_batch=self._scheduler.running_batch)

    def _process_result(
        self, original: Callable[[Any, Any], None], batch: Any, result: Any
    ) -> None:
        if self._tracker.accept_result(result):
            self._isolating_scheduler.count_accepted_step(batch)
            original(batch, result)

    def _run_idle_tasks(self, original: Callable[[], None]) -> None:
        self.end_step()  # the scheduler may sleep, which is no hang
        self.recover()
        if self._idle_step_number != self._tracker.scheduled_step_number:
            self._idle_step_number = self._tracker.scheduled_step_number
            self.prepare_for_idle()
        original()

    def _get_parameters(self) -> Iterable[Any]:
        return list(self._runner.model.parameters())

    def _get_scheduled_step(self) -> tuple[int, int]:
        return self._tracker.scheduled_step_number, self._tracker.scheduled_token_count

    def _is_check_due(self) -> bool:
        """The scheduler's own tensors change in every step, so counting tensors would not do."""
        state = len(self._tracker.batch_kinds), shim.get_allocated_bytes()
        step_number, now = self._tracker.scheduled_step_number, time.monotonic()
        is_overdue = now > self._inspection_time + _MAX_INSPECTION_INTERVAL_SECONDS
        if state == self._inspected_state and (
            step_number == self._inspected_step_number or not is_overdue
        ):
            return False
        self._inspected_state = state
        self._inspection_time, self._inspected_step_number = now, step_number
        return True

    def _release_step_tensors(self) -> bool:
        torch.cuda.synchronize()
        if is_fault_pending():
            return False
        release_forward_tensors(self._scheduler)
        return True

    def _discard_steps(self) -> int:
        in_flight = self._tracker.get_in_flight_positions()
        self._tracker.discard_steps()
        request_count = requeue_requests(self._scheduler)
        self._isolating_scheduler.record_fault(in_flight)
        return request_count

    def _verify_kv(self, may_keep_kv: bool) -> int:
        torch.cuda.synchronize()
        with self._scheduler.forward_stream_ctx:
            states = self._pool.verify_slots(self._tracker.accepted_step_number)
        if is_fault_pending():  # `states` is garbage, and this retry is repeated
            return 0
        self._tracker.history.invalidate_slots((states != WRITTEN) | (not may_keep_kv))
        rebuild_cache(self._scheduler, self._tracker.history)
        page_size = self._scheduler.page_size
        pages = states[: len(states) // page_size * page_size].reshape(-1, page_size)
        return int((pages[1:] == DAMAGED).any(axis=1).sum())  # padded batches write page 0
