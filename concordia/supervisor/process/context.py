"""The objects that a process's threads share."""

from typing import NamedTuple

from concordia.supervisor.checkpoint.barriers import BarrierScheduler
from concordia.supervisor.checkpoint.budget import MemoryBudget
from concordia.supervisor.checkpoint.checkpointer import Checkpointer
from concordia.supervisor.checkpoint.overhead import OverheadMeter
from concordia.supervisor.nccl.rank import Rank
from concordia.supervisor.process.health_probe import HealthProbe
from concordia.supervisor.process.inbox import Inbox
from concordia.supervisor.process.operations import Operations
from concordia.supervisor.process.pauses import Pauses
from concordia.supervisor.shim import Shim


class Protection(NamedTuple):
    """The objects that exist once the process has retained a CUDA context."""

    architecture: int
    checkpointer: Checkpointer
    scheduler: BarrierScheduler
    operations: Operations
    budget: MemoryBudget
    overhead: OverheadMeter


class ProcessContext:
    """Only the reader thread sets `protection` and `rank`."""

    def __init__(self, shim: Shim) -> None:
        self.shim = shim
        self.inbox = Inbox()
        self.pauses = Pauses(shim)
        self.health_probe = HealthProbe(shim, self.pauses)
        self.protection: Protection | None = None
        self.rank: Rank | None = None

    @property
    def active_protection(self) -> Protection | None:
        return self.protection if self.shim.is_protecting else None
