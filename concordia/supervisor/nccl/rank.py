"""A process that uses NCCL, as a member of its job."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from concordia.supervisor.nccl.jobs import Jobs
from concordia.supervisor.shim import Shim
from interpose.protocol import Descriptor, receive_packet
from nccl_shim.messages import MAX_MESSAGE_BYTES, RankKind, RankMessage

_NVLS_REASON = (
    "NCCL uses NVLS, whose multicast objects a standby could exhaust; for protection, set "
    "NCCL_NVLS_ENABLE=0, or CONCORDIA_NVLS=true if `concordia doctor` passes"
)


class Rank:
    """Relays between the shim and the coordinator. `post` queues a checkpoint message for the
    process's dispatcher thread.
    """

    def __init__(
        self, shim: Shim, descriptor: Descriptor, jobs: Jobs, post: Callable[[RankMessage], None]
    ) -> None:
        self._shim, self._pid, self._jobs, self._post = shim, shim.pid, jobs, post
        self._socket = socket.socket(fileno=os.dup(descriptor.fd))
        self._comm_keys: set[int] = set()
        self._has_left = False
        self._lock = threading.Lock()
        self._router = jobs.add_listener(shim.pid, self._execute_command)
        self._reader = shim.start_thread("rank", self._run_reader)

    @property
    def has_joined(self) -> bool:
        """Whether it has a communicator, and so takes its checkpoints with others."""
        return bool(self._comm_keys)

    def send_message(self, message: RankMessage) -> None:
        with self._lock:
            if not self._has_left:
                try:
                    self._router.send_message(self._pid, message)
                except Exception as error:  # the shim must not wait for the coordinator's reply
                    self._shim.abort(error)  # first, or the shim's own reason would hide this one
                    self._shut_down()
                    raise
            self._has_left |= message.kind == RankKind.EXITED

    def leave_job(self, failure: str | None) -> None:
        """Call when the process has exited, or is left with a dead GPU."""
        self._shut_down()
        self._reader.join()  # its earlier messages must be delivered first
        self.send_message(
            RankMessage(RankKind.EXITED, has_failed=bool(failure), reason=failure or "")
        )
        self._jobs.remove_listener(self._pid)

    def _shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _run_reader(self) -> None:
        with suppress(OSError):
            while data := receive_packet(self._socket, MAX_MESSAGE_BYTES)[0]:
                message = RankMessage.decode(data)
                if message.kind == RankKind.MULTICAST_USED:
                    if self._jobs.allows_nvls:
                        continue
                    message = RankMessage(RankKind.PROTECTION_LOST, reason=_NVLS_REASON)
                if message.kind in (RankKind.JOINED, RankKind.LEFT):
                    self._comm_keys ^= {message.comm_key}
                    self._post(message)
                self.send_message(message)

    def _execute_command(self, command: RankMessage) -> None:
        # First, so that a commit is queued before anything that the shim requests next.
        if command.kind in (
            RankKind.INSERT_ROUND_BARRIER,
            RankKind.END_ROUND,
            RankKind.DISABLE_RECOVERY,
        ):
            self._post(command)
        if command.kind != RankKind.INSERT_ROUND_BARRIER:
            try:
                self._socket.send(command.encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
            except OSError:  # it has exited or its socket is full; no command may be skipped
                self._shut_down()
