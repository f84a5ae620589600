"""Finds a command's descendants, including daemons that have left its process tree.

The command's soft RLIMIT_LOCKS is set to a number that identifies the run. Linux does not enforce
that limit, and it survives fork, exec and setsid. A daemon's closed descriptors and a process
title that overwrites /proc/PID/environ would defeat the usual markers.
"""

import os
import resource
from contextlib import suppress
from pathlib import Path

from concordia.liveness import is_running

_RLIMIT_LOCKS = 10


class RunMarker:
    def __init__(self, run_id: str) -> None:
        """`run_id` is a random hexadecimal string."""
        _, self._hard_limit = resource.getrlimit(_RLIMIT_LOCKS)
        self._value = int(run_id[:15], 16)
        if self._hard_limit > 0:
            self._value %= self._hard_limit

    def mark_current_process(self) -> None:
        with suppress(OSError, ValueError):  # then only connected GPU processes are found
            resource.setrlimit(_RLIMIT_LOCKS, (self._value, self._hard_limit))

    def find_processes(self) -> set[int]:
        """Lists /proc until nothing is new, because a daemon may fork and exit during a pass."""
        seen: set[str] = set()
        found: set[int] = set()
        while names := set(filter(str.isdigit, os.listdir("/proc"))) - seen:  # noqa: PTH208
            seen |= names
            found |= {pid for pid in map(int, names) if self._is_marked(pid) and is_running(pid)}
        return found

    def _is_marked(self, pid: int) -> bool:
        try:
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0] == self._value
        except PermissionError:
            # The file is slower to read, and only root's descendants can change their user.
            with suppress(OSError):
                return os.geteuid() == 0 and (
                    f" {self._value} " in Path(f"/proc/{pid}/limits").read_text()
                )
        except OSError:
            pass
        return False
