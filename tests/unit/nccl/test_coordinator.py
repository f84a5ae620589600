"""The rank protocol, against model ranks that fail and whose messages are delayed."""

import threading
from collections import Counter, deque
from queue import SimpleQueue

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from concordia.supervisor.nccl.router import LocalRouter
from nccl_shim.coordinator import (
    INITIAL_QUIESCE_TIMEOUT,
    MEMBERSHIP_TIMEOUT,
    RECOVERY_TIMEOUT,
    Coordinator,
)
from nccl_shim.messages import ALL_RANKS, Channel, RankMessage
from nccl_shim.messages import RankKind as Kind
from tests.support.toolkit import seeded

# Each communicator's members, by NCCL rank.
LAYOUTS = [{7: [0, 1]}, {7: [0, 1, 2]}, {7: [0, 1], 8: [2, 1]}, {7: [0, 1, 2], 8: [2, 0]}]
RANKS = st.integers(0, 2)
PROGRAM_LENGTH = 1000


class ModelRank:
    """What a shim and its supervisor do, without a GPU."""

    def __init__(self, number, layout, program):
        self.outbox, self.inbox = deque(), deque()
        self.comms = {key: members for key, members in layout.items() if number in members}
        self.program = deque(each for each in program if number in get_endpoints(layout, each))
        self.counts, self.checkpoint = Counter(), {}
        self.quiesce_command, self.is_quiesced, self.pending_barrier, self.prepared = (
            None,
            False,
            None,
            None,
        )
        self.phase, self.recoveries = "running", []
        self.standby_comms = {}
        for key, members in self.comms.items():
            self.outbox.append(
                RankMessage(Kind.JOINED, key, rank=members.index(number), size=len(members))
            )
        self.create_standby()

    def create_standby(self):
        self.standby_comms = {}
        self.outbox.extend(
            RankMessage(Kind.STANDBY_REQUESTED, key, nccl_id=b"id") for key in self.comms
        )

    def submit_operation(self):
        if self.phase == "running" and not self.is_quiesced and self.program:
            self.counts[self.program.popleft()] += 1
            self.quiesce_if_reached()

    def quiesce_if_reached(self):
        if self.quiesce_command and all(
            self.counts[key] >= n for key, n in self.quiesce_command.counts.items()
        ):
            self.is_quiesced = True
            self.outbox.append(
                RankMessage(
                    Kind.QUIESCED, round_id=self.quiesce_command.round_id, counts={**self.counts}
                )
            )

    def end_quiesce(self):
        self.quiesce_command, self.is_quiesced = None, False

    def time_out(self):
        if self.is_quiesced:
            self.outbox.append(
                RankMessage(
                    Kind.QUIESCE_ABORTED, round_id=self.quiesce_command.round_id, has_timed_out=True
                )
            )
            self.end_quiesce()

    def detect_fault(self):
        if self.phase == "running":
            self.phase = "faulted"
            self.outbox.append(RankMessage(Kind.ERROR_DETECTED))

    def retry_recovery(self):
        """As when its standby turns out to be on a lost GPU."""
        if self.phase == "restoring":
            self.phase = "faulted"
            self.create_standby()

    def advance(self, is_complete=True):
        if self.pending_barrier:
            self.prepared = self.pending_barrier if is_complete else None
            self.outbox.append(
                RankMessage(
                    Kind.PREPARED, round_id=self.pending_barrier[0], is_complete=is_complete
                )
            )
            self.pending_barrier = None
        elif self.phase == "faulted":
            self.phase = "fenced"
            self.outbox.append(RankMessage(Kind.FENCED))
        elif self.phase == "restoring" and self.standby_comms.keys() == self.comms.keys():
            self.phase = "ready"
            self.outbox.append(RankMessage(Kind.READY))

    def execute_command(self, command):
        match command.kind:
            case _ if self.phase in ("unprotected", "dead"):
                pass
            case Kind.QUIESCE:
                self.quiesce_command, self.is_quiesced = command, False
                self.quiesce_if_reached()
            case Kind.INSERT_ROUND_BARRIER if self.is_quiesced and self.phase == "running":
                self.pending_barrier = command.round_id, {**self.counts}
                self.end_quiesce()
            case Kind.INSERT_ROUND_BARRIER:
                self.outbox.append(RankMessage(Kind.PREPARED, round_id=command.round_id))
            case Kind.END_ROUND:
                if command.should_commit:
                    number, self.checkpoint = self.prepared
                    assert number == command.round_id
                self.prepared = self.pending_barrier = None
                self.end_quiesce()
            case Kind.FORCE_FAULT:
                self.detect_fault()
            case Kind.PROCEED if self.phase == "fenced":
                self.phase, self.restored = "restoring", self.checkpoint
            case Kind.PROCEED:
                assert self.phase == "ready"
                assert self.restored is self.checkpoint
                self.phase = "running"
                self.recoveries.append((self.checkpoint, self.standby_comms))
                self.create_standby()
            case Kind.BUILD_STANDBY:
                self.standby_comms[command.comm_key] = command.generation
                self.outbox.append(
                    RankMessage(Kind.STANDBY_BUILT, command.comm_key, generation=command.generation)
                )
            case Kind.REBUILD_STANDBY:
                self.outbox.append(
                    RankMessage(Kind.STANDBY_REQUESTED, command.comm_key, nccl_id=b"id")
                )
            case Kind.DISABLE_RECOVERY:
                self.phase = "unprotected"


