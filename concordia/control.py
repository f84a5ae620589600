"""The control socket of a running concordia-run, from both ends.

The socket is in Linux's abstract namespace: it needs no writable directory, vanishes with its
process, and is listed in /proc/net/unix. Such a socket has no permission bits, so each end checks
the other's user id. A connection carries one JSON line each way:

    {"request": "status"}            ->  {"processes": [Status, ...]}
    {"request": OPERATION, "pid": N}  ->  {}      ("resume" can also have a "device")
    {"request": "report", "event": NAME, "fields": {...}, "worker_pids": [PID]}  ->  {}
        (from an engine's adapter; the pids are optional)
    any request that is rejected  ->  {"refusal": message}
"""

import json
import os
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self, cast, get_args

from concordia.errors import RequestRejectedError

Operation = Literal["inject", "inject-memory-loss", "checkpoint", "pause", "suspend", "resume"]
StateName = Literal["protected", "gap", "paused", "suspended", "unprotected"]
Level = Literal["exact replay", "step retry"]

# The events that an adapter can report, with their fields.
ADAPTER_EVENTS = {
    "interrupted": {"request_count", "request_ids"},
    "retry_timed": {"phases", "token_count"},
    "isolated": {"request_id", "reason"},
    "quarantined": {"request_id"},
    "batch_limit": {"limit"},
    "rebuilt": {"total_ms", "token_count", "rejected_token_count", "parity_bytes"},
    "no_engine_restart": {"reason"},
    "server_engine_died": {"pids", "exit_code", "request_count", "request_ids"},
    "server_engine_restarted": {"total_ms", "request_count"},
    "server_engine_lost": {"reason"},
}

OPERATION_TIMEOUT = 240.0
_TIMEOUT = 5.0
_MAX_LINE_BYTES = 16 << 20
_ACCEPT_RETRY_INTERVAL = 0.1


@dataclass(frozen=True)
class Status:
    """One process under a supervisor."""

    pid: int
    command: str
    state: StateName
    reason: str | None
    checkpoint_age: float | None  # seconds since the last commit
    log_bytes: int
    recoveries: int
    engine_pid: int | None
    level: Level = "exact replay"
    supervisor_pid: int | None = None
    journal_bytes: int = 0
    state_seconds: dict[str, dict[str, float]] = field(default_factory=dict)  # by state and reason
    overhead_seconds: dict[str, float] = field(default_factory=dict)  # by cause
    snapshot_bytes: int = 0  # copied from large pinned buffers that kernels use


class ProbeResult(NamedTuple):
    """The result of a health probe of one process's GPU."""

    pid: int
    gpu: Literal["ok", "dead", "silent", "unknown"]
    reason: str | None = None


class Controlled(Protocol):
    def get_status(self) -> list[Status]: ...

    def operate(self, pid: int, operation: Operation, device: int | None = None) -> None: ...


def _get_socket_prefix() -> str:
    # Containers can share socket names with their host, but their process ids mean nothing here.
    return f"concordia-control-{os.geteuid()}-{Path('/proc/self/ns/pid').stat().st_ino}"


def get_peer_credentials(connection: socket.socket) -> tuple[int, int]:
    """The process id and user id of the other end."""
    ucred = struct.Struct("iII")
    pid, uid, _ = ucred.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, ucred.size)
    )
    return pid, uid


def accept_connections(
    listener: socket.socket,
    closed: threading.Event,
    on_error: Callable[[OSError], None] = lambda _: None,
) -> Iterator[socket.socket]:
    """Yields connections until `closed` is set. It retries after any error, such as EMFILE."""
    while not closed.is_set():
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if not closed.wait(_ACCEPT_RETRY_INTERVAL):
                on_error(error)
        else:
            yield connection


def _is_same_user(connection: socket.socket) -> bool:
    _, uid = get_peer_credentials(connection)
    return uid == os.geteuid()


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline(_MAX_LINE_BYTES))


