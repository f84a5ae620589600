"""Distinguishes a stopped or dead process from a slow one, by its state in /proc."""

import re
import select
import socket
from contextlib import suppress
from pathlib import Path

STOP_TIMEOUT = 5.0  # seconds, as in the shim's supervisor_client.c
_POLL_INTERVAL = 0.1
_FLAGS_FIELD, _THREAD_COUNT_FIELD = 6, 17
_PF_EXITING = 0x4


class ProcessStopped(Exception):
    """The peer was stopped, by a signal or a debugger, for `STOP_TIMEOUT` seconds."""


def read_stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/`pid`/stat from the third, the state, on. Empty if it cannot be read."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def list_thread_ids(pid: int) -> list[int]:
    """Empty if /proc/`pid`/task cannot be read."""
    try:
        return [int(path.name) for path in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return []


def is_running(pid: int) -> bool:
    """A zombie is not, unless only its main thread has exited."""
    fields = read_stat_fields(pid)
    return bool(fields) and (fields[0] != b"Z" or int(fields[_THREAD_COUNT_FIELD]) > 1)


def is_exiting(thread_id: int) -> bool:
    """True from before the thread releases its memory and descriptors, and once it is gone."""
    fields = read_stat_fields(thread_id)
    return not fields or bool(int(fields[_FLAGS_FIELD]) & _PF_EXITING)


def describe_exit(returncode: int) -> str:
    return f"was killed by signal {-returncode}" if returncode < 0 else f"exited with {returncode}"


def _get_stop_id(pid: int) -> int | None:
    """None unless `pid` is stopped. The value changes if it runs at all between two calls."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_bytes()
        if re.search(rb"\nState:\t[Tt]", status):
            switch_count = re.search(rb"\nvoluntary_ctxt_switches:\s*(\d+)", status)
            return int(switch_count[1]) if switch_count else 0
    return None


def wait_until_readable(connection: socket.socket, peer_pid: int) -> None:
    """Waits for as long as the peer runs. Its death makes `connection` readable.

    It counts polls and not time, because a frozen container stops both processes.
    """
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    stopped_poll_count, stop_id = 0, None
    while not poller.poll(_POLL_INTERVAL * 1000):
        previous_stop_id, stop_id = stop_id, _get_stop_id(peer_pid)
        is_same_stop = stop_id is not None and stop_id == previous_stop_id
        stopped_poll_count = stopped_poll_count + 1 if is_same_stop else 0
        if stopped_poll_count >= STOP_TIMEOUT / _POLL_INTERVAL:
            raise ProcessStopped(f"it was stopped for {STOP_TIMEOUT:g} s")
