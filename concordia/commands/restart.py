"""Start a command again when it fails, with nothing left of the attempt before."""

import ctypes
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from concordia.commands.child import CANNOT_EXECUTE, NOT_FOUND, Child
from concordia.commands.supervisor_client import SupervisorClient
from concordia.events import Events
from concordia.liveness import read_stat_fields
from concordia.settings import RestartPolicy

PROCESS_FAILURE_STATUS = 1  # the status of a command that exited 0 without one of its GPU processes

_INITIAL_DELAY = 0.1
_MAX_DELAY = 30.0
_HEALTHY_RUN = 60.0  # after an attempt this long, the delays start afresh
_PR_SET_CHILD_SUBREAPER = 36
# The command cannot be run, or someone ended it on purpose: the signals are systemd's clean four.
_FINAL = {CANNOT_EXECUTE, NOT_FOUND} | {
    128 + number for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)
}


class Outcome(NamedTuple):
    status: int
    failed_process_count: int = 0  # GPU processes that died
    kill_reason: str | None = None  # if the watchdog ended the command

    @property
    def failure(self) -> str | None:
        """The failure's description, or None if the command succeeded or must not be restarted."""
        if self.kill_reason:
            return self.kill_reason
        if self.status in _FINAL:
            return None
        if self.status - 128 in signal.valid_signals():
            return f"the command died of signal {self.status - 128}"
        if self.status:
            return f"the command exited with status {self.status}"
        return (
            "a GPU process died, though the command exited with 0"
            if self.failed_process_count
            else None
        )


def compute_next_delay(last_delay: float, run_seconds: float) -> float:
    if run_seconds >= _HEALTHY_RUN:
        return _INITIAL_DELAY
    return min(max(2 * last_delay, _INITIAL_DELAY), _MAX_DELAY)


def run_with_restarts(
    attempt: Callable[[bool], Outcome],
    policy: RestartPolicy,
    child: Child,
    supervisor: SupervisorClient,
    events: Events,
) -> Outcome:
    """Make attempts until one succeeds, the operator ends it, or the restarts are spent.

    The argument of `attempt` is True for the last attempt.
    """
    # Orphans now come to us, not to init, even those that began a session of their own.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    # Such as the tee in `concordia-run CMD > >(tee log)`.
    inherited = list_children(os.getpid()) - {supervisor.pid}
    delay = 0.0
    restart_times: list[float] = []  # those that count against the limit
    while True:
        start_time = time.monotonic()
        outcome = attempt(len(restart_times) == policy.limit and not policy.window_seconds)
        if child.is_stop_requested or not outcome.failure:
            return outcome
        supervisor.end_attempt()
        _kill_descendants(inherited | {supervisor.pid})
        failed_outcome = Outcome(outcome.status or PROCESS_FAILURE_STATUS)
        now = time.monotonic()
        if policy.window_seconds:
            restart_times = [each for each in restart_times if each > now - policy.window_seconds]
        if len(restart_times) == policy.limit:
            events.emit("gave_up", reason=outcome.failure, restarts=policy.limit)
            return failed_outcome
        restart_times.append(now)
        delay, number = compute_next_delay(delay, now - start_time), len(restart_times)
        events.emit(
            "restart", reason=outcome.failure, number=number, limit=policy.limit, delay_s=delay
        )
        child.sleep_between_attempts(delay)
        if child.is_stop_requested:
            return failed_outcome


def list_children(pid: int) -> set[int]:
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        if read_stat_fields(int(process.name))[1:2] == [b"%d" % pid]:
            found.add(int(process.name))
    return found


def _kill_descendants(excluded_pids: set[int]) -> None:
    """Kills one generation at a time, because only a direct child's pid is safe from reuse."""
    excluded_pids = set(excluded_pids)
    while generation := list_children(os.getpid()) - excluded_pids:
        for pid in generation:
            try:
                os.kill(pid, signal.SIGKILL)
            except PermissionError:  # it now runs as another user
                excluded_pids.add(pid)
        for pid in generation - excluded_pids:
            os.waitpid(pid, 0)  # its ports, locks and GPU memory are free once this returns
