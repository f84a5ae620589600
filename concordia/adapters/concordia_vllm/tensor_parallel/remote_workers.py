"""The engine core's side of step retry with worker processes."""

import secrets
import sys
from collections.abc import Callable, Sequence
from typing import Any

from concordia_retry import shim
from concordia_retry.errors import ExplainedError, OutputDamagedError, RetryRefusedError
from concordia_retry.retry import RecoveryLoop

from ..scheduling import StepTracker
from .messages import RPC_METHOD, CoreState, Reply, RetryResult
from .parity.remote_stores import create_remote_stores
from .plain_calls import call_workers

_STEP_METHODS = ("execute_model", "sample_tokens")
_TOKEN_CHECKSUMS = slice(2)  # the rest are of log-probabilities, which no later step uses
_MAX_RETRY_ROUNDS = 100  # each but the first needs another fault


class WorkerError(ExplainedError, RuntimeError):
    """A request raised an exception in a worker."""


class RemoteWorkers:
    """Every worker must have its `RankRetry` already."""

    def __init__(
        self, core: Any, kv_cache_config: Any, get_tracker: Callable[[], StepTracker]
    ) -> None:
        self._executor, self._get_tracker = core.model_executor, get_tracker
        self._collective_rpc = self._executor.collective_rpc
        # It acts on the newest replies, and sends no request for the status.
        self._recovery_loop = RecoveryLoop(
            self._retry_steps, lambda: self._is_fault_reported, self._report_refusal
        )
        self._is_fault_reported = self._needs_baseline = self._has_step_failed = False
        self._do_outputs_differ = self._do_tokens_differ = self._is_baseline_stale = False
        self._step_timeout: float | None = None  # vLLM's own
        self._is_idle, self._is_log_full, self._is_standby_pending = True, False, False
        self.kv_loss_count, self._block_count = 0, kv_cache_config.num_blocks
        self._parity = create_remote_stores(
            core, kv_cache_config, get_tracker, self._call_with_timeout
        )
        self._call_workers("commit_baseline")
        self._call_workers("install_output_check")
        self._executor.collective_rpc = self._send_rpc

    def begin_step(self) -> None:
        if self._is_idle or self._is_fault_reported or self._recovery_loop.refusal:
            self.recover()
        self._is_idle = False
        if self._needs_baseline:
            self._save_baseline()

    def end_step(self) -> int:
        return shim.FAULT_PENDING if self._is_fault_reported else 0

    def must_discard_step(self) -> bool:
        """A kernel of one rank's next step can overwrite the NCCL buffers from which a peer still
        reads this step's logits. The ranks' outputs then differ before the fault shows.
        """
        if self._do_outputs_differ and not self._is_fault_reported:
            self._call_with_timeout("synchronize_device")
        if self._do_tokens_differ and not self._is_fault_reported:
            self._call_with_timeout("repair_tokens")
            if not self._is_fault_reported:
                raise OutputDamagedError("the ranks have sampled different tokens")
        self._do_outputs_differ = False
        return self._is_fault_reported

    def is_fault_pending(self) -> bool:
        may_hang = self._has_step_failed or sys.exc_info()[0] is TimeoutError
        if not (self._is_fault_reported or self._executor.is_failed or may_hang):
            self._call_with_timeout("get_status")
        return self._is_fault_reported

    def is_standby_pending(self) -> bool:
        """In any rank, by the newest replies. An empty step has replies too."""
        return self._is_standby_pending

    def recover(self) -> None:
        self.is_fault_pending()
        self._recovery_loop.recover()

    def prepare_for_idle(self) -> None:
        self._is_idle = True
        self._call_workers("prepare_for_idle")
        if self._needs_baseline:
            self._save_baseline()
        self._recovery_loop.recover()

    def finish_call(self) -> None:
        self.recover()
        if self._is_baseline_stale:
            self._save_baseline()

    def aggregate(self, replies: Sequence[Reply], output_rank: int = 0) -> Any:
        """vLLM calls it with a step's replies, as it would a KV connector's aggregator."""
        first = replies[0].checksums
        for checksums in (each.checksums for each in replies if each.checksums != first):
            self._do_outputs_differ = True
            self._do_tokens_differ |= checksums[_TOKEN_CHECKSUMS] != first[_TOKEN_CHECKSUMS]
        try:
            return self._read_replies(replies)[output_rank]
        except WorkerError as error:
            # The other ranks wait for that rank's collectives, so no later reply may ever come.
            self._has_step_failed = True
            while self._executor.futures_queue:
                self._executor.futures_queue.pop().set_exception(error)
            raise

    def _send_rpc(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        if method not in _STEP_METHODS:
            return call_workers(self._collective_rpc, method, *args, **kwargs)
        self._step_timeout = kwargs.get("timeout")
        kwargs["args"] = self._get_core_state(), method, *kwargs["args"]
        if self._parity and method == "execute_model":
            kwargs["args"] += (self._parity.index.select_seal_tasks(),)
        return self._collective_rpc(RPC_METHOD, *args, **kwargs | {"kv_output_aggregator": self})

    def _call_workers(self, name: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """It first takes the replies of the steps in flight."""
        return self._read_replies(self._send_request(name, *args, timeout=timeout))

    def _call_with_timeout(self, name: str, *args: Any) -> list[Any]:
        return self._call_workers(name, *args, timeout=self._step_timeout)

    def _send_request(self, name: str, *args: Any, timeout: float | None = None) -> Sequence[Reply]:
        replies: list[Reply] = self._collective_rpc(
            RPC_METHOD, timeout, args=(self._get_core_state(), name, *args)
        )
        self._is_baseline_stale = _has_status(replies, shim.BASELINE_STALE)
        return replies

    def _read_replies(self, replies: Sequence[Reply]) -> list[Any]:
        """Ignores errors while a fault is pending: host code can fail on dropped work's output."""
        self._is_fault_reported |= _has_status(replies, shim.FAULT_PENDING)
        self._is_log_full = _has_status(replies, shim.LOG_FULL)
        self._is_standby_pending = any(each.is_standby_pending for each in replies)
        self._needs_baseline = any(each.needs_baseline for each in replies)
        if not self._is_fault_reported:
            _raise_first_error(replies, WorkerError)
        return [each.value for each in replies]

    def _get_core_state(self) -> CoreState:
        tracker = self._get_tracker()
        return CoreState(
            tracker.scheduled_step_number,
            tracker.accepted_step_number,
            self._executor.is_sleeping,
            self._is_log_full,
        )

    def _save_baseline(self) -> None:
        if all(self._call_workers("prepare_baseline")):
            self._call_workers("commit_baseline")
        self._recovery_loop.recover()

    def _report_refusal(self, reason: str) -> None:
        if not self._executor.is_failed:
            self._call_with_timeout("refuse_retry", reason)

    def _retry_steps(self) -> None:
        tracker = self._get_tracker()
        results = self._recover_ranks(tracker.discard_steps())
        self._is_fault_reported = self._do_outputs_differ = self._do_tokens_differ = False
        self._is_standby_pending = True
        ids_by_rank = [each.unusable_block_ids for each in results]
        self.kv_loss_count += any(map(tracker.has_cached_block, ids_by_rank))
        if self._parity:
            self._parity.index.discard_steps()
            ids_by_rank = self._parity.rebuild_blocks(ids_by_rank, lambda: self._is_fault_reported)
        if not self._is_fault_reported:  # else this is repeated, and finds those blocks again
            tracker.evict_blocks(set().union(*ids_by_rank))

    def _recover_ranks(self, request_count: int) -> list[RetryResult]:
        """A rank that has acknowledged one recovery more than its peers would wait for collectives
        that they drop, so this repeats until the counts are equal.
        """
        for _ in range(_MAX_RETRY_ROUNDS):
            replies = self._send_request("recover", request_count, secrets.randbits(32))
            _raise_first_error(replies, RetryRefusedError)
            results: list[RetryResult] = [each.value for each in replies]
            self.kv_loss_count += any(each.damaged_block_count for each in results)
            if not all(each.may_keep_kv for each in results):
                evicted_count = self._get_tracker().evict_blocks(range(self._block_count))
                self.kv_loss_count += bool(evicted_count)
            is_pending = _has_status(replies, shim.FAULT_PENDING)
            if not is_pending and len({each.recovery_count for each in results}) == 1:
                return results
        raise RetryRefusedError("the ranks have recovered from different numbers of faults")


def _has_status(replies: Sequence[Reply], flag: int) -> bool:
    return any(each.status & flag for each in replies)


def _raise_first_error(replies: Sequence[Reply], error_class: type[Exception]) -> None:
    for rank, reply in enumerate(replies):
        if reply.error:
            raise error_class(f"rank {rank}: {reply.error}")
