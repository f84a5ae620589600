"""The system calls that some builds of CPython do not expose."""

import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest

from concordia.syscalls import create_memfd, open_pidfd, send_pidfd_signal


def test_a_memfd_is_named_writable_and_not_inherited():
    with os.fdopen(create_memfd("example"), "r+b", buffering=0) as file:
        assert file.write(b"data") == 4
        assert "memfd:example" in str(Path(f"/proc/self/fd/{file.fileno()}").readlink())
        assert not os.get_inheritable(file.fileno())


def test_a_failure_raises_the_error_for_its_errno():
    with pytest.raises(OSError, match=re.escape(os.strerror(22))):
        create_memfd("x" * 300)


def test_a_pidfd_signals_its_process_and_reports_its_exit():
    with subprocess.Popen(["sleep", "60"]) as child, os.fdopen(open_pidfd(child.pid)) as pidfd:
        send_pidfd_signal(pidfd.fileno(), signal.SIGKILL)
        assert select.select([pidfd], [], [], 60)[0] == [pidfd]
        assert child.wait() == -signal.SIGKILL
        with pytest.raises(ProcessLookupError):
            send_pidfd_signal(pidfd.fileno(), signal.SIGKILL)
