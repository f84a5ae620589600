"""Run a command twice, the second time under concordia-run with real faults."""

import os
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

from concordia.commands.child import to_shell_status
from concordia.commands.supervised import (
    POLL_INTERVAL,
    Event,
    SupervisedRun,
    start_process,
    start_supervised,
)
from concordia.errors import RequestRejectedError
from concordia.scratch import get_scratch_root
from concordia.settings import Settings

_MAX_FAULT_INTERVAL = 4.0  # ample for a standby; a clean run with cold caches would suggest more
_IDLE_TIMEOUT = 1.0  # how long a due fault waits for an event to show that work goes on
_EXCERPT_LENGTH = 60


@dataclass(frozen=True)
class Result:
    clean_status: int
    status: int
    output_bytes: int
    difference: str | None
    requested_fault_count: int
    start_time: float  # when the second run began, on the events' clock
    events: list[Event]

    def filter_events(self, name: str) -> list[Event]:
        return [event for event in self.events if event["event"] == name]

    def list_problems(self) -> list[str]:
        """Why the drill failed; empty if it passed."""
        problems = []
        if self.difference:
            problems.append(self.difference)
        if self.status != self.clean_status:
            problems.append(f"The exit status was {self.status}, not {self.clean_status}.")
        if self.filter_events("refused"):
            problems.append("A recovery was refused.")
        elif not self.filter_events("recovered"):
            problems.append(self._explain_missing_recovery())
        return problems

    def _explain_missing_recovery(self) -> str:
        if self.filter_events("fault"):
            return "No fault was recovered from."
        if no_gpu := self.filter_events("no_gpu"):
            return f"No fault landed: the drill needs an NVIDIA GPU ({no_gpu[0]['reason']})."
        if unprotected := self.filter_events("unprotected"):
            return f"No fault landed: the program was unprotected ({unprotected[-1]['reason']})."
        if self.filter_events("protected"):
            return "No fault landed: the program's GPU work ended too soon. Give it more to do."
        return "No fault landed: the program used no GPU, or ended before its first checkpoint."


class _Injector:
    """Spreads faults over what is left of the run, one at a time."""

    def __init__(self, supervised: SupervisedRun, seconds: float, lose_memory: bool) -> None:
        self._supervised = supervised
        self._expected_end = time.monotonic() + seconds
        self._lose_memory = lose_memory

    def inject_faults(self, fault_count: int) -> None:
        self._supervised.wait_for_events({"protected"}, float("inf"))
        for remaining_count in range(fault_count, 0, -1):
            # Aim early: the end of a run is spent exiting, where no fault can land.
            spacing = min(
                (self._expected_end - time.monotonic()) / (remaining_count + 2), _MAX_FAULT_INTERVAL
            )
            self._wait_for_work(
                spacing * random.uniform(0.4, 0.8), is_first=remaining_count == fault_count
            )
            if not self._inject_fault():
                return
            start_time = time.monotonic()
            if not self._supervised.wait_for_recovery():
                return
            self._expected_end += time.monotonic() - start_time

    def _wait_for_work(self, delay: float, is_first: bool) -> None:
        """Wait for `delay` seconds after the next event that shows GPU work, if one comes.

        Step retry has no periodic checkpoints, and reports `retried` only after a fault. Time spent
        waiting for an event that does not come therefore counts towards `delay`.
        """
        timeout = min(_IDLE_TIMEOUT, delay) if is_first else _IDLE_TIMEOUT
        if not (
            self._supervised.has_event_since_injection("retried")
            or self._supervised.wait_for_events({"checkpoint", "retried"}, timeout)
        ):
            delay -= timeout
        self._supervised.wait_for_events(set(), delay)

    def _inject_fault(self) -> bool:
        """Try until a fault lands. Returns False if the run ends or a retry is refused first."""
        supervised = self._supervised
        while not (supervised.has_exited() or supervised.has_event_since_injection("refused")):
            with suppress(RequestRejectedError):
                supervised.inject_fault(self._lose_memory)
                return True
            time.sleep(POLL_INTERVAL)
        return False


def find_first_difference(clean: Path, faulted: Path) -> str | None:
    """Describes the first line at which two outputs differ, with an excerpt of each; None if they
    are the same.
    """
    with clean.open("rb") as first, faulted.open("rb") as second:
        for number, lines in enumerate(zip_longest(first, second, fillvalue=b""), start=1):
            if lines[0] != lines[1]:
                common_length = next(i for i, (a, b) in enumerate(zip_longest(*lines)) if a != b)
                start = max(0, common_length - _EXCERPT_LENGTH // 3)
                expected, actual = (
                    repr(line[start : start + _EXCERPT_LENGTH].decode(errors="backslashreplace"))
                    if line
                    else "nothing"
                    for line in lines
                )
                return (
                    f"The output differs at line {number}: {expected} clean, {actual} with faults."
                )
    return None


def run_drill(
    command: Sequence[str],
    fault_count: int,
    announce: Callable[[str], None],
    lose_memory: bool = False,
) -> Result:
    Settings.load(os.environ)  # a bad one would otherwise show only after the clean run
    with TemporaryDirectory(prefix="concordia-drill-", dir=get_scratch_root()) as directory:
        clean, faulted, events = (Path(directory, name) for name in ("clean", "faulted", "events"))

        announce("Running the command clean...")
        start_time = time.monotonic()
        with start_process(command, clean) as process:
            clean_status = to_shell_status(process.wait())
        seconds = time.monotonic() - start_time

        announce(f"It took {seconds:.1f} s. Running it under concordia-run, with faults...")
        wall_start_time = time.time()
        with start_supervised(command, faulted, events) as supervised:
            _Injector(supervised, seconds, lose_memory).inject_faults(fault_count)
            status = to_shell_status(supervised.launcher.wait())
            recorded_events = supervised.read_events()

        return Result(
            clean_status=clean_status,
            status=status,
            output_bytes=clean.stat().st_size,
            difference=find_first_difference(clean, faulted),
            requested_fault_count=fault_count,
            start_time=wall_start_time,
            events=recorded_events,
        )