def get_endpoints(layout, channel):
    members = layout[channel.comm_key]
    return members if channel.sender == ALL_RANKS else [members[n] for n in channel[1:]]


class Protocol(RuleBasedStateMachine):
    @initialize(layout=st.sampled_from(LAYOUTS), generator=st.randoms(use_true_random=True))
    def start_ranks(self, layout, generator):
        channels = [Channel(key, *pair) for key in layout for pair in ((), (0, 1), (1, 0))]
        program = generator.choices(channels, k=PROGRAM_LENGTH)
        numbers = sorted({number for members in layout.values() for number in members})
        self.layout, self.generator = layout, generator
        self.now, self.coordinator = 0.0, Coordinator()
        self.ranks = [ModelRank(number, layout, program) for number in numbers]
        if generator.random() < 0.9:  # mostly, nothing happens until all have joined
            self.run_until_idle()

    def get_rank(self, number):
        return self.ranks[number % len(self.ranks)]

    def queue_commands(self, commands):
        for number, command in list(commands):
            self.ranks[number].inbox.append(RankMessage.decode(command.encode()))

    def run_action(self, number, action, is_complete=True):
        rank = self.ranks[number]
        if action == "send" and rank.outbox:
            self.queue_commands(
                self.coordinator.handle_message(number, rank.outbox.popleft(), self.now)
            )
        elif action == "receive" and rank.inbox:
            rank.execute_command(rank.inbox.popleft())
        elif action == "work":
            rank.submit_operation()
        elif action == "advance" and rank.phase != "dead":
            rank.advance(is_complete)

    def run_until_idle(self):
        """Delivers every message. Ranks work only to reach their QUIESCE targets."""
        while True:
            for number, rank in enumerate(self.ranks):
                self.run_action(number, "advance")
                if rank.quiesce_command:
                    rank.submit_operation()
            is_catching_up = any(
                rank.quiesce_command and rank.phase == "running" for rank in self.ranks
            )
            if not is_catching_up and not any(rank.outbox or rank.inbox for rank in self.ranks):
                return
            for number in range(len(self.ranks)):
                self.run_action(number, "send"), self.run_action(number, "receive")

    @rule(steps=st.integers(1, 60))
    def take_random_steps(self, steps):
        for _ in range(steps):
            action = self.generator.choice(
                ["send", "send", "receive", "receive", "work", "advance"]
            )
            self.run_action(
                self.generator.randrange(len(self.ranks)), action, self.generator.random() < 0.9
            )

    @rule(number=RANKS, is_urgent=st.booleans())
    def request_checkpoint(self, number, is_urgent):
        if self.get_rank(number).phase != "dead":
            self.get_rank(number).outbox.append(
                RankMessage(Kind.CHECKPOINT_DUE, is_urgent=is_urgent)
            )

    @rule(number=RANKS, failure=st.sampled_from(["detect_fault", "time_out", "retry_recovery"]))
    def inject_failure(self, number, failure):
        if self.get_rank(number).phase != "dead":
            getattr(self.get_rank(number), failure)()

    @rule(number=RANKS, kind=st.sampled_from([None] * 8 + [Kind.EXITED, Kind.PROTECTION_LOST]))
    def maybe_fail(self, number, kind):
        rank = self.get_rank(number)
        if kind and rank.phase != "dead":
            rank.phase = "dead" if kind == Kind.EXITED else "unprotected"
            rank.end_quiesce()
            fields = {"has_failed": True} if kind == Kind.EXITED else {}
            rank.outbox.append(RankMessage(kind, reason="failed", **fields))

    @rule(seconds=st.sampled_from([0.01, 0.01, 2.0, 2.0, 2.0, 200.0]))
    def advance_time(self, seconds):
        self.now += seconds
        self.queue_commands(self.coordinator.check_timeouts(self.now))

    @invariant()
    def check_ranks_recover_to_one_checkpoint_and_communicator(self):
        for recovery in zip(*(rank.recoveries for rank in self.ranks), strict=False):
            for checkpoint, standby_comms in recovery:
                for channel, count in checkpoint.items():
                    assert {
                        recovery[n][0].get(channel) for n in get_endpoints(self.layout, channel)
                    } == {count}
                for key, standby_comm in standby_comms.items():
                    assert {recovery[n][1][key] for n in self.layout[key]} == {standby_comm}

    def teardown(self):
        """Without further failures, all ranks are unprotected, or reach a new checkpoint."""
        if not hasattr(self, "ranks"):
            return
        self.run_until_idle()
        phases = {rank.phase for rank in self.ranks}
        assert phases == {"running"} or phases <= {"unprotected", "dead"}
        if phases == {"running"}:
            assert len({len(rank.recoveries) for rank in self.ranks}) == 1
            self.advance_time(60), self.run_until_idle()
            self.ranks[0].submit_operation()
            requested = Counter(self.ranks[0].counts)
            self.request_checkpoint(0, is_urgent=True), self.run_until_idle()
            assert Counter(self.ranks[0].checkpoint) >= requested


