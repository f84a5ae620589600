"""Checks that a process's GPU still executes work, through the shim's health probe."""

import threading
import time

from concordia.control import ProbeResult
from concordia.supervisor.checkpoint.checkpointer import Checkpointer
from concordia.supervisor.process.pauses import Pauses
from concordia.supervisor.shim import Shim
from interpose.protocol import Kind, Message, State

# In seconds, over all callers, because each request takes the program's lock.
_MIN_REQUEST_INTERVAL = 0.05
_POLL_INTERVAL = 0.002


class HealthProbe:
    """Any thread may use it."""

    def __init__(self, shim: Shim, pauses: Pauses) -> None:
        self._shim, self._pauses = shim, pauses
        self.checkpointer: Checkpointer | None = None  # once the process has a context
        self.has_ended = False
        self._lock = threading.Lock()
        self._reply: Message | None = None
        self._is_reply_pending = False
        self._next_request_time = 0.0

    @property
    def gpu(self) -> bytes | None:
        return self.checkpointer.gpu if self.checkpointer else None

    def handle_reply(self, reply: Message) -> None:
        self._reply, self._is_reply_pending = reply, False

    def check_gpu(self, timeout: float) -> ProbeResult | None:
        """It is "ok" only if the GPU writes during this call. None if the process holds no GPU."""
        shim = self._shim
        if shim.is_running_after_abort:
            return ProbeResult(shim.pid, "unknown", shim.reason)
        if not self.checkpointer:
            is_unmonitored = shim.state == State.UNPROTECTED and not self.has_ended
            return ProbeResult(shim.pid, "unknown", shim.reason) if is_unmonitored else None
        page, deadline = self.checkpointer.shared_page, time.monotonic() + timeout
        probe_count, stale_reply = page.probe_count, self._reply
        while not self.has_ended:
            if self._pauses.is_paused:
                return ProbeResult(shim.pid, "unknown", "it is paused")
            if (reply := self._reply) and reply is not stale_reply:
                if reply.is_dead:
                    return ProbeResult(shim.pid, "dead", reply.reason)
                if reply.reason:
                    is_finished = shim.state == State.FINISHED
                    return None if is_finished else ProbeResult(shim.pid, "unknown", reply.reason)
                if page.probe_count != probe_count:
                    return ProbeResult(shim.pid, "ok")
            if time.monotonic() > deadline:
                if not reply and shim.state == State.UNPROTECTED:  # it may no longer read commands
                    return ProbeResult(shim.pid, "unknown", shim.reason)
                return ProbeResult(shim.pid, "silent", f"its GPU did not respond in {timeout:g} s")
            self._request_probe()
            time.sleep(_POLL_INTERVAL)
        return None

    def _request_probe(self) -> None:
        with self._lock:
            if not self._is_reply_pending and time.monotonic() >= self._next_request_time:
                self._is_reply_pending = True
                self._next_request_time = time.monotonic() + _MIN_REQUEST_INTERVAL
                self._shim.send_command(Kind.PROBE_GPU)
