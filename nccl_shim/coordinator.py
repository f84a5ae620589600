"""The rank protocol, as a pure state machine from messages and the time to commands.

A checkpoint is a *round*. The ranks quiesce at counts that match on every channel, insert a
barrier there, and commit only once every rank's part is complete.

A recovery synchronizes twice. When all ranks are fenced, no round is open and each restores the
same checkpoint. When all are ready, each replays on its standby communicators, independently.

A rank can join a communicator before NCCL creates it. The recovery from a fault at that time starts
once the other ranks have joined too.

Any other situation disables recovery for the whole job, so no two ranks ever recover to different
checkpoints.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from nccl_shim.comms import Comm, Commands, CommRegistry, RankId, broadcast
from nccl_shim.messages import Channel, Counts, RankKind, RankMessage
from nccl_shim.spares import GpuRegistry

INITIAL_QUIESCE_TIMEOUT = 0.1  # seconds for which a quiesced thread waits for its peers
MAX_QUIESCE_TIMEOUT = 3.2
BACKOFF_FACTOR = 10
MEMBERSHIP_TIMEOUT = 30.0  # for the members of a communicator to all join, or all leave
RECOVERY_TIMEOUT = 120.0
_MISSING_RANKS_REASON = "a fault occurred while a communicator lacked ranks"
_RECOVERY_TRIGGER_KINDS = RankKind.ERROR_DETECTED, RankKind.FENCED, RankKind.SPARE_REQUESTED


@dataclass(eq=False)
class Round:
    id: int
    ranks: set[RankId]
    start_time: float
    counts: dict[RankId, Counts] = field(default_factory=dict)  # of the quiesced ranks
    has_barrier: bool = False
    prepared: set[RankId] = field(default_factory=set)
    is_log_full: bool = False  # in a prepared rank


@dataclass(eq=False)
class Recovery:
    ranks: set[RankId]
    start_time: float
    fenced: set[RankId] = field(default_factory=set)
    ready: set[RankId] = field(default_factory=set)
    spare_requests: dict[RankId, RankMessage] = field(default_factory=dict)  # without a reply


@dataclass
class Member:
    is_due: bool = False
    is_urgent: bool = False
    quiesce_timeout: float = INITIAL_QUIESCE_TIMEOUT
    backoff_until: float = 0
    activity: Round | Recovery | None = None
    disable_command: RankMessage | None = None
    deferred_messages: list[RankMessage] = field(default_factory=list)  # until all ranks join
    deferred_at: float = 0


class Coordinator:
    """Each returned iterator must be exhausted before the next call."""

    def __init__(self, hang_timeout: float | None = None) -> None:
        self._hang_timeout = hang_timeout
        self._comms = CommRegistry()
        self._gpus = GpuRegistry()
        self._members: defaultdict[RankId, Member] = defaultdict(Member)
        self._failed_creations: dict[int, int] = {}  # the NCCL rank that failed, by key
        self._round_count = 0
        self._now = 0.0

    def handle_message(self, rank: RankId, message: RankMessage, now: float) -> Commands:
        self._now = now
        member, comm = self._members[rank], self._comms.get(message.comm_key)
        activity = member.activity
        round_id = getattr(message, "round_id", None)
        current_round = (
            activity if isinstance(activity, Round) and activity.id == round_id else None
        )
        match message.kind:
            case RankKind.JOINED:
                yield from self._add_member(rank, message)
            case RankKind.CREATED if comm:
                comm.creating.discard(rank)
                comm.changed_at = now
            case RankKind.LEFT if comm:
                yield from self._remove_member(rank, [comm])
                yield rank, RankMessage(RankKind.ABORT_STANDBY, comm.key)
            case RankKind.EXITED:
                yield from self._handle_exit(rank, message)
            case _ if member.disable_command:
                pass
            case RankKind.PROTECTION_LOST:
                yield from self._disable_recovery(
                    rank, f"a rank of its job is unprotected: {message.reason}"
                )
            case kind if kind in _RECOVERY_TRIGGER_KINDS and self._is_job_forming(rank):
                member.deferred_at = member.deferred_at if member.deferred_messages else now
                member.deferred_messages.append(message)
            case RankKind.CHECKPOINT_DUE:
                member.is_due, member.is_urgent = True, member.is_urgent or message.is_urgent
                yield from self._start_round(rank)
            case RankKind.QUIESCED if current_round:
                yield from self._handle_quiesced(current_round, rank, message.counts)
            case RankKind.QUIESCE_ABORTED if current_round:
                yield from self._end_round(current_round, has_timed_out=message.has_timed_out)
            case RankKind.PREPARED if current_round:
                current_round.prepared.add(rank)
                current_round.is_log_full |= message.is_log_full
                if not message.is_complete or current_round.prepared == current_round.ranks:
                    yield from self._end_round(current_round, is_complete=message.is_complete)
            case RankKind.ERROR_DETECTED:
                yield from self._start_recovery(rank)
            case RankKind.FENCED:
                yield from self._start_recovery(rank)
                yield from self._assign_spares(rank, message)
                yield from self._handle_fenced(rank)
            case RankKind.SPARE_REQUESTED:
                yield from self._start_recovery(rank)
                yield from self._assign_spares(rank, message)
            case RankKind.READY if isinstance(activity, Recovery):
                activity.ready.add(rank)
            case RankKind.STANDBY_REQUESTED if comm:
                yield from comm.request_standby(rank, message.nccl_id)
            case RankKind.STANDBY_BUILT if comm:
                comm.record_standby_built(rank, message.generation)
        if isinstance(activity, Recovery) and member.activity is activity:
            yield from self._replay_if_ready(activity)
        if message.kind in (RankKind.JOINED, RankKind.LEFT, RankKind.EXITED):
            yield from self._handle_deferred_messages()

    def _handle_deferred_messages(self) -> Commands:
        for rank, member in list(self._members.items()):
            if member.deferred_messages and not self._is_job_forming(rank):
                messages, member.deferred_messages = member.deferred_messages, []
                for message in messages:
                    yield from self.handle_message(rank, message, self._now)

    def check_timeouts(self, now: float) -> Commands:
        self._now = now
        for comm in self._comms.values():
            is_overdue = now - comm.changed_at > MEMBERSHIP_TIMEOUT
            if is_overdue and not comm.is_complete and not comm.is_waiting_in_nccl:
                reason = "some ranks of a communicator have left it, or are not under concordia-run"
                yield from self._disable_recovery(min(comm.members.values()), reason)
        for rank, member in list(self._members.items()):
            match member.activity:
                case _ if member.deferred_messages:
                    if now - member.deferred_at > MEMBERSHIP_TIMEOUT:
                        yield from self._disable_recovery(rank, _MISSING_RANKS_REASON)
                case Recovery(start_time=start_time) if now - start_time > RECOVERY_TIMEOUT:
                    yield from self._disable_recovery(
                        rank, "a rank does not take part in the recovery"
                    )
                case Round(has_barrier=False, start_time=start_time) if self._is_hung(start_time):
                    yield from self._start_recovery(rank)
                case None if member.is_due:
                    yield from self._start_round(rank)

    def _is_hung(self, start_time: float) -> bool:
        """Whether the ranks have waited for one that is behind for longer than the hang timeout."""
        return self._hang_timeout is not None and self._now - start_time > self._hang_timeout

    # Membership.

    def _add_member(self, rank: RankId, message: RankMessage) -> Commands:
        self._gpus[rank] = message.gpu_uuid
        comm = self._comms.setdefault(
            message.comm_key, Comm(message.comm_key, message.size, self._now)
        )
        if comm.size != message.size or comm.members.setdefault(message.rank, rank) != rank:
            yield from self._disable_recovery(rank, "two communicators have the same id")
        comm.changed_at = self._now
        if message.is_creating:
            comm.creating.add(rank)
        if comm.is_complete:
            yield from broadcast(comm.members.values(), RankMessage(RankKind.ALL_JOINED, comm.key))
        if (failed_rank := self._failed_creations.get(comm.key)) is not None:
            yield from self._disable_recovery(
                rank, "a rank of its job has failed during its creation of a communicator"
            )
            yield rank, RankMessage(RankKind.MEMBER_FAILED, comm.key, rank=failed_rank)
        job = [self._members[each] for each in self._comms.find_job(rank)]
        if disable_command := next(
            (each.disable_command for each in job if each.disable_command), None
        ):
            yield from self._disable_recovery(rank, disable_command.reason)
        yield from self._interrupt_activity(rank)

    def _remove_member(self, rank: RankId, comms: list[Comm]) -> Commands:
        yield from self._interrupt_activity(rank)
        for comm in comms:
            self._comms.remove_member(comm, rank, self._now)

    def _interrupt_activity(self, rank: RankId) -> Commands:
        for each in sorted(self._comms.find_job(rank)):
            match self._members[each].activity:
                case Round() as round_:
                    yield from self._end_round(round_)
                case Recovery():
                    yield from self._disable_recovery(
                        rank, "a communicator changed during the recovery"
                    )

    def _handle_exit(self, rank: RankId, message: RankMessage) -> Commands:
        comms = self._comms.find_comms({rank})
        if message.has_failed:
            yield from self._disable_recovery(rank, f"a rank of its job {message.reason}")
            for comm in comms:
                yield from comm.report_failure(rank)
                if comm.is_forming:
                    self._failed_creations[comm.key] = comm.get_nccl_ranks(rank)[0]
        yield from self._remove_member(rank, comms)
        del self._members[rank]
        self._gpus.pop(rank, None)

    def _disable_recovery(self, rank: RankId, reason: str) -> Commands:
        for each in sorted(self._comms.find_job(rank)):
            member = self._members[each]
            if isinstance(member.activity, Round):
                yield from self._end_round(member.activity)
            if not member.disable_command:
                member.activity, member.is_due, member.deferred_messages = None, False, []
                member.disable_command = RankMessage(RankKind.DISABLE_RECOVERY, reason=reason)
                yield each, member.disable_command

    def _is_job_complete(self, job: set[RankId]) -> bool:
        return all(comm.is_complete for comm in self._comms.find_comms(job))

    def _is_job_forming(self, rank: RankId) -> bool:
        comms = self._comms.find_comms(self._comms.find_job(rank))
        incomplete_comms = [comm for comm in comms if not comm.is_complete]
        return bool(incomplete_comms) and all(comm.is_forming for comm in incomplete_comms)

    # Checkpoints.

    def _start_round(self, rank: RankId) -> Commands:
        job = self._comms.find_job(rank)
        members = [self._members[each] for each in job]
        # The rank whose checkpoints cost most determines the interval.
        is_due = all(each.is_due for each in members) or any(each.is_urgent for each in members)
        is_blocked = any(each.activity or each.backoff_until > self._now for each in members)
        if is_due and not is_blocked and self._comms.find_comms(job) and self._is_job_complete(job):
            self._round_count += 1
            round_ = Round(self._round_count, job, self._now)
            for each in sorted(job):
                self._members[each].activity = round_
                yield each, self._create_quiesce_command(round_, each, {})

    def _create_quiesce_command(self, round_: Round, rank: RankId, targets: Counts) -> RankMessage:
        timeout_ns = round(self._members[rank].quiesce_timeout * 1e9)
        return RankMessage(
            RankKind.QUIESCE, counts=targets, round_id=round_.id, timeout_ns=timeout_ns
        )

    def _handle_quiesced(self, round_: Round, rank: RankId, counts: Counts) -> Commands:
        """Ranks that are behind continue to the others' counts. They may overshoot on another
        channel, so this repeats until all counts match.
        """
        round_.counts[rank] = counts
        if round_.counts.keys() != round_.ranks:
            return
        max_counts: dict[Channel, int] = {}
        for each in round_.counts.values():
            max_counts |= {
                channel: max(n, max_counts.get(channel, 0)) for channel, n in each.items()
            }
        targets: defaultdict[RankId, dict[Channel, int]] = defaultdict(dict)
        for channel, count in sorted(max_counts.items()):
            comm = self._comms[channel.comm_key]
            yield from comm.record_channel(channel)
            for endpoint in comm.get_endpoints(channel):
                if round_.counts[endpoint].get(channel, 0) < count:
                    targets[endpoint][channel] = count
        for behind, target in sorted(targets.items()):
            del round_.counts[behind]
            yield behind, self._create_quiesce_command(round_, behind, target)
        round_.has_barrier, round_.start_time = not targets, self._now
        if round_.has_barrier:
            yield from broadcast(
                round_.ranks, RankMessage(RankKind.INSERT_ROUND_BARRIER, round_id=round_.id)
            )

    def _end_round(
        self, round_: Round, is_complete: bool = False, has_timed_out: bool = False
    ) -> Commands:
        for member in map(self._members.__getitem__, round_.ranks):
            member.activity, member.is_due, member.is_urgent = None, False, False
            if has_timed_out:  # the ranks may simply be that far apart
                member.backoff_until = self._now + BACKOFF_FACTOR * member.quiesce_timeout
                member.quiesce_timeout = min(2 * member.quiesce_timeout, MAX_QUIESCE_TIMEOUT)
        command = RankMessage(
            RankKind.END_ROUND,
            round_id=round_.id,
            should_commit=is_complete and not round_.is_log_full,
            is_log_full=is_complete and round_.is_log_full,
        )
        yield from broadcast(round_.ranks, command)

    # Recoveries.

    def _start_recovery(self, rank: RankId) -> Commands:
        activity, job = self._members[rank].activity, self._comms.find_job(rank)
        if isinstance(activity, Recovery):
            return
        if not self._is_job_complete(job):
            yield from self._disable_recovery(rank, _MISSING_RANKS_REASON)
            return
        if activity:
            yield from self._end_round(activity)
        recovery = Recovery(job, self._now)
        for each in job:
            self._members[each].activity = recovery
        yield from broadcast(job, RankMessage(RankKind.FORCE_FAULT))

    def _assign_spares(self, rank: RankId, message: RankMessage) -> Commands:
        """Replies once every rank has requested a spare GPU, or sent FENCED without a request."""
        recovery = self._members[rank].activity
        if not isinstance(recovery, Recovery):
            return
        if message.kind == RankKind.SPARE_REQUESTED:
            recovery.spare_requests[rank] = message
        if {rank, *recovery.fenced, *recovery.spare_requests} == recovery.ranks:
            yield from self._gpus.assign_spares(recovery.spare_requests)
            recovery.spare_requests.clear()

    def _handle_fenced(self, rank: RankId) -> Commands:
        recovery = self._members[rank].activity
        if not isinstance(recovery, Recovery):
            return
        is_retry = recovery.fenced == recovery.ranks  # its first attempt failed, as on a lost GPU
        recovery.fenced.add(rank)
        if recovery.fenced == recovery.ranks:
            yield from broadcast(
                [rank] if is_retry else recovery.ranks, RankMessage(RankKind.PROCEED)
            )

    def _replay_if_ready(self, recovery: Recovery) -> Commands:
        comms = self._comms.find_comms(recovery.ranks)
        if recovery.ready == recovery.ranks and all(comm.has_standby for comm in comms):
            for comm in comms:
                comm.reset_standby()
            for rank in recovery.ranks:
                self._members[rank].activity = None
            yield from broadcast(recovery.ranks, RankMessage(RankKind.PROCEED))
