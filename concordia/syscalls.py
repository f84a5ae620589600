"""Linux system calls, through libc.

A CPython that was built against an old glibc, as portable builds are, has no `os.memfd_create`,
`os.pidfd_open` or `signal.pidfd_send_signal`, whatever the system that runs it provides.
"""

import ctypes
import os

_MFD_CLOEXEC = 1
# glibc has wrappers for these only from 2.36. The numbers are the same on x86-64 and AArch64.
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN = 424, 434

_libc = ctypes.CDLL(None, use_errno=True)


def _check_result(result: int) -> int:
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result


def _invoke_syscall(number: int, *arguments: int) -> int:
    return _check_result(_libc.syscall(*map(ctypes.c_long, (number, *arguments))))


def create_memfd(name: str) -> int:
    """Returns a close-on-exec descriptor of a new, empty anonymous file."""
    return _check_result(_libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC))


def open_pidfd(pid: int) -> int:
    """Returns a close-on-exec descriptor that becomes readable when process `pid` exits."""
    return _invoke_syscall(_SYS_PIDFD_OPEN, pid, 0)


def send_pidfd_signal(pidfd: int, signal_number: int) -> None:
    _invoke_syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0)
