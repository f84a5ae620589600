"""Schedules one process's checkpoint barriers, and turns each into a checkpoint.

A process that is a rank of a job only reports that one is due. The coordinator decides when to
insert the barrier, and whether to commit it.
"""

import time
from math import inf
from typing import NamedTuple

from concordia.engine.messages import PrepareResult
from concordia.settings import Settings
from concordia.supervisor.checkpoint.bounded_log import BoundedLog
from concordia.supervisor.checkpoint.checkpointer import Checkpointer
from concordia.supervisor.checkpoint.gap_policy import GapPolicy
from concordia.supervisor.checkpoint.interval_policy import IntervalPolicy
from concordia.supervisor.checkpoint.overhead import OverheadMeter
from concordia.supervisor.nccl.rank import Rank
from concordia.supervisor.shim import Shim
from interpose.protocol import Kind, State
from nccl_shim.messages import RankKind, RankMessage

_URGENT_INTERVAL = 0.005
_DECLINED_INTERVAL = 0.02
_BUDGET_POLL_INTERVAL = 0.25  # while the log is full, since another process may free memory
_MAX_AWAITED_ATTEMPTS = 4  # without a commit; the program then no longer waits


class _Attempt(NamedTuple):
    result: PrepareResult
    is_exceptional: bool
    is_early: bool
    is_load: bool  # it saved large uploads to new memory, as when weights load


