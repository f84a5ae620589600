"""What happened, as JSON lines for programs and as plain lines on stderr for people."""

import json
import os
import select
import stat
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from concordia.liveness import describe_exit
from concordia.settings import SettingError, Settings

SILENT_CORRUPTION = "SILENT_CORRUPTION"  # a fault's `error`; its `call` then names the memory

_STDERR = 2
_STDERR_TIMEOUT_MS = 100


def escape_unprintable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_message(message: str) -> None:
    write_stderr(f"concordia: {escape_unprintable(message)}".encode())


def write_stderr(text: bytes) -> None:
    """Write one line to stderr, or drop it: a reader that has stalled must not hold up recovery."""
    line = text[: select.PIPE_BUF - 1] + b"\n"
    stderr = select.poll()
    stderr.register(_STDERR, select.POLLOUT)
    with suppress(OSError):
        if stderr.poll(_STDERR_TIMEOUT_MS):
            os.write(_STDERR, line)


def describe_event(record: Mapping[str, Any]) -> str | None:
    """Returns the stderr message for `record`, or None for an event that is not printed."""
    match record:
        case {"event": "fault", "error": error, "call": call}:
            return f"GPU fault: {error} in {call}"
        case {"event": "recovered", "total_ms": total, "replayed": calls}:
            return f"recovered in {total:,.0f} ms (calls replayed: {calls:,})"
        case {"event": "retried", "total_ms": total, "request_count": request_count}:
            return (
                f"rescheduled in {total:,.0f} ms (requests: {request_count:,}, "
                f"damaged KV blocks: {record['damaged_block_count']:,})"
            )
        case {"event": "level", "level": "exact replay", "reason": reason}:
            return f"using exact replay, not step retry: {reason}"
        case {"event": "refused", "error": error, "reason": reason}:
            kernel_suffix = f" in kernel {record['kernel']}" if record.get("kernel") else ""
            return f"cannot recover from {error}{kernel_suffix}: {reason}"
        case {"event": "unprotected", "reason": reason}:
            return f"running unprotected: {reason}"
        case {"event": "stalled", "seconds": seconds, "ending": ending}:
            return f"queued GPU work has not finished in {seconds} s" + (
                "; ending it" if ending else ""
            )
        case {"event": "low_budget", "budget_bytes": budget, "memory_bytes": memory}:
            return (
                f"{memory >> 20:,} MiB of GPU memory are in use, and the log may take "
                f"{budget >> 20:,} MiB: raise CONCORDIA_LOG_BUDGET, unless much of it is zeros"
            )
        case {"event": "no_hooks", "reason": reason}:
            return f"some or all kernels will have no hooks: {reason}"
        case {"event": "engine_restarted", "reason": reason}:
            return f"restarted the checkpoint engine: {reason}"
        case {"event": "isolated", "request_id": request_id, "reason": reason}:
            return f"request {request_id} fails: {reason}"
        case {"event": "batch_limit", "limit": None}:
            return "batches have their usual size again"
        case {"event": "batch_limit", "limit": limit}:
            return f"a fault repeats only in a batch, so at most {limit} requests run together"
        case {"event": "rebuilt", "total_ms": float(total), "token_count": count}:
            return f"rebuilt KV from parity in {total:,.0f} ms (tokens: {count})"
        case {"event": "no_engine_restart", "reason": reason}:
            return f"the server will not outlive its engine: {reason}"
        case {"event": "server_engine_died", "exit_code": int(exit_code)}:
            return f"the server's engine {describe_exit(exit_code)}; its requests wait"
        case {"event": "server_engine_restarted", "total_ms": float(total), "request_count": count}:
            return f"restarted the server's engine in {total / 1e3:.1f} s (requests: {count})"
        case {"event": "server_engine_lost", "reason": reason}:
            return f"cannot restart the server's engine: {reason}"
        case {"event": "incident", "summary": summary, "path": path}:
            return f"{summary} Report: {path}" if path else str(summary)
        case {"event": "metrics", "address": address}:
            return f"serving metrics at {address}"
        case {"event": "restart", "reason": reason, "number": n, "limit": limit, "delay_s": delay}:
            return f"{reason}: restart {n}{f' of {limit}' if limit else ''} in {delay:g} s"
        case {"event": "gave_up", "reason": reason}:
            return f"{reason}, and no restart is left"
        case {"event": "state_kept", "path": path}:
            return f"named state is kept for now; to resume from it, pass --state-dir={path}"
        case {"event": "state_removed", "path": path, "reason": reason}:
            return f"removed the named state in {path}: {reason}"
        case {"event": "no_gpu", "reason": reason}:
            return f"no GPU, so the command runs unprotected: {reason}"
    return None


def _open_event_file(path: Path) -> int:
    """Non-blocking, so that a pipe that nobody reads cannot hang the supervisor."""
    return os.open(
        path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o666
    )


def _is_rotated(path: Path, fd: int) -> bool:
    """Whether the regular file `fd` has been renamed or removed."""
    opened = os.fstat(fd)
    if not stat.S_ISREG(opened.st_mode):
        return False
    try:
        return not os.path.samestat(opened, path.stat())
    except FileNotFoundError:
        return True


class Events:
    """Reports events from any thread. Once it is constructed, no failure to write is an error."""

    def __init__(self, settings: Settings) -> None:
        self.listeners: list[Callable[[Mapping[str, Any]], None]] = []  # they must not block
        self._quiet = settings.quiet
        self._path = settings.events
        self._lock = threading.Lock()
        self._has_reported_no_gpu = False
        self._has_reported_write_error = False
        self._file: int | None = None
        if self._path is not None:
            try:
                self._file = _open_event_file(self._path)
                # A path such as /dev/stdout later names another file, and is never rotated.
                self._can_rotate = not str(self._path.absolute()).startswith(
                    ("/dev/std", "/dev/fd/", "/proc/")
                )
            except OSError as error:
                raise SettingError(
                    f"CONCORDIA_EVENTS: cannot append to {str(self._path)!r}: {error.strerror}"
                ) from None

    def emit(self, event: str, pid: int | None = None, **fields: object) -> None:
        with self._lock:
            if event == "no_gpu":
                if self._has_reported_no_gpu:
                    return
                self._has_reported_no_gpu = True
            record = {"time": round(time.time(), 6), "event": event, "pid": pid, **fields}
            self.notify_listeners(record)
            self._append(record)
        if not self._quiet and (sentence := describe_event(record)):
            print_message(sentence if pid is None else f"process {pid}: {sentence}")

    def notify_listeners(self, record: Mapping[str, Any]) -> None:
        for listener in self.listeners:
            listener(record)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _append(self, record: Mapping[str, object]) -> None:
        if self._file is None or self._path is None:
            return
        with suppress(OSError):  # then the old file gets it
            if self._can_rotate and _is_rotated(self._path, self._file):
                rotated_file, self._file = self._file, _open_event_file(self._path)
                os.close(rotated_file)
        try:
            # One write a line, so that several supervisors can share a file.
            os.write(self._file, json.dumps(record, default=str).encode() + b"\n")
        except OSError as error:
            if not self._has_reported_write_error:
                self._has_reported_write_error = True
                print_message(f"events are missing from {self._path}: {error.strerror}")
