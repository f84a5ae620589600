"""Runs the steps of vLLM's engine core under step retry."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

from concordia_retry import shim
from concordia_retry.errors import OutputDamagedError, absorb_error

from .scheduling import StepTracker


class Workers(Protocol):
    """The GPU side: `LocalWorker` or `RemoteWorkers`. `GpuState` describes most of the methods."""

    kv_loss_count: int  # retries that found KV damaged or missing

    def begin_step(self) -> None: ...
    def end_step(self) -> int: ...
    def must_discard_step(self) -> bool: ...
    def is_fault_pending(self) -> bool: ...
    def is_standby_pending(self) -> bool: ...
    def recover(self) -> None: ...
    def prepare_for_idle(self) -> None: ...

    def finish_call(self) -> None:
        """Recovers, and saves a baseline if work outside steps has made it stale."""


class EngineCoreRetry:
    def __init__(
        self, core: Any, kv_cache_config: Any, create_workers: Callable[..., Workers]
    ) -> None:
        self._core = core
        self._tracker = StepTracker()
        self.workers = create_workers(core, kv_cache_config, self._get_tracker)

    def run_step(self, step_function: Callable[[Any], Any]) -> Any:
        workers = self.workers
        self._get_tracker()
        workers.begin_step()
        try:
            result = step_function(self._core)
        except Exception as error:
            absorb_error(error, workers.is_fault_pending())
            result = {}, True
        finally:
            status = workers.end_step()
        if status & shim.FAULT_PENDING:
            workers.recover()
        if not (self._core.batch_queue or self._core.scheduler.has_requests()):
            workers.prepare_for_idle()
        return result

    def run_between_steps(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For calls that may change the GPU's state. The shim journals their work."""
        workers = self.workers
        workers.recover()
        kv_loss_count = workers.kv_loss_count
        try:
            result = function(*args, **kwargs)
        finally:
            workers.finish_call()
        if workers.kv_loss_count != kv_loss_count:
            raise OutputDamagedError(
                "a GPU fault damaged the KV pool during this call, which may have read it; "
                "the engine has recovered"
            )
        return result

    @contextmanager
    def log_error_detail(self, original: Callable[[Any], Any], output: Any) -> Iterator[None]:
        """A step that is about to be retried is no reason to log the batch as an error."""
        try:
            yield
        except Exception:
            with nullcontext() if self.workers.is_fault_pending() else original(output):
                raise

    def _get_tracker(self) -> StepTracker:
        """The scheduler is created after the KV cache. Until then, the tracker's counts are 0."""
        if not self._tracker.is_attached and hasattr(self._core, "scheduler"):
            workers = self.workers
            self._tracker.attach_core(
                self._core, workers.must_discard_step, workers.is_standby_pending
            )
        return self._tracker
