"""Starts a console for each pair of descriptors, as torchrun starts ranks, and waits for all."""

import os
import subprocess
import sys

fds = list(map(int, sys.argv[1:]))
console = [sys.executable, "-S", "-m", "tests.programs.console"]
pairs = zip(fds[::2], fds[1::2], strict=True)
ranks = [
    subprocess.Popen(console, stdin=stdin_fd, stdout=stdout_fd) for stdin_fd, stdout_fd in pairs
]
for fd in fds:
    os.close(fd)
for rank in ranks:
    rank.wait()
