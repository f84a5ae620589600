"""Routes the messages of NCCL ranks to their coordinator, and drives its timer."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

from nccl_shim.comms import Commands, RankId
from nccl_shim.coordinator import Coordinator
from nccl_shim.messages import RankMessage

_TIMER_INTERVAL = 0.05

Deliver = Callable[[RankId, RankMessage], None]


class MessageRouter(Protocol):
    """Receives the messages of a node's ranks, which are identified by pid."""

    def send_message(self, rank: RankId, message: RankMessage) -> None: ...
    def close(self) -> None: ...


class LocalRouter:
    """`deliver` is called in the order of the decisions, and must not block."""

    def __init__(self, hang_timeout: float | None, deliver: Deliver) -> None:
        self._coordinator, self._deliver = Coordinator(hang_timeout), deliver
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._failure: Exception | None = None
        threading.Thread(target=self._run_timer, name="coordinator", daemon=True).start()

    def send_message(self, rank: RankId, message: RankMessage) -> None:
        try:
            self._run_coordinator(lambda now: self._coordinator.handle_message(rank, message, now))
        except Exception as error:
            self._failure = error
            raise

    def close(self) -> None:
        self._closed.set()

    def _run_timer(self) -> None:
        while not self._closed.wait(_TIMER_INTERVAL):
            if self._failure:  # the coordinator's state is unknown, so it fails for every rank
                raise self._failure
            self._run_coordinator(self._coordinator.check_timeouts)

    def _run_coordinator(self, step: Callable[[float], Commands]) -> None:
        with self._lock:
            for rank, command in list(step(time.monotonic())):
                self._deliver(rank, command)