TestProtocol = Protocol.TestCase
TestProtocol.settings = seeded(max_examples=300, stateful_step_count=40)


def join_rank(coordinator, rank, size=2, **fields):
    """Returns the commands other than ALL_JOINED."""
    message = RankMessage(Kind.JOINED, 7, rank=rank, size=size, **fields)
    commands = list_kinds(coordinator.handle_message(rank, message, 0))
    return [each for each in commands if each[1] != Kind.ALL_JOINED]


def join_ranks(coordinator, *ranks, **fields):
    assert not any(join_rank(coordinator, rank, **fields) for rank in ranks)
    return coordinator


def list_kinds(commands):
    return [(rank, command.kind) for rank, command in commands]


def deliver(coordinator, rank, kind, **fields):
    return list_kinds(coordinator.handle_message(rank, RankMessage(kind, **fields), 0))


def to_both(kind):
    return [(0, kind), (1, kind)]


def start_round(coordinator):
    assert deliver(coordinator, 0, Kind.CHECKPOINT_DUE, is_urgent=True) == to_both(Kind.QUIESCE)
    return coordinator


def test_a_communicator_with_ranks_elsewhere_disables_recovery():
    coordinator = join_ranks(Coordinator(), 0)
    assert not deliver(coordinator, 0, Kind.CHECKPOINT_DUE, is_urgent=True)
    assert not list(coordinator.check_timeouts(MEMBERSHIP_TIMEOUT - 1))
    assert list_kinds(coordinator.check_timeouts(MEMBERSHIP_TIMEOUT + 1)) == [
        (0, Kind.DISABLE_RECOVERY)
    ]


def test_the_membership_timeout_starts_when_nccl_has_created_the_communicator():
    coordinator = join_ranks(Coordinator(), 0, is_creating=True)
    assert not list(coordinator.check_timeouts(1000))
    assert not list(coordinator.handle_message(0, RankMessage(Kind.CREATED, 7), 1000))
    assert not list(coordinator.check_timeouts(1000 + MEMBERSHIP_TIMEOUT - 1))
    commands = coordinator.check_timeouts(1000 + MEMBERSHIP_TIMEOUT + 1)
    assert list_kinds(commands) == [(0, Kind.DISABLE_RECOVERY)]


