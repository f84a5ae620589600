"""Runs concordia-run as a caller does: directly, or on a terminal."""

import os
import pty
import select
import subprocess
import sys
from pathlib import Path

from concordia.commands import RUN

ROOT = Path(__file__).parents[2]

# Prints the number and sender of each signal that it gets, until SIGTERM.
LISTENER = [
    sys.executable,
    "-Sc",
    """
import os, signal as s
awaited = {s.SIGHUP, s.SIGINT, s.SIGQUIT, s.SIGUSR1, s.SIGTERM, s.SIGRTMIN}
s.pthread_sigmask(s.SIG_BLOCK, awaited)
print("ready", os.getpid(), os.getppid(), flush=True)
while (got := s.sigwaitinfo(awaited)).si_signo != s.SIGTERM:
    print("got", got.si_signo, "from", got.si_pid, flush=True)
raise SystemExit(7)
""",
]


def create_environment(driver_directory):
    return {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": ROOT,
        "LD_LIBRARY_PATH": driver_directory,
        "CONCORDIA_INCIDENT_DIR": "none",
    }


def build_empty_library(path):
    subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", path], check=True)


def run_launcher(env, *arguments, **options):
    return subprocess.run(
        [*RUN, *arguments], env=env, capture_output=True, text=True, timeout=60, **options
    )


class Terminal:
    """A program as the session leader of a new terminal."""

    def __init__(self, command, env):
        self.master, slave = pty.openpty()
        self.process = subprocess.Popen(command, env=env, preexec_fn=lambda: os.login_tty(slave))
        os.close(slave)
        self.unread = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        self.process.kill()
        self.process.wait()

    def hang_up(self):
        if self.master is not None:
            os.close(self.master)
            self.master = None

    def type(self, text):
        os.write(self.master, text.encode())

    def read_line_after(self, start):
        while "\n" not in self.unread.partition(start)[2]:
            assert select.select([self.master], [], [], 60)[0], self.unread
            self.unread += os.read(self.master, 4096).decode()
        rest, _, self.unread = self.unread.partition(start)[2].partition("\n")
        return rest.strip()
