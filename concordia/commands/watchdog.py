"""Under --restart, ends a command that goes on running although its GPU process is dead."""

import os
import select
import signal
import threading
from collections.abc import Callable
from contextlib import suppress

from concordia.syscalls import open_pidfd, send_pidfd_signal

GRACE_SECONDS = 30.0  # for the command to exit, or to replace the process itself
_KILL_TIMEOUT_SECONDS = 15.0
_POLL_INTERVAL_SECONDS = 1.0


class Watchdog:
    """`get_failure` returns why the command is useless, or None."""

    def __init__(self, command_pid: int, get_failure: Callable[[], str | None]) -> None:
        self.failure: str | None = None  # once it has ended the command
        self._get_failure = get_failure
        self._pidfd = open_pidfd(command_pid)
        threading.Thread(target=self._watch_command, name="watchdog", daemon=True).start()

    def _wait_for_exit(self, timeout_seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._pidfd, select.POLLIN)
        return bool(poller.poll(timeout_seconds * 1000))

    def _watch_command(self) -> None:
        failed_seconds = 0.0
        while not self._wait_for_exit(_POLL_INTERVAL_SECONDS):
            failure = self._get_failure()
            failed_seconds = failed_seconds + _POLL_INTERVAL_SECONDS if failure else 0
            if failed_seconds > GRACE_SECONDS:
                self.failure = failure
                with suppress(OSError):
                    send_pidfd_signal(self._pidfd, signal.SIGTERM)
                    if not self._wait_for_exit(_KILL_TIMEOUT_SECONDS):
                        send_pidfd_signal(self._pidfd, signal.SIGKILL)
                break
        os.close(self._pidfd)