@pytest.mark.parametrize("has_peer_joined", [False, True])
def test_a_recovery_waits_for_ranks_that_have_yet_to_join(has_peer_joined):
    coordinator = join_ranks(Coordinator(), 0, is_creating=True)
    assert not deliver(coordinator, 0, Kind.FENCED)
    if has_peer_joined:
        assert join_rank(coordinator, 1) == to_both(Kind.FORCE_FAULT)
        assert deliver(coordinator, 1, Kind.FENCED) == to_both(Kind.PROCEED)
    commands = list_kinds(coordinator.check_timeouts(MEMBERSHIP_TIMEOUT + 1))
    assert commands == ([] if has_peer_joined else [(0, Kind.DISABLE_RECOVERY)])


def test_a_rank_that_never_joins_the_recovery_disables_recovery():
    coordinator = join_ranks(Coordinator(), 0, 1)
    assert deliver(coordinator, 0, Kind.FENCED) == to_both(Kind.FORCE_FAULT)
    commands = coordinator.check_timeouts(RECOVERY_TIMEOUT + 1)
    assert list_kinds(commands) == to_both(Kind.DISABLE_RECOVERY)


def test_a_collective_that_one_rank_never_joins_is_a_hang_only_with_a_timeout():
    for timeout, expected in ((None, set()), (5, {Kind.END_ROUND, Kind.FORCE_FAULT})):
        coordinator = start_round(join_ranks(Coordinator(timeout), 0, 1))
        deliver(coordinator, 0, Kind.QUIESCED, round_id=1, counts={Channel(7): 1})
        assert deliver(coordinator, 1, Kind.QUIESCED, round_id=1) == [(1, Kind.QUIESCE)]
        assert {kind for _, kind in list_kinds(coordinator.check_timeouts(6))} == expected


def request_standby_comm(coordinator):
    deliver(coordinator, 0, Kind.STANDBY_REQUESTED, comm_key=7)
    assert deliver(coordinator, 1, Kind.STANDBY_REQUESTED, comm_key=7)[:2] == to_both(
        Kind.BUILD_STANDBY
    )
    return coordinator


def make_ready(coordinator):
    """The commands that follow when both ranks have restored their memory."""
    for rank, kind in [*to_both(Kind.FENCED), *to_both(Kind.READY)]:
        commands = deliver(coordinator, rank, kind)
    return commands


def test_a_round_waits_until_all_are_due():
    coordinator = join_ranks(Coordinator(), 0, 1)
    assert not deliver(coordinator, 0, Kind.CHECKPOINT_DUE)
    assert deliver(coordinator, 1, Kind.CHECKPOINT_DUE) == to_both(Kind.QUIESCE)


def test_a_stalled_round_is_followed_by_a_backoff_and_a_longer_timeout():
    coordinator = start_round(join_ranks(Coordinator(), 0, 1))
    assert deliver(coordinator, 0, Kind.QUIESCE_ABORTED, round_id=1, has_timed_out=True) == to_both(
        Kind.END_ROUND
    )
    assert not deliver(coordinator, 0, Kind.CHECKPOINT_DUE, is_urgent=True)
    assert [command.timeout_ns for _, command in coordinator.check_timeouts(60)] == [
        2e9 * INITIAL_QUIESCE_TIMEOUT
    ] * 2


def test_messages_of_an_earlier_round_are_ignored():
    coordinator = start_round(join_ranks(Coordinator(), 0, 1))
    deliver(coordinator, 0, Kind.QUIESCE_ABORTED, round_id=1)
    deliver(start_round(coordinator), 0, Kind.QUIESCED, round_id=2)
    for kind in (Kind.QUIESCED, Kind.QUIESCE_ABORTED, Kind.PREPARED):
        assert not deliver(coordinator, 1, kind, round_id=1)


def test_a_slow_checkpoint_is_not_a_hang():
    coordinator = start_round(join_ranks(Coordinator(5), 0, 1))
    deliver(coordinator, 0, Kind.QUIESCED, round_id=1)
    assert deliver(coordinator, 1, Kind.QUIESCED, round_id=1) == to_both(Kind.INSERT_ROUND_BARRIER)
    assert not list(coordinator.check_timeouts(6))


