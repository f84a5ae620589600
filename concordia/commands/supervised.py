"""What both drills do with a command: run it under concordia-run, read its events, and fault it."""

import json
import os
import random
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from concordia import control
from concordia.commands import RUN
from concordia.commands.child import read_original_environment
from concordia.errors import RequestRejectedError

Event = dict[str, Any]

POLL_INTERVAL = 0.01
_RECOVERY_TIMEOUT = 60.0
_EXIT_TIMEOUT = 5.0
_SERVER_EXIT_TIMEOUT = 15.0


class _EventTail:
    """The events written so far to a file that is still growing."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._partial = b""
        self.events: list[Event] = []

    def read(self) -> set[str]:
        """Take in new lines, and return the names of their events."""
        *lines, self._partial = (self._partial + self._file.read()).split(b"\n")
        new = [json.loads(line) for line in lines]
        self.events += new
        return {event["event"] for event in new}


class SupervisedRun:
    """A concordia-run that a drill has started."""

    def __init__(self, launcher: subprocess.Popen[bytes], event_file: BinaryIO) -> None:
        self.launcher = launcher
        self._tail = _EventTail(event_file)
        self._injection_index = 0  # the event count at the last injection

    def has_exited(self) -> bool:
        return self.launcher.poll() is not None

    def read_events(self) -> list[Event]:
        self._tail.read()
        return list(self._tail.events)

    def has_event_since_injection(self, name: str) -> bool:
        self._tail.read()
        return any(event["event"] == name for event in self._tail.events[self._injection_index :])

    def wait_for_events(self, names: Set[str], timeout: float) -> set[str]:
        """Wait for an unread event in `names`, the timeout or the exit. Returns the names seen."""
        deadline = time.monotonic() + timeout
        while not (seen := self._tail.read() & names):
            if self.has_exited() or time.monotonic() >= deadline:
                break
            time.sleep(POLL_INTERVAL)
        return seen

    def list_processes(self) -> list[control.Status]:
        return [
            each for client in control.discover(self.launcher.pid) for each in client.get_status()
        ]

    def inject_fault(self, lose_memory: bool) -> None:
        """Fault a random GPU process. Raises `RequestRejectedError` if it is not protected."""
        clients, processes = control.discover(self.launcher.pid), self.list_processes()
        if not clients or not processes:
            raise RequestRejectedError("no process is using a GPU")
        # An unprotected process can be a helper that has loaded the driver but has no context.
        target = random.choice([p for p in processes if p.state != "unprotected"] or processes)
        if target.state != "protected":
            state = "in a gap" if target.state == "gap" else target.state
            raise RequestRejectedError(f"process {target.pid} is {state} ({target.reason})")
        event_count = len(self.read_events())
        clients[0].operate(target.pid, "inject-memory-loss" if lose_memory else "inject", None)
        self._injection_index = event_count

    def wait_for_recovery(self) -> bool:
        """Call directly after `inject_fault`. Returns whether the process recovered."""
        return self.wait_for_events({"recovered", "refused"}, _RECOVERY_TIMEOUT) == {"recovered"}


@contextmanager
def start_process(
    command: Sequence[str], output_path: Path, is_server: bool = False
) -> Iterator[subprocess.Popen[bytes]]:
    """Run `command` with empty input and its stdout in `output_path`, and end it on exit.

    A server's stderr goes there too. It gets its own process group, so that no worker is left
    holding the GPU or the port.
    """
    with output_path.open("wb") as stdout:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stdout if is_server else None,
                env=read_original_environment(),
                start_new_session=is_server,
            )
        except OSError as error:
            raise RequestRejectedError(f"cannot run {command[0]!r}: {error.strerror}") from None
    try:
        yield process
    finally:
        try:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SERVER_EXIT_TIMEOUT if is_server else _EXIT_TIMEOUT)
        finally:  # also after a second Ctrl-C
            if is_server:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()


@contextmanager
def start_supervised(
    command: Sequence[str], output_path: Path, event_path: Path, is_server: bool = False
) -> Iterator[SupervisedRun]:
    """`start_process` under concordia-run, which writes its events to `event_path`."""
    # Beside a running server, the port for metrics is taken.
    launch = [*RUN, f"--events={event_path}", "--quiet", "--metrics=off", "--incident-dir=none"]
    launch += ["--", *command]
    with (
        event_path.open("w+b") as event_file,
        start_process(launch, output_path, is_server) as launcher,
    ):
        yield SupervisedRun(launcher, event_file)
