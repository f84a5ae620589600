"""Step retry in a worker process. It serves the requests of `RemoteWorkers`."""

import threading
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from concordia_retry import shim
from concordia_retry.errors import RetryRefusedError, UnsupportedError
from concordia_retry.gpu_state import is_fault_pending
from concordia_retry.retry import RecoveryLoop
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import AsyncModelRunnerOutput

from ..runner import holds_step_tensors
from ..runner_state import RunnerState
from .messages import CoreState, ParityShape, RebuildTask, Reply, RetryResult, SealTask
from .parity.store import ParityStore

REBUILD_TASKS_PER_STEP = 16  # a whole rebuild can take longer than CONCORDIA_HANG_TIMEOUT


class _DeferredReply(AsyncModelRunnerOutput):  # type: ignore[misc]
    """vLLM calls `get_output` in its output thread, and keeps this object until the next one."""

    def __init__(self, output: Any, create_reply: Callable[[list[Any]], Reply]) -> None:
        self._outputs, self._create_reply = [output], create_reply

    def get_output(self) -> Reply:
        return self._create_reply(self._outputs)

    def get_kv_connector_output(self) -> None:
        """Abstract in 0.36. Step retry supports no connector."""


class RankRetry(RunnerState):
    """It recovers only on request, since all ranks must resume at the same step."""

    def __init__(self, wrapper: Any, kv_cache_config: Any) -> None:
        self._wrapper, self._core_state = wrapper, CoreState()
        self._scheduled_token_count = self._request_count = 0
        self._needs_baseline = False
        self._result = RetryResult(unusable_block_ids=set())
        self._parity_store: ParityStore | None = None
        self._pending_output_count, self._output_condition = 0, threading.Condition()
        self._recovery_loop = RecoveryLoop(self.retry_steps)
        super().__init__(wrapper.worker.model_runner, kv_cache_config)

    def handle_request(self, core_state: CoreState, name: str, *args: Any) -> Any:
        self._core_state = core_state
        value, error = _call_catching(getattr(self, name), *args)
        return value if isinstance(value, _DeferredReply) else self._create_reply(value, error)

    def execute_model(self, scheduler_output: Any, seal_tasks: Sequence[SealTask] = ()) -> Any:
        def run_model(scheduler_output: Any) -> Any:
            if self._parity_store:
                self._parity_store.seal_chunks(seal_tasks)
            return self._wrapper.execute_model(scheduler_output)

        self._scheduled_token_count = scheduler_output.total_num_scheduled_tokens
        self.begin_step()
        return self._finish_step(run_model, scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        self._may_scrub = not self._begin_step()
        return self._finish_step(self._wrapper.sample_tokens, grammar_output)

    def synchronize_device(self) -> None:
        torch.cuda.synchronize()

    def repair_tokens(self) -> None:
        if not self._wrapper.global_rank:
            shim.start_repair("a step's tokens, on which the ranks disagree")

    def get_status(self) -> None:
        """Every reply has it."""

    def prepare_baseline(self) -> bool:
        """Returns whether this rank can save one. If any cannot, a later inspection repeats it."""
        self._is_inspection_due |= self._needs_baseline
        self._needs_baseline = False
        return self._release_step_tensors()

    def commit_baseline(self) -> None:
        """Returns once every rank has saved its baseline, or a fault has come."""
        self._is_inspection_due = False
        self.save_baseline(may_have_new_weights=bool(shim.get_step_status() & shim.BASELINE_STALE))

    def recover(self, request_count: int, seed: int) -> RetryResult:
        self._request_count = request_count
        self._result = RetryResult(self._result.unusable_block_ids)
        self._wait_for_outputs()  # they must still see that a fault is pending
        self._recovery_loop.recover()
        # Each rank samples for itself, and may have drawn numbers in a step that others skipped.
        set_random_seed(seed)
        return self._result._replace(recovery_count=self._acknowledged_count)

    def create_parity_store(self, budget_bytes: int) -> ParityShape:
        self._parity_store = ParityStore(self._pool, self._runner.device, budget_bytes)
        return self._parity_store.shape

    def warm_up_parity_store(self) -> None:
        assert self._parity_store
        self._parity_store.warm_up()

    def rebuild_blocks(self, tasks: Sequence[RebuildTask]) -> set[int]:
        """Call after `recover`. Returns the ids of the blocks that are still unusable."""
        assert self._parity_store
        try:
            for start in range(0, len(tasks), REBUILD_TASKS_PER_STEP):
                self._begin_step()  # restarts the hang timer. A fault drops a step's work
                self._parity_store.rebuild_blocks(tasks[start : start + REBUILD_TASKS_PER_STEP])
            if any(each.lost_rank == self._wrapper.global_rank for each in tasks):
                self._verify_kv(may_keep_kv=True)
        finally:
            self._end_step()
        return self._result.unusable_block_ids

    def refuse_retry(self, reason: str) -> None:
        if not self._recovery_loop.refusal:
            shim.refuse_retry(reason)

    def _update_baseline(self, new_allocation: str | None) -> None:
        self._needs_baseline = True

    def _finish_step(self, function: Callable[[Any], Any], argument: Any) -> Any:
        try:
            output = None if is_fault_pending() else function(argument)
        finally:
            self.end_step()
        if not isinstance(output, AsyncModelRunnerOutput):
            return output
        with self._output_condition:
            self._pending_output_count += 1
        return _DeferredReply(output, self._create_output_reply)

    def _create_output_reply(self, outputs: list[Any]) -> Reply:
        """Empties `outputs`, which frees the step's tensors."""
        self._begin_step()  # for the hang timeout
        result, error = _call_catching(self._check_output, outputs)
        self._end_step()
        value, checksums = result or (None, ())
        reply = self._create_reply(None if self._wrapper.global_rank else value, error)
        with self._output_condition:
            self._pending_output_count -= 1
            self._output_condition.notify()
        return reply._replace(checksums=checksums)

    def _check_output(self, outputs: list[Any]) -> tuple[Any, list[int]]:
        output = outputs.pop()
        value = output.get_output()
        self.must_discard_step()
        return value, output.checksums

    def _create_reply(self, value: Any, error: str | None) -> Reply:
        status, is_pending = shim.get_step_status(), shim.is_standby_pending()
        return Reply(value, error, status, self._needs_baseline, is_standby_pending=is_pending)

    def _wait_for_outputs(self) -> None:
        with self._output_condition:
            self._output_condition.wait_for(lambda: not self._pending_output_count)

    def _get_scheduled_step(self) -> tuple[int, int]:
        return self._core_state.scheduled_step_number, self._scheduled_token_count

    def _is_sleeping(self) -> bool:
        return self._core_state.is_sleeping

    def _is_log_full(self, status: int) -> bool:
        return self._core_state.is_log_full or super()._is_log_full(status)

    def _is_check_due(self) -> bool:
        return self._baseline.is_check_due(self._pending_output_count)

    def _release_step_tensors(self) -> bool:
        if holds_step_tensors(self._runner):
            return False
        self._wait_for_outputs()
        return not is_fault_pending()

    def _discard_steps(self) -> int:
        self._reset_runner()
        return self._request_count

    def _verify_kv(self, may_keep_kv: bool) -> int:
        block_ids, damaged_block_count = self._pool.verify_rows(
            self._core_state.accepted_step_number
        )
        self._result = RetryResult(
            set(block_ids),
            self._result.damaged_block_count + damaged_block_count,
            self._result.may_keep_kv and may_keep_kv,
        )
        return damaged_block_count


def _call_catching(function: Callable[..., Any], *args: Any) -> tuple[Any, str | None]:
    """Returns the function's result, or a description of its exception."""
    try:
        return function(*args), None
    except (RetryRefusedError, UnsupportedError) as error:
        return None, str(error.__cause__ or error)
    except Exception as error:
        description = traceback.format_exc()
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
        return None, description
