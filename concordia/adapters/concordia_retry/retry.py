"""The recovery loop, and step retry for an engine that has one GPU in its own process."""

from collections.abc import Callable
from typing import Any, NoReturn

from . import shim
from .baseline import Baseline
from .errors import RetryRefusedError
from .gpu_state import GpuState, is_fault_pending
from .kv_pool import KVPool


class RecoveryLoop:
    """Calls `retry_steps` while a fault is pending. An exception from it is a final refusal."""

    def __init__(
        self,
        retry_steps: Callable[[], None],
        is_pending: Callable[[], bool] = is_fault_pending,
        report_refusal: Callable[[str], object] | None = None,  # the default reports to the shim
    ) -> None:
        self._retry_steps, self._is_pending = retry_steps, is_pending
        self._report_refusal = report_refusal or shim.refuse_retry
        self.refusal: RetryRefusedError | None = None

    def recover(self) -> None:
        if self.refusal:
            raise self.refusal
        while self._is_pending():
            try:
                self._retry_steps()
            except Exception as error:
                self.refuse_retry(error)

    def refuse_retry(self, error: Exception) -> NoReturn:
        reason = str(error) if isinstance(error, RetryRefusedError) else repr(error)
        self.refusal = RetryRefusedError(f"cannot recover from a GPU fault: {reason}")
        self._report_refusal(reason)
        raise self.refusal from error


class StepRetry(GpuState):
    """Recovers by itself, before each step."""

    def __init__(self, pool: KVPool, baseline: Baseline, device: Any) -> None:
        super().__init__(pool, baseline, device)
        self._recovery_loop = RecoveryLoop(self.retry_steps)

    def recover(self) -> None:
        """Call between steps. Does nothing unless a fault is pending."""
        self._recovery_loop.recover()

    def _prepare_step(self) -> None:
        self.recover()
        super()._prepare_step()
        self.recover()
