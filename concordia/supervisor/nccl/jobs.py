"""Carries messages between the NCCL ranks of this node and their coordinator, wherever that is."""

import threading
from collections.abc import Callable

from concordia.settings import Settings
from concordia.supervisor.nccl.nodes import NodeRouter
from concordia.supervisor.nccl.router import LocalRouter, MessageRouter
from nccl_shim.comms import RankId
from nccl_shim.messages import RankMessage


class Jobs:
    """The router starts with the first rank, so a command without NCCL never starts it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.allows_nvls = settings.nvls
        self._router: MessageRouter | None = None
        self._listeners: dict[RankId, Callable[[RankMessage], None]] = {}
        self._lock = threading.Lock()

    def add_listener(self, pid: int, listener: Callable[[RankMessage], None]) -> MessageRouter:
        with self._lock:
            self._listeners[pid] = listener
            self._router = self._router or self._start_router()
            return self._router

    def remove_listener(self, pid: int) -> None:
        self._listeners.pop(pid, None)

    def close(self) -> None:
        if self._router:
            self._router.close()

    def _start_router(self) -> MessageRouter:
        address, hang_timeout = self._settings.rendezvous, self._settings.hang_timeout
        if address:
            return NodeRouter(address, hang_timeout, self._deliver)
        return LocalRouter(hang_timeout, self._deliver)

    def _deliver(self, pid: RankId, command: RankMessage) -> None:
        if listener := self._listeners.get(pid):
            listener(command)