def test_a_pair_that_has_sent_is_connected_in_this_standby_communicator_and_the_next():
    coordinator = start_round(request_standby_comm(join_ranks(Coordinator(), 0, 1)))
    sent = {"round_id": 1, "counts": {Channel(7, 0, 1): 1}}
    deliver(coordinator, 0, Kind.QUIESCED, **sent)
    assert deliver(coordinator, 1, Kind.QUIESCED, **sent) == to_both(Kind.CONNECT_PEERS) + to_both(
        Kind.INSERT_ROUND_BARRIER
    )
    assert deliver(coordinator, 0, Kind.STANDBY_REQUESTED, comm_key=7) == [
        (1, Kind.REBUILD_STANDBY)
    ]
    assert deliver(coordinator, 1, Kind.STANDBY_REQUESTED, comm_key=7) == to_both(
        Kind.BUILD_STANDBY
    ) + to_both(Kind.CONNECT_PEERS)


def test_a_replay_waits_for_the_newest_standby_communicator_and_consumes_it():
    coordinator = request_standby_comm(request_standby_comm(join_ranks(Coordinator(), 0, 1)))
    assert not make_ready(coordinator)
    assert not deliver(coordinator, 0, Kind.STANDBY_BUILT, comm_key=7, generation=2)
    assert not deliver(coordinator, 1, Kind.STANDBY_BUILT, comm_key=7, generation=1)
    assert deliver(coordinator, 1, Kind.STANDBY_BUILT, comm_key=7, generation=2) == to_both(
        Kind.PROCEED
    )
    assert not make_ready(coordinator)


@pytest.mark.parametrize(
    "change",
    [RankMessage(Kind.JOINED, 8, size=2), RankMessage(Kind.LEFT, 7), RankMessage(Kind.EXITED)],
)
def test_a_change_of_members_ends_a_round_and_fails_a_recovery(change):
    coordinator = start_round(join_ranks(Coordinator(), 0, 1))
    commands = list(coordinator.handle_message(0, change, 0))
    assert commands[:2] == to_both(RankMessage(Kind.END_ROUND, round_id=1, should_commit=False))
    coordinator = join_ranks(Coordinator(), 0, 1)
    deliver(coordinator, 1, Kind.ERROR_DETECTED)
    assert list_kinds(coordinator.handle_message(0, change, 0))[:2] == to_both(
        Kind.DISABLE_RECOVERY
    )


def test_a_rank_that_leaves_aborts_its_standby_communicator_and_no_fault_is_recovered_without_it():
    coordinator = join_ranks(Coordinator(), 0, 1)
    assert deliver(coordinator, 0, Kind.LEFT, comm_key=7) == [(0, Kind.ABORT_STANDBY)]
    assert deliver(coordinator, 1, Kind.ERROR_DETECTED) == [(1, Kind.DISABLE_RECOVERY)]


def test_peers_are_notified_of_a_rank_that_fails_but_not_of_one_that_finishes():
    assert not deliver(join_ranks(Coordinator(), 0, 1), 1, Kind.EXITED)
    *disable_commands, last = join_ranks(Coordinator(), 0, 1).handle_message(
        1, RankMessage(Kind.EXITED, has_failed=True), 0
    )
    assert list_kinds(disable_commands) == to_both(Kind.DISABLE_RECOVERY)
    assert last == (0, RankMessage(Kind.MEMBER_FAILED, 7, rank=1))


def test_an_unprotected_rank_disables_recovery_for_new_peers_and_faults_no_rank():
    coordinator = join_ranks(Coordinator(), 0)
    assert deliver(coordinator, 0, Kind.PROTECTION_LOST) == [(0, Kind.DISABLE_RECOVERY)]
    assert join_rank(coordinator, 1) == [(1, Kind.DISABLE_RECOVERY)]
    assert not deliver(coordinator, 1, Kind.ERROR_DETECTED)


def test_a_duplicate_nccl_rank_is_not_protected():
    coordinator = join_ranks(Coordinator(), 0, 1)
    assert (2, Kind.DISABLE_RECOVERY) in deliver(coordinator, 2, Kind.JOINED, comm_key=7, size=2)


def test_a_failure_on_one_message_also_fails_the_timer_thread(monkeypatch):
    """The supervisor then ends protection for ranks that send no message."""
    errors = SimpleQueue()
    monkeypatch.setattr(threading, "excepthook", lambda arguments: errors.put(arguments.exc_value))
    router = LocalRouter(None, print)
    with pytest.raises(AttributeError) as raised:
        router.send_message(1, None)
    assert errors.get(timeout=60) is raised.value
