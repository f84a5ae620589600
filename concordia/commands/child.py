"""Run a command so that neither it nor its caller notices the process in between.

The command shares our process group and terminal. We block every signal that can be passed on and
take them one at a time, since only then does the kernel tell us who sent each.
"""

import ctypes
import errno
import os
import signal
import stat
import time
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from concordia.commands.descendants import RunMarker
from concordia.events import print_message

CANNOT_EXECUTE = 126
NOT_FOUND = 127
STDERR = 2

_SI_KERNEL = 0x80
_STOP_REQUESTS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_FROM_TERMINAL = {signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, signal.SIGHUP, *_SUSPENDING}
# Ignored by Python as it starts. Our own failed writes raise them, so they are not passed on.
_PYTHON_IGNORES = {signal.SIGPIPE, signal.SIGXFSZ}
_AWAITED = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP} - _PYTHON_IGNORES


def read_original_environment() -> dict[str, str]:
    """The environment as it was given to us, before Python set LC_CTYPE in it."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def to_shell_status(returncode: int) -> int:
    """An exit status as a shell shows it: 128+n after signal n."""
    return returncode if returncode >= 0 else 128 - returncode


def _to_c_strings(texts: Sequence[str]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts), None)


def _list_inheritable_descriptors() -> set[int]:
    fds = set()
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # the listing's own descriptor is closed by now
            if os.get_inheritable(int(path.name)):
                fds.add(int(path.name))
    return fds


def redirect_to_null(fd: int) -> None:
    null_fd = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_fd, fd)
    os.close(null_fd)


class Child:
    """Construct it before any thread or descriptor is made: threads inherit the blocked signals."""

    def __init__(self) -> None:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._sigchld = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it loses statuses
        self._inherited_fds = _list_inheritable_descriptors() - {STDERR}
        self.exit_callbacks: dict[int, Callable[[int, int], None]] = {}  # get pid and return code
        self.is_stop_requested = False
        self.pid = 0
        self._ctrl_c = False
        # Fill any closed standard descriptor, or a message for stderr could land in a socket.
        # The filler closes on exec.
        while (filler := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(filler)

    def spawn(
        self, command: Sequence[str], environment: Mapping[str, str], marker: RunMarker
    ) -> None:
        """Start the command. If it cannot be run, the child says why and exits with 126 or 127."""
        early = signal.sigpending() & _AWAITED - {signal.SIGCHLD}
        self.pid = os.fork()
        if self.pid == 0:
            try:
                marker.mark_current_process()
                self._exec_command(command, environment)
            finally:
                os._exit(CANNOT_EXECUTE)
        for number in early:  # sent before the command was there, even if to the whole group
            signal.sigtimedwait({number}, 0)
            self.is_stop_requested |= _is_stop_request(number)
            os.kill(self.pid, number)

    def release_descriptors(self, keep_files: bool) -> None:
        """Closes our copies of the caller's descriptors, except stderr, so that the other end of a
        pipe sees the command close it. Closing a regular file would drop the POSIX lock that a
        wrapper took on it before it exec'd us, so the launcher passes `keep_files`.
        """
        while self._inherited_fds:
            fd = self._inherited_fds.pop()
            if keep_files and stat.S_ISREG(os.fstat(fd).st_mode):
                continue
            if fd < STDERR:
                redirect_to_null(fd)
            else:
                os.close(fd)

    def wait(self) -> int:
        """Pass signals on and follow job control until the command ends. Returns its status."""
        stopped_by = None
        suspending = False
        while True:
            received = signal.sigwaitinfo(_AWAITED)
            changed, status = self._reap()
            self.is_stop_requested |= (
                _is_stop_request(received.si_signo) and received.si_pid != self.pid
            )
            self._ctrl_c |= (received.si_signo, received.si_code) == (signal.SIGINT, _SI_KERNEL)
            if changed and _has_exited(status):
                returncode = os.waitstatus_to_exitcode(status)
                self._ctrl_c &= returncode == -signal.SIGINT
                return to_shell_status(returncode)
            if changed:
                stopped_by = os.WSTOPSIG(status) if os.WIFSTOPPED(status) else None

            if received.si_signo == signal.SIGCONT:
                if stopped_by or suspending:  # otherwise it was sent to the whole group
                    self._forward_signal(signal.SIGCONT)
                    stopped_by, suspending = None, False
            elif received.si_signo != signal.SIGCHLD and not self._has_child_received(received):
                self._forward_signal(received.si_signo)

            # A shell learns of Ctrl-Z only when we stop too. A plain SIGSTOP of the command is
            # not followed: whoever sent it will not know to continue us.
            suspending |= received.si_signo in _SUSPENDING
            if stopped_by and (suspending or (changed and stopped_by in _SUSPENDING)):
                suspending = False
                _stop_unless_continued(stopped_by)

    def sleep_between_attempts(self, seconds: float) -> None:
        """Sleep for `seconds`. Signals apply to the launcher, and are not queued for the next
        command.
        """
        deadline = time.monotonic() + seconds
        while received := signal.sigtimedwait(_AWAITED, max(0, deadline - time.monotonic())):
            self._reap()  # as PID 1 we get every orphan in the container
            number = received.si_signo
            if _is_stop_request(number, _STOP_REQUESTS | {signal.SIGHUP}):
                self.is_stop_requested = True
                self._ctrl_c = (number, received.si_code) == (signal.SIGINT, _SI_KERNEL)
                return
            if number in _SUSPENDING:
                _stop_unless_continued(number)

    def propagate_ctrl_c(self) -> None:
        """Terminate by SIGINT if Ctrl-C killed the command. A shell script stops only when its own
        child does.
        """
        if self._ctrl_c:
            _take_default_action(signal.SIGINT)

    def _reap(self) -> tuple[bool, int]:
        """Whether the command's state has changed, and to what. Orphans are collected too."""
        latest = False, 0
        options = os.WNOHANG | os.WUNTRACED | os.WCONTINUED
        with suppress(ChildProcessError):
            while (change := os.waitpid(-1, options))[0]:
                if change[0] == self.pid:
                    latest = True, change[1]
                elif _has_exited(change[1]) and change[0] in self.exit_callbacks:
                    pid, returncode = change[0], os.waitstatus_to_exitcode(change[1])
                    self.exit_callbacks.pop(pid)(pid, returncode)
        return latest

    def _exec_command(self, command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
        for number in _PYTHON_IGNORES:
            signal.signal(number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, self._sigchld)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        # The C library's search is the one that env uses; Python's cannot run a script without #!.
        ctypes.CDLL(None, use_errno=True).execvpe(
            os.fsencode(command[0]),
            _to_c_strings(command),
            _to_c_strings([f"{name}={value}" for name, value in environment.items()]),
        )
        error = ctypes.get_errno()
        print_message(f"cannot run {command[0]!r}: {os.strerror(error)}")
        os._exit(NOT_FOUND if error == errno.ENOENT else CANNOT_EXECUTE)

    def _has_child_received(self, received: signal.struct_siginfo) -> bool:
        """Whether the command sent this signal, or the terminal sent it to both of us."""
        if received.si_code != _SI_KERNEL:
            return received.si_pid == self.pid
        if received.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid():
            return False  # a hang-up goes to the session's leader alone
        return received.si_signo in _FROM_TERMINAL and os.getpgid(self.pid) == os.getpgrp()

    def _forward_signal(self, number: int) -> None:
        try:
            os.kill(self.pid, number)
        except PermissionError:
            print_message(f"cannot pass signal {number} on: the command now runs as another user")


def _has_exited(status: int) -> bool:
    return os.WIFEXITED(status) or os.WIFSIGNALED(status)


def _is_stop_request(number: int, requests: Set[int] = _STOP_REQUESTS) -> bool:
    """Not if our caller had us ignore it, as nohup does, and a script for its background jobs."""
    return number in requests and signal.getsignal(number) != signal.SIG_IGN


def _stop_unless_continued(number: int) -> None:
    """Raising stop signal `number` discards a SIGCONT that arrives just after the check, as in any
    program that handles SIGTSTP. Job control waits for the stop before it sends SIGCONT. PID 1
    cannot stop itself, so its callers cannot wait, and it raises nothing.
    """
    if os.getpid() != 1 and signal.SIGCONT not in signal.sigpending():
        _take_default_action(number)


def _take_default_action(number: int) -> None:
    """Stop or die as this signal would have made us, were it not blocked."""
    if number != signal.SIGSTOP:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
