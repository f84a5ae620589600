"""The supervisor's proxy for one process's shim: its sockets and its protection state."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from concordia.control import Level
from concordia.errors import RequestRejectedError
from concordia.events import Events
from concordia.supervisor.failures import describe_failure
from concordia.supervisor.state_times import StateTimes
from interpose.protocol import Descriptor, Kind, Message, State, send_message


class Shim:
    """Any thread may use it."""

    def __init__(self, pid: int, request_socket: socket.socket, events: Events) -> None:
        self.pid, self.request_socket, self._events = pid, request_socket, events
        self._command_socket: socket.socket | None = None  # set after HELLO
        self.state, self.reason = State.PROTECTED, ""
        self.level: Level = "exact replay"
        self.command_results: SimpleQueue[Message | None] = SimpleQueue()  # None marks a disconnect
        self._outbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._state_lock = threading.Lock()
        self._state_times: StateTimes | None = None  # set after HELLO
        self.is_aborted = False
        self.is_hung_up = False

    @property
    def is_protecting(self) -> bool:
        return self._command_socket is not None and self.state < State.UNPROTECTED

    @property
    def is_running_after_abort(self) -> bool:
        """Whether the process is alive, although `disconnect` has closed its sockets."""
        return self.is_aborted and bool(self.read_command_line())

    @property
    def _state_name(self) -> str:
        return str(State(min(self.state, State.UNPROTECTED)).name).lower()

    def get_state_seconds(self) -> dict[str, dict[str, float]]:
        """By state and reason, since the process first retained a context."""
        with self._state_lock:
            return self._state_times.get_seconds(time.monotonic()) if self._state_times else {}

    def read_command_line(self) -> bytes:
        """Empty once the process has ended: it loses its memory before its descriptors."""
        with suppress(OSError):
            return Path(f"/proc/{self.pid}/cmdline").read_bytes()
        return b""

    def start_thread(self, role: str, target: Callable[[], None]) -> threading.Thread:
        """Starts a thread that serves this process. An exception in `target` calls `abort`."""

        def run() -> None:
            try:
                target()
            except BaseException as error:
                self.abort(error)

        thread = threading.Thread(target=run, name=f"{role} {self.pid}", daemon=True)
        thread.start()
        return thread

    def abort(self, error: BaseException) -> None:
        """Ends protection after an unexpected exception."""
        self.disconnect(describe_failure(error))

    def disconnect(self, reason: str) -> None:
        """Ends protection, and closes the sockets, since the shim may be waiting for a reply."""
        self.is_aborted = True
        try:
            self.set_state(State.UNPROTECTED, reason)
        finally:
            self.close_sockets()

    def start_command_sender(self, command_socket: socket.socket) -> None:
        """Commands have their own thread, because a shim reads none while it awaits a reply."""

        def run_sender() -> None:
            while command := self._outbox.get():
                command()
                del command  # it may hold a descriptor

        with self._state_lock:
            self._state_times = StateTimes(self._state_name, self.reason, time.monotonic())
        self._command_socket = command_socket
        self.start_thread("commands", run_sender)

    def emit(self, event: str, **fields: object) -> None:
        self._events.emit(event, self.pid, **fields)

    def send_command(
        self, kind: Any, descriptor: Descriptor | None = None, **fields: int | str
    ) -> None:
        if self._command_socket:
            self._outbox.put(
                partial(send_message, self._command_socket, kind, descriptor, **fields)
            )

    def send_reply(
        self, descriptor: Descriptor | None = None, *, kind: Any = Kind.REPLY, **fields: int | str
    ) -> None:
        send_message(self.request_socket, kind, descriptor, **fields)

    def send_rejection(self, reason: str) -> None:
        send_message(self.request_socket, Kind.REJECTION, reason=reason)

    def create_error(self, reason: str) -> RequestRejectedError:
        """The error for an operator's command that this process cannot execute."""
        return RequestRejectedError(f"process {self.pid}: {reason}")

    def set_state(self, state: Any, reason: str) -> None:
        """Has the same transitions as `set_state` in the shim's core/state.c."""
        with self._state_lock:
            if self.state == State.UNPROTECTED or (self.state, self.reason) == (state, reason):
                return
            if self.state == State.FINISHED and state != State.UNPROTECTED:
                return
            self.state, self.reason = state, reason
            if self._state_times:
                self._state_times.record_change(self._state_name, reason, time.monotonic())
        if state in (State.GAP, State.UNPROTECTED):
            self.emit(state.name.lower(), reason=reason)
        elif state != State.FINISHED:
            self.emit(state.name.lower())

    def disable_protection(self, reason: str) -> None:
        if self.state == State.SUSPENDED:  # its memory exists only in the log
            return
        if self.state != State.FINISHED:
            self.set_state(State.UNPROTECTED, reason)
        self.send_command(Kind.DISABLE_PROTECTION, reason=reason)

    def close_sockets(self) -> None:
        """The shim then runs without a supervisor. Messages that it has sent can still be read."""
        self.is_hung_up = True
        self._outbox.put(None)
        for connection in filter(None, [self.request_socket, self._command_socket]):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