class BarrierScheduler:
    def __init__(
        self,
        shim: Shim,
        checkpointer: Checkpointer,
        settings: Settings,
        log: BoundedLog,
        overhead: OverheadMeter,
    ) -> None:
        self._shim, self._checkpointer, self._settings = shim, checkpointer, settings
        self.log, self._overhead = log, overhead
        self._policy, self._gap_policy = IntervalPolicy(settings), GapPolicy()
        self._journal = checkpointer.shared_page.journal
        self.rank: Rank | None = None
        self.saved_until = time.monotonic()  # the last commit holds all work queued by this time
        self.requested_until = 0.0  # an operator is waiting for a checkpoint of this time
        self.is_behind_peers = False  # the other ranks have a newer checkpoint
        self._barrier_id = 0
        self._round_id = 0  # the coordinator's round for the last barrier; 0 once it has ended
        self._due_message: RankMessage | None = (
            None  # the CHECKPOINT_DUE message sent since the last round
        )
        self._requested_at = self._idle_since = time.monotonic()
        self._is_in_progress = False
        self._commits_locally = True  # False if the coordinator commits the last barrier
        self._should_hold = False
        self._result: PrepareResult | None = None  # the engine's reply for the last barrier
        self._untimed: dict[int, _Attempt] = {}  # by barrier, until its pause time is known
        self._copy_seconds = 0.0  # the total for large copies, at the last committed barrier
        self._barrier_copy_seconds = 0.0  # and at the last barrier
        self._is_exceptional = True  # whether the next checkpoint's cost is exempt from the debt
        self._is_journal_high = False
        self._closes_gap = False  # the last barrier was inserted in a gap
        self._is_early = False  # a gap or the journal caused the last barrier
        self._was_declined = False  # the last barrier, or the last round
        self._uncommitted_count = 0  # of barriers since the last commit
        self.update_backpressure()

    @property
    def is_commit_pending(self) -> bool:
        """Whether the shim may not have handled the last commit, which it answers with a time."""
        return bool(self._untimed)

    @property
    def _is_requested(self) -> bool:
        # A request for a baseline lasts until it is committed or rejected.
        has_failed = self.log.full_at >= self.requested_until and not self._must_reject_baseline
        return self.saved_until < self.requested_until and not has_failed

    @property
    def _must_reject_baseline(self) -> bool:
        """A server's steps would wait for an attempt, so only a precopy retries its full log."""
        return bool(self.log.full_at) and self._shim.level == "step retry"

    @property
    def needs_precopy(self) -> bool:
        """Whether to call `precopy_pages` when due, instead of `request_barrier`."""
        return self._must_reject_baseline and not self._is_requested

    @property
    def _is_log_blocked(self) -> bool:
        return bool(self.log.full_at) and self._get_urgent_time() > time.monotonic()

    @property
    def has_waiter(self) -> bool:
        """Whether something waits for the checkpoint that is under way."""
        return self._is_exceptional or self._is_journal_high

    def get_time_until_due(self) -> float | None:
        if (
            self._is_in_progress
            or self._round_id
            or self._shim.state not in (State.PROTECTED, State.GAP)
        ):
            return None
        due_time = self._get_urgent_time()
        # Under step retry, only the adapter requests checkpoints.
        if self._shim.level != "step retry" and not self._due_message and not self.log.full_at:
            due_time = min(due_time, self._idle_since + self._policy.interval)
        if due_time == inf or (self._due_message and self._due_message.is_urgent):
            return None
        timeout = max(0, due_time - time.monotonic())
        return min(timeout, _BUDGET_POLL_INTERVAL) if self.log.full_at else timeout

    def request_barrier(self) -> None:
        self._checkpointer.sync_engine()  # mapping new chunks now keeps that out of the pause
        if self.rank and self.rank.has_joined:
            is_urgent = self._get_urgent_time() <= time.monotonic()
            self._due_message = RankMessage(RankKind.CHECKPOINT_DUE, is_urgent=is_urgent)
            self.rank.send_message(self._due_message)
        elif self._must_reject_baseline:
            self._reject_baseline()
        else:
            self._insert_barrier()

    def precopy_pages(self) -> None:
        self.log.precopy_pages()
        self._idle_since = time.monotonic()

    def update_backpressure(self) -> None:
        """Lets the shim wait for a checkpoint only if that is expected to commit soon."""
        protected_seconds = self._shim.get_state_seconds().get("protected", {})
        self._gap_policy.record_protected_time(sum(protected_seconds.values()))
        may_wait = not (
            self._settings.strict_overhead
            or self.log.full_at
            or self._uncommitted_count > _MAX_AWAITED_ATTEMPTS
        )
        self._journal.is_log_full = bool(self.log.full_at)
        self._journal.waits_for_space = may_wait
        self._journal.waits_in_gap = may_wait and self._gap_policy.has_credit

    def handle_rank_message(self, message: RankMessage) -> None:
        match message.kind:
            case RankKind.INSERT_ROUND_BARRIER if self._must_reject_baseline:
                # All ranks must stop waiting in one round, so the coordinator rejects it.
                self._report_prepared(message.round_id, self._is_requested, is_log_full=True)
            case RankKind.INSERT_ROUND_BARRIER if self._is_in_progress or self._is_log_blocked:
                self._report_prepared(message.round_id, is_complete=False)
            case RankKind.INSERT_ROUND_BARRIER:
                self._round_id = message.round_id
                self._insert_barrier()
            case RankKind.END_ROUND:
                if message.should_commit and self._result:  # else its last checkpoint is current
                    self.is_behind_peers = True  # in case `_commit` raises during a recovery
                    self.is_behind_peers = not self._commit()
                    if self.is_behind_peers and self._shim.level == "step retry":
                        self._reject_baseline()  # its peers take part in no further round
                elif message.is_log_full:
                    if not self.log.full_at:  # its uncommitted pages may take a peer's budget
                        self.log.clear()
                    self._reject_baseline()
                self._was_declined = not message.should_commit
                self._round_id, self._due_message, self._idle_since = 0, None, time.monotonic()
            case RankKind.DISABLE_RECOVERY:
                self._shim.disable_protection(message.reason)
            case RankKind.JOINED | RankKind.LEFT:
                self._due_message = None

    def handle_journal_high_water(self, is_urgent: bool) -> None:
        """With `strict_overhead`, a journal that keeps filling opens a gap."""
        must_protect = is_urgent and not self._settings.strict_overhead
        self._is_journal_high |= must_protect or self._policy.has_credit

    def handle_declined(self, is_checkpoint_current: bool) -> None:
        self._policy.decay_debt(time.monotonic())
        if is_checkpoint_current:
            self.saved_until, self._is_journal_high = self._requested_at, False
        self._finish_attempt(hold=False)
        self._was_declined = not is_checkpoint_current
        # Under step retry it was not saving a baseline, and its journal may hold operations that
        # a peer's would lose.
        is_complete = is_checkpoint_current and self._shim.level != "step retry"
        self._report_prepared(self._round_id, is_complete)

    def handle_inserted(self, barrier_id: int) -> None:
        self._uncommitted_count += 1
        self._barrier_copy_seconds = self._overhead.seconds_by_cause["copies"]
        self._result = result = self.log.prepare(barrier_id, self._should_hold)
        is_complete = result is not None and result.is_complete
        needs_hold = result is not None and result.has_overflowed and not is_complete
        if is_complete and self._commits_locally:
            self.is_behind_peers &= not self._commit()
        elif needs_hold:
            self._request_pause_time(Kind.TIME_BARRIER)
        if self._closes_gap:
            self._gap_policy.record_attempt(time.monotonic() - self._requested_at)
        self._finish_attempt(hold=needs_hold)
        self._was_declined = False
        self._report_prepared(self._round_id, is_complete)

    def handle_pause_time(self, barrier_id: int, seconds: float) -> None:
        self._record_pause_time(barrier_id, seconds)
        del self._untimed[barrier_id]  # last, so that `concordia checkpoint` follows its event

    def _record_pause_time(self, barrier_id: int, seconds: float) -> None:
        result, is_exceptional, is_early, is_load = self._untimed[barrier_id]
        self._overhead.record_pause(seconds, is_early)
        if not seconds:  # a fault prevented the measurement
            return
        self._policy.record_attempt(seconds, result.dirty_bytes, result.rescan_count)
        if not result.is_complete:
            return
        self._policy.record_commit(time.monotonic(), is_exceptional, is_load)
        self._shim.emit(
            "checkpoint",
            number=barrier_id,
            pause_ms=round(seconds * 1e3, 3),
            interval_ms=round(self._policy.interval * 1e3, 3),
            scanned_bytes=result.scanned_bytes,
            dirty_bytes=result.dirty_bytes,
            drain_ms=round(result.drain_seconds * 1e3, 3),
        )

    def _get_urgent_time(self) -> float:
        """When a checkpoint is due, whatever the interval. It is infinite if none is."""
        if self._should_hold:  # pages that were copied while the program ran become stale
            return 0
        if self._is_requested:
            return self._idle_since + _URGENT_INTERVAL
        if self.log.full_at:
            return max(self.log.get_retry_time(), self._idle_since + _DECLINED_INTERVAL)
        due_time = 0 if self._is_journal_high else self._get_gap_due_time()
        return max(due_time, self._idle_since + self._get_retry_delay())

    def _get_gap_due_time(self) -> float:
        if self._shim.state != State.GAP or self.is_commit_pending:
            return inf
        if self._settings.strict_overhead or self._shim.level == "step retry":
            return inf
        gap_time = min(self._journal.gap_time_ns / 1e9, time.monotonic())
        return self._gap_policy.get_due_time(
            gap_time, self._journal.has_hole, self._policy.typical_cost
        )

    def _get_retry_delay(self) -> float:
        if self._uncommitted_count:
            backoff: float = _DECLINED_INTERVAL * 2 ** min(self._uncommitted_count - 1, 20)
            return min(backoff, self._policy.interval)
        return _DECLINED_INTERVAL if self._was_declined else _URGENT_INTERVAL

    def _insert_barrier(self) -> None:
        self._closes_gap = self._shim.state == State.GAP
        self._is_early = (self._closes_gap or self._is_journal_high) and not self._is_requested
        self._barrier_id += 1
        self._is_in_progress, self._requested_at, self._result = True, time.monotonic(), None
        self._commits_locally = not self._round_id
        self._is_exceptional |= self._closes_gap or self._is_requested
        self._shim.send_command(
            Kind.INSERT_BARRIER, barrier_id=self._barrier_id, round_id=self._round_id
        )

    def _reject_baseline(self) -> None:
        self.requested_until = 0
        self._shim.send_command(Kind.REJECT_BASELINE)

    def _report_prepared(self, round_id: int, is_complete: bool, is_log_full: bool = False) -> None:
        if self.rank and round_id:
            message = RankMessage(
                RankKind.PREPARED,
                round_id=round_id,
                is_complete=is_complete,
                is_log_full=is_log_full,
            )
            self.rank.send_message(message)

    def _finish_attempt(self, hold: bool) -> None:
        self._is_in_progress, self._idle_since, self._should_hold = False, time.monotonic(), hold

    def _commit(self) -> bool:
        is_first = not self.log.has_checkpoint
        if not self.log.commit(self._barrier_id):
            return False
        is_load = self.log.has_grown and self._barrier_copy_seconds > self._copy_seconds
        self._copy_seconds = self._barrier_copy_seconds
        self._request_pause_time(Kind.COMMIT_BARRIER, is_load)
        if is_first and self._shim.state == State.PROTECTED:
            self._shim.emit("protected")
        self.saved_until = self._requested_at
        self._is_exceptional = self._is_journal_high = False
        self._uncommitted_count = 0
        return True

    def _request_pause_time(self, kind: int, is_load: bool = False) -> None:
        assert self._result
        self._untimed[self._barrier_id] = _Attempt(
            self._result, self._is_exceptional, self._is_early, is_load
        )
        self._shim.send_command(kind, barrier_id=self._barrier_id)
