"""Keeps one process's log within the budget. A full log opens a gap, and is tried again later."""

import time
from collections.abc import Callable
from functools import partial

from concordia.engine.messages import PrepareResult
from concordia.settings import Settings
from concordia.supervisor.checkpoint.budget import MemoryBudget
from concordia.supervisor.checkpoint.checkpointer import Checkpointer, LogFullError
from concordia.supervisor.shim import Shim
from interpose.protocol import Kind

LOG_FULL_REASON = "the log is full: raise CONCORDIA_LOG_BUDGET, or free GPU memory"

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 60.0
_MIN_FREED_BYTES = 16 << 20
_MIN_GROWTH_BYTES = 32 << 20


class BoundedLog:
    def __init__(
        self, shim: Shim, checkpointer: Checkpointer, budget: MemoryBudget, settings: Settings
    ) -> None:
        self._shim, self._checkpointer = shim, checkpointer
        self._budget, self._settings = budget, settings
        self.has_checkpoint = False
        self.has_grown = False  # the last commit took it well beyond its largest size
        self._peak_bytes = 0
        self.full_at = 0.0  # when memory last did not fit in an empty log; 0 once it has fit
        self._has_precopy = False  # the open transaction holds one
        self._retry_delay = 0.0
        self._failed_excess_bytes = 0  # `_get_excess_bytes` at that time
        self._engine_seconds = 0.0  # spent on attempts since the log was last committed or cleared
        self._has_reported_low_budget = False

    def get_retry_time(self) -> float:
        """For a full log. Failed attempts stay within `max_overhead`, unless memory was freed."""
        max_excess_bytes = min(0, self._failed_excess_bytes - _MIN_FREED_BYTES)
        is_expected_to_fit = self._get_excess_bytes() <= max_excess_bytes
        return self.full_at + (0 if is_expected_to_fit else self._retry_delay)

    def prepare(self, barrier_id: int, hold: bool) -> PrepareResult | None:
        """Returns None if the log was full or the engine died."""
        return self._append_pages(partial(self._checkpointer.prepare, barrier_id, hold))

    def precopy_pages(self) -> None:
        """Fills a full log while the program runs. Once all pages fit, it is no longer full."""
        if result := self._append_pages(self._checkpointer.precopy_pages):
            self._retry_delay = 0  # an interrupted copy continues at once
            if result.is_complete:
                self.full_at, self._has_precopy = 0, True

    def commit(self, barrier_id: int) -> bool:
        try:
            if not self._checkpointer.commit(barrier_id):
                return False
        except LogFullError:
            self._handle_cleared_log()
            return False
        self.has_checkpoint, self._has_precopy = True, False
        self._engine_seconds = self._retry_delay = self.full_at = 0
        log_bytes = self._checkpointer.log_bytes
        self.has_grown = log_bytes >= self._peak_bytes + _MIN_GROWTH_BYTES
        self._peak_bytes = max(self._peak_bytes, log_bytes)
        self._budget.update_journal_limit()
        return True

    def clear(self) -> None:
        """Frees its memory for another process. It does not count as full."""
        self._checkpointer.clear_log()
        self._open_gap()

    def _append_pages(self, append: Callable[[int], PrepareResult | None]) -> PrepareResult | None:
        """`append` gets the log's limit in bytes."""
        start_time, limit = time.monotonic(), self._budget.get_log_limit()
        try:
            result, is_full = append(limit), False
        except LogFullError:
            result, is_full = None, True
        self._engine_seconds += time.monotonic() - start_time
        self._report_low_budget(limit)
        # Another process may have taken the same free memory meanwhile.
        if result and self._budget.get_log_limit() < min(limit, self._checkpointer.log_bytes):
            self._checkpointer.clear_log()
            result, is_full = None, True
        if is_full:
            self._handle_cleared_log()
        return result

    def _get_excess_bytes(self) -> int:
        return self._checkpointer.covered_bytes - self._budget.get_log_limit()

    def _handle_cleared_log(self) -> None:
        """If the log held a checkpoint or a precopy, the next attempt may fit in its space, so
        there is no delay.
        """
        if not (self.has_checkpoint or self._has_precopy):
            delay = max(self._engine_seconds / self._settings.max_overhead, _MIN_RETRY_SECONDS)
            if self._shim.level == "step retry":  # a server's memory rarely changes
                delay = max(delay, 2 * self._retry_delay)
            self._retry_delay = min(delay, _MAX_RETRY_SECONDS)
            self.full_at, self._failed_excess_bytes = time.monotonic(), self._get_excess_bytes()
        self._open_gap()

    def _open_gap(self) -> None:
        self._shim.send_command(Kind.OPEN_GAP, reason=LOG_FULL_REASON)
        self.has_checkpoint = self._has_precopy = False
        self._engine_seconds = 0

    def _report_low_budget(self, limit: int) -> None:
        """Pages of zeros take no space, so the memory may still fit."""
        if self._has_reported_low_budget:
            return
        if (memory_bytes := self._checkpointer.covered_bytes) > limit:
            self._has_reported_low_budget = True
            self._shim.emit("low_budget", budget_bytes=max(0, limit), memory_bytes=memory_bytes)
