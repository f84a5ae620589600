"""The communicators of all ranks, the jobs that they form, and their standby communicators."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from nccl_shim.messages import ALL_RANKS, Channel, RankKind, RankMessage

RankId = int  # identifies a process, on any node
Commands = Iterator[tuple[RankId, RankMessage]]


def broadcast(ranks: Iterable[RankId], command: RankMessage) -> Commands:
    return ((rank, command) for rank in sorted(ranks))


@dataclass
class Comm:
    key: int
    size: int
    changed_at: float
    members: dict[int, RankId] = field(default_factory=dict)  # by NCCL rank
    creating: set[RankId] = field(default_factory=set)  # members that have yet to send CREATED
    has_lost_member: bool = False
    pairs: set[tuple[int, int]] = field(default_factory=set)  # senders and receivers seen so far
    standby_generation: int = 0  # of the last BUILD_STANDBY
    is_standby_current: bool = False  # that generation is for the members' present standbys
    standby_requests: dict[RankId, bytes] = field(default_factory=dict)  # the NCCL id of each
    built_by: set[RankId] = field(default_factory=set)

    @property
    def is_complete(self) -> bool:
        return len(self.members) == self.size

    @property
    def is_forming(self) -> bool:
        return not self.is_complete and not self.has_lost_member

    @property
    def is_waiting_in_nccl(self) -> bool:
        """Whether the missing ranks may simply be late."""
        return self.is_forming and self.creating >= {*self.members.values()}

    @property
    def has_standby(self) -> bool:
        return self.is_standby_current and len(self.built_by) == self.size

    def get_endpoints(self, channel: Channel) -> list[RankId]:
        """The ranks whose counts of `channel` must match."""
        if channel.sender == ALL_RANKS:
            return list(self.members.values())
        return [self.members[channel.sender], self.members[channel.receiver]]

    def request_standby(self, rank: RankId, nccl_id: bytes) -> Commands:
        if self.is_standby_current:  # `rank` has lost its part, which invalidates the others
            self.reset_standby()
            yield from self._send_to_peers(rank, RankMessage(RankKind.REBUILD_STANDBY, self.key))
        self.standby_requests[rank] = nccl_id
        if self.is_complete and self.standby_requests.keys() >= {*self.members.values()}:
            self.standby_generation += 1
            self.is_standby_current = True
            command = RankMessage(
                RankKind.BUILD_STANDBY,
                self.key,
                generation=self.standby_generation,
                nccl_id=self.standby_requests[self.members[0]],
            )
            yield from broadcast(self.members.values(), command)
            for pair in sorted(self.pairs):
                yield from self._connect_peers(*pair)

    def record_standby_built(self, rank: RankId, generation: int) -> None:
        if self.is_standby_current and generation == self.standby_generation:
            self.built_by.add(rank)

    def reset_standby(self) -> None:
        self.is_standby_current = False
        self.standby_requests.clear()
        self.built_by.clear()

    def record_channel(self, channel: Channel) -> Commands:
        pair = channel.sender, channel.receiver
        if channel.sender != ALL_RANKS and pair not in self.pairs:
            self.pairs.add(pair)
            if self.is_standby_current:
                yield from self._connect_peers(*pair)

    def get_nccl_ranks(self, rank: RankId) -> list[int]:
        return [index for index, member in self.members.items() if member == rank]

    def report_failure(self, rank: RankId) -> Commands:
        for nccl_rank in self.get_nccl_ranks(rank):
            command = RankMessage(RankKind.MEMBER_FAILED, self.key, rank=nccl_rank)
            yield from self._send_to_peers(rank, command)

    def _send_to_peers(self, rank: RankId, command: RankMessage) -> Commands:
        return broadcast({*self.members.values()} - {rank}, command)

    def _connect_peers(self, sender: int, receiver: int) -> Commands:
        command = RankMessage(RankKind.CONNECT_PEERS, self.key, sender=sender, receiver=receiver)
        return broadcast([self.members[sender], self.members[receiver]], command)


class CommRegistry(dict[int, Comm]):
    """By key."""

    def find_comms(self, ranks: set[RankId]) -> list[Comm]:
        return [comm for comm in self.values() if not ranks.isdisjoint(comm.members.values())]

    def find_job(self, rank: RankId) -> set[RankId]:
        """The ranks that a chain of communicators connects to `rank`. They recover together."""
        job, previous_size = {rank}, 0
        while len(job) > previous_size:
            previous_size = len(job)
            job.update(*(comm.members.values() for comm in self.find_comms(job)))
        return job

    def remove_member(self, comm: Comm, rank: RankId, now: float) -> None:
        comm.members = {index: member for index, member in comm.members.items() if member != rank}
        comm.changed_at, comm.has_lost_member = now, True
        if not comm.members:
            del self[comm.key]
