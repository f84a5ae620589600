"""Step retry for the one worker of the `uni` executor, which is in the engine core's process."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from concordia_retry import shim
from concordia_retry.gpu_state import is_fault_pending
from concordia_retry.retry import StepRetry

from .runner import holds_step_tensors
from .runner_state import RunnerState
from .scheduling import StepTracker


class LocalWorker(RunnerState, StepRetry):
    def __init__(
        self, core: Any, kv_cache_config: Any, get_tracker: Callable[[], StepTracker]
    ) -> None:
        self._core, self._executor, self._get_tracker = core, core.model_executor, get_tracker
        self.kv_loss_count = 0
        super().__init__(self._executor.driver_worker.worker.model_runner, kv_cache_config)
        self.save_baseline()
        self.install_output_check()

    def is_fault_pending(self) -> bool:
        return is_fault_pending()

    def is_standby_pending(self) -> bool:
        return shim.is_standby_pending()

    def finish_call(self) -> None:
        self.recover()
        if shim.get_step_status() & shim.BASELINE_STALE and self._release_step_tensors():
            self.save_baseline()
        self.recover()

    def _get_scheduled_step(self) -> tuple[int, int]:
        tracker = self._get_tracker()
        return tracker.scheduled_step_number, tracker.scheduled_token_count

    def _is_sleeping(self) -> bool:
        return bool(self._executor.is_sleeping)

    def _is_check_due(self) -> bool:
        return self._baseline.is_check_due(len(self._core.batch_queue or ()))

    def _release_step_tensors(self) -> bool:
        if holds_step_tensors(self._runner):
            return False
        for future, *_ in self._core.batch_queue or ():
            if getattr(future, "async_output", None):
                with suppress(Exception):  # the future raises it again in its step
                    future.result()
                future.async_output = None
        return not is_fault_pending()  # a failed future holds its tensors

    def _discard_steps(self) -> int:
        request_count = self._get_tracker().discard_steps()
        self._reset_runner()
        return request_count

    def _verify_kv(self, may_keep_kv: bool) -> int:
        tracker = self._get_tracker()
        unusable_ids, damaged_block_count = self._pool.verify_rows(tracker.accepted_step_number)
        block_ids = unusable_ids if may_keep_kv else range(self._pool.block_count)
        self.kv_loss_count += bool(tracker.evict_blocks(block_ids) or damaged_block_count)
        return damaged_block_count