class Server:
    """Serves control requests for `supervisor` in background threads while it is entered.

    The thread that accepts a request also answers it, since a pause cannot wait for one to start.
    """

    def __init__(
        self,
        supervisor: Controlled,
        launcher_pid: int | None = None,
        emit_event: Callable[..., None] | None = None,
    ) -> None:
        # The random part keeps another user from taking the name first.
        self.name = f"{_get_socket_prefix()}-{launcher_pid or os.getpid()}-{os.urandom(8).hex()}"
        self._supervisor, self._emit_event = supervisor, emit_event
        self._listener = socket.socket(socket.AF_UNIX)
        # The number of threads blocked in accept, minus one.
        self._spare_threads = threading.Semaphore()
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        self._listener.bind(f"\0{self.name}")
        self._listener.listen()
        for _ in range(2):
            self._add_thread()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # ends the accept, which closing would not
        self._listener.close()

    def _add_thread(self) -> None:
        threading.Thread(target=self._accept, name="control", daemon=True).start()

    def _accept(self) -> None:
        for connection in accept_connections(self._listener, self._closed):
            if not _is_same_user(connection):
                connection.close()
                continue
            if not self._spare_threads.acquire(blocking=False):
                self._add_thread()
            self._serve(connection)
            self._spare_threads.release()

    def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            connection.settimeout(_TIMEOUT)
            try:
                peer_pid, _ = get_peer_credentials(connection)
                reply = self._handle_request(_receive(connection), peer_pid)
            except (RequestRejectedError, ValueError, RecursionError) as error:
                reply = {"refusal": str(error)}
            _send(connection, reply)

    def _handle_request(self, request: object, peer_pid: int) -> dict[str, Any]:
        match request:
            case {"request": "report", "event": str(event), "fields": dict(fields), **rest} if (
                self._emit_event and fields.keys() == ADAPTER_EVENTS.get(event)
            ):
                if isinstance(worker_pids := rest.get("worker_pids"), list) and worker_pids:
                    fields["worker_pids"] = [pid for pid in worker_pids if isinstance(pid, int)]
                self._emit_event(event, peer_pid, **fields)
                return {}
            case {"request": "status"}:
                return {"processes": [asdict(status) for status in self._supervisor.get_status()]}
            case {"request": operation, "pid": int(pid), **rest} if operation in get_args(
                Operation
            ):
                device = rest.get("device")
                if device is not None and not (isinstance(device, int) and 0 <= device < 1024):
                    raise RequestRejectedError("a GPU is given by its number")
                if operation.startswith("inject"):
                    self._require_protection(pid)
                self._supervisor.operate(pid, cast(Operation, operation), device)
                return {}
        raise RequestRejectedError("this concordia-run does not know that request")

    def _require_protection(self, pid: int) -> None:
        for status in self._supervisor.get_status():
            if status.pid == pid and status.state in ("gap", "unprotected"):
                state = "in a gap" if status.state == "gap" else status.state
                raise RequestRejectedError(
                    f"process {pid} is {state} ({status.reason}): a fault would kill it"
                )


@dataclass(frozen=True, order=True)
class Client:
    """A supervisor, known by the process id of its concordia-run, which may have exited."""

    pid: int
    name: str

    def get_status(self) -> list[Status]:
        """Returns the status of each of its processes, or an empty list if it has exited."""
        reply = self._send_request({"request": "status"})
        return [Status(**each) for each in reply["processes"]] if reply else []

    def inject(self, pid: int) -> None:
        self.operate(pid, "inject")

    def operate(self, pid: int, operation: Operation, device: int | None = None) -> None:
        if (
            self._send_request(
                {"request": operation, "pid": pid, "device": device}, OPERATION_TIMEOUT
            )
            is None
        ):
            raise RequestRejectedError(f"concordia-run {self.pid} has ended")

    def _send_request(
        self, request: dict[str, Any], timeout: float | None = None
    ) -> dict[str, Any] | None:
        """The reply, or None if no supervisor of this user's is behind the name."""
        try:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(timeout or _TIMEOUT)
                connection.connect(f"\0{self.name}")
                if not _is_same_user(connection):
                    return None
                _send(connection, request)
                reply: dict[str, Any] = _receive(connection)
        except (TimeoutError, BlockingIOError):
            raise RequestRejectedError(
                f"concordia-run {self.pid} does not answer: is its supervisor stopped?"
            ) from None
        except (ConnectionError, json.JSONDecodeError):
            return None
        if "refusal" in reply:
            raise RequestRejectedError(reply["refusal"])
        return reply


def discover(launcher: int | None = None) -> list[Client]:
    """Every concordia-run of this user in order of process id, or only the one with that id."""
    sockets = Path("/proc/net/unix").read_text(errors="replace")
    names = re.findall(rf" @({_get_socket_prefix()}-(\d+)-[0-9a-f]+)$", sockets, re.MULTILINE)
    return sorted({Client(int(pid), name) for name, pid in names if launcher in (None, int(pid))})
