"""One GPU's state under step retry: it marks steps, keeps the baseline current, and is repaired.

The invariant: every byte that the engine reads after a recovery has been verified (the KV pool),
restored (the baseline) or rewritten (each request's state, and temporaries).
"""

import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from . import shim
from .baseline import Baseline
from .errors import OutputDamagedError, RetryRefusedError
from .kv_pool import KVPool
from .outputs import OutputChecker
from .scrubber import WEIGHTS, Scrubber
from .shim import BASELINE_STALE, FAULT_PENDING, LOG_FULL, PROTECTION_ENDED
from .timing import RetryTimer

_CHECK_INTERVAL_SECONDS = 0.05
# Each inspection drains the GPU's queue, so their rate is limited, with room for a burst.
_INSPECTION_INTERVAL_SECONDS, _INSPECTION_BURST = 1.0, 8


def is_fault_pending() -> bool:
    return bool(shim.get_step_status() & FAULT_PENDING)


class GpuState(ABC):
    """Create it once the engine's GPU state is complete, and then call `save_baseline`."""

    def __init__(self, pool: KVPool, baseline: Baseline, device: Any) -> None:
        self._pool, self._baseline = pool, baseline
        self._scrubber = Scrubber(pool, device)
        self._may_scrub = False  # not while journaled work may have changed the weights
        self._has_slept = False
        self._timer = RetryTimer()
        self._acknowledged_count = 0  # of the shim's recoveries
        self._next_check_time = self._inspection_debt_time = 0.0
        self._is_inspection_due = False
        self._begin_step = shim.quick_library.concordia_begin_step
        self._end_step = shim.quick_library.concordia_end_step

        pool.verify_rows(0)  # clears what the warm-up wrote
        # A hook can outlive the engine, and must not keep its GPU memory alive.
        fingerprint = partial(GpuState._fingerprint_step, weakref.proxy(self))
        self._output_checker = OutputChecker(fingerprint, device)

    @abstractmethod
    def _get_parameters(self) -> Iterable[Any]:
        """The model's weights."""

    @abstractmethod
    def _get_scheduled_step(self) -> tuple[int, int]:
        """The newest step's number and token count."""

    @abstractmethod
    def _is_check_due(self) -> bool:
        """Whether a step may have left a new allocation. Cheap, and steps may be in flight."""

    @abstractmethod
    def _release_step_tensors(self) -> bool:
        """Waits for the steps in flight and frees their tensors. False if some must stay."""

    @abstractmethod
    def _discard_steps(self) -> int:
        """Discards the steps in flight and all requests' GPU state. Returns the requests' count."""

    @abstractmethod
    def _verify_kv(self, may_keep_kv: bool) -> int:
        """Verifies the pool and evicts what is unusable. Returns the count of damaged blocks."""

    def _is_sleeping(self) -> bool:
        """Whether the engine has unmapped GPU memory."""
        return False

    def _is_log_full(self, status: int) -> bool:
        """Whether a baseline would be rejected. The supervisor clears this once one fits."""
        return bool(status & LOG_FULL)

    def begin_step(self) -> None:
        status = self._begin_step()
        is_urgent = status and (status & FAULT_PENDING or not self._is_log_full(status))
        if is_urgent or time.monotonic() > self._next_check_time:
            self._end_step()
            self._prepare_step()
            status = self._begin_step()
        self._may_scrub = not status

    def end_step(self) -> int:
        """Returns the shim's status."""
        self._may_scrub = False
        return int(self._end_step())

    def prepare_for_idle(self) -> None:
        """Call between steps."""
        self._inspection_debt_time = 0  # no client waits, and no later step may come
        self._prepare_step()

    def must_discard_step(self) -> bool:
        """Call after a step's output has arrived, and before the scheduler accepts it."""
        if (description := self._scrubber.find_mismatch()) and not is_fault_pending():
            shim.start_repair(description)
            if not is_fault_pending():
                raise OutputDamagedError(f"corruption in {description} could not be repaired")
        if is_fault_pending():
            return True
        self._timer.record_output()
        return False

    def save_baseline(self, may_have_new_weights: bool = True) -> None:
        if may_have_new_weights and not self._is_sleeping():
            self._scrubber.record_weights(self._get_parameters())
            if self._has_slept:
                self._pool.clear_records()
        self._has_slept = self._is_sleeping()
        torch.cuda.synchronize()
        self._baseline.save()
        if self._is_sleeping():  # its weights are in pinned memory, which nothing verifies
            shim.open_gap("the serving engine is asleep")

    def retry_steps(self) -> None:
        """One attempt at a retry, between steps. Repeat it while a fault is pending."""
        start_ns = time.monotonic_ns()
        self._begin_step()  # this work is repeated after another fault, not replayed
        try:
            self._acknowledged_count = shim.acknowledge_faults()
            counts = self._repair_state()
        except Exception as error:
            if isinstance(error, RetryRefusedError) or not is_fault_pending():
                raise
            return
        finally:
            self._end_step()
        if not is_fault_pending():
            shim.report_retry(time.monotonic_ns() - start_ns, *counts)

    def _prepare_step(self) -> None:
        status, now = shim.get_step_status(), time.monotonic()
        self._next_check_time = now + _CHECK_INTERVAL_SECONDS
        if status & PROTECTION_ENDED or self._is_sleeping():
            return
        is_log_full = self._is_log_full(status)
        needs_baseline = bool(status & BASELINE_STALE) and not is_log_full
        self._is_inspection_due |= self._is_check_due() or needs_baseline
        debt_time = max(self._inspection_debt_time, now) + _INSPECTION_INTERVAL_SECONDS
        is_allowed = debt_time - now <= _INSPECTION_BURST * _INSPECTION_INTERVAL_SECONDS
        if self._is_inspection_due and is_allowed and self._release_step_tensors():
            self._inspection_debt_time, self._is_inspection_due = debt_time, False
            # A rejected baseline still sets the coverage that the supervisor tries to fit.
            if needs_baseline or (is_log_full and self._baseline.has_shrunk()):
                self._update_baseline(None)
            elif not is_log_full and (description := self._baseline.find_new_allocation()):
                self._update_baseline(description)

    def _update_baseline(self, new_allocation: str | None) -> None:
        """Without the description of a `new_allocation`, work outside steps made it stale."""
        if new_allocation:
            shim.open_gap(f"{new_allocation} after the last baseline")
        self.save_baseline(may_have_new_weights=not new_allocation)

    def _fingerprint_step(
        self, outputs: Sequence[Any], checksum_address: int, is_first_batch: bool
    ) -> None:
        step_number, token_count = self._get_scheduled_step() if is_first_batch else (0, 0)
        self._pool.fingerprint_step(step_number, token_count, outputs, checksum_address)
        if is_first_batch and self._may_scrub:
            self._scrubber.check_next_share()
        self._timer.record_launch(token_count)

    def _repair_state(self) -> tuple[int, int]:
        """Returns the number of requests preempted, and of KV blocks damaged."""
        if self._is_sleeping():
            raise RetryRefusedError("the engine is asleep, so its KV pool cannot be verified")
        self._timer.start()
        request_count = self._discard_steps()
        self._timer.end_phase("discard")
        self._baseline.require_coverage()
        self._timer.end_phase("coverage")
        mismatch = self._scrubber.find_mismatch()
        # Any KV may have been computed from memory that was corrupted without a fault.
        damaged_block_count = self._verify_kv(may_keep_kv=not mismatch)
        if mismatch == WEIGHTS and not shim.get_step_status():
            is_intact = self._scrubber.are_weights_intact()
            if not (is_intact or is_fault_pending()):
                raise RetryRefusedError("the weights were corrupted before the last baseline")
        self._scrubber.clear_mismatches()
        self._timer.end_phase("verify")
        if not request_count:  # the next step may come at any time
            self._timer.cancel()
        return request_count, damaged_block_count
