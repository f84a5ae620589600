"""Processes that the command leaves running stay protected, and concordia-run still exits."""

import os
import select
import socket
import subprocess
import sys

import pytest

from concordia import control
from concordia.commands import RUN
from concordia.liveness import is_running
from tests.conftest import ROOT, find_supervisor, wait_until
from tests.fakes import fake_driver

SETUP = "cuda.start(); address = buffer(1000); contents(address, 1000)"
FAULT = "fault(address, 4000); contents(address, 1000)"
# The command exits when the daemon writes to the pipe.
DAEMONIZE = """
    import os
    read_fd, write_fd = os.pipe()
    if os.fork():
        os.read(read_fd, 1)
        os._exit(0)
    os.setsid()
"""
# As setproctitle does.
OVERWRITE_ENVIRONMENT = """
    for name, value in os.environ.items():
        os.putenv(name, value)
    start, end = map(int, open("/proc/self/stat").read().rpartition(")")[2].split()[47:49])
    ctypes.memset(start, 0, end - start)
"""


def end_command(program):
    program.execute("os.write(write_fd, b'x')")
    assert program.child.wait(60) == 0


def test_a_daemon_that_uses_the_gpu_stays_protected(start_program):
    program = start_program()
    program.execute(DAEMONIZE)
    expected = program(SETUP)
    status = program.status
    end_command(program)
    program.checkpoint()
    assert program(FAULT) == expected
    program.wait_for("recovered")
    program.finish()
    wait_until(lambda: not is_running(status.supervisor_pid) and not is_running(status.engine_pid))
    assert control.discover(program.child.pid) == []


def test_a_worker_that_a_daemon_starts_later_is_protected(start_program):
    program = start_program()
    program.execute(DAEMONIZE + OVERWRITE_ENVIRONMENT)
    supervisor_pid = find_supervisor(program.child.pid)
    end_command(program)
    for _ in range(3):
        program.execute("os.fork() and os._exit(0); time.sleep(0.3)")
    worker = f"from tests.programs.console import *; {SETUP}; {FAULT}"
    assert program(f"import subprocess; subprocess.call([sys.executable, '-Sc', {worker!r}])") == 0
    program.wait_for("recovered")
    program.finish()
    wait_until(lambda: not is_running(supervisor_pid))


@pytest.mark.parametrize("options", [[], ["--restart=1"]])
def test_the_callers_pipes_and_the_metrics_port_are_released(options, endpoint):
    source = f"""
import os, sys
from tests.programs.console import *
read_fd, write_fd = os.pipe()
if os.fork():
    os.read(read_fd, 1)
    os._exit(0)
{SETUP}
for fd in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
os.write(write_fd, b"x")
sys.stdin.read()
"""
    with subprocess.Popen(
        [*RUN, *options, f"--metrics={endpoint.port}", sys.executable, "-Sc", source],
        env=os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())},
        cwd=ROOT,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as launcher:
        assert launcher.wait(60) == 0
        socket.create_server(("127.0.0.1", endpoint.port)).close()
        assert select.select([launcher.stdout], [], [], 60)[0]
        assert launcher.stdout.read() == b""
        (client,) = control.discover(launcher.pid)
        (status,) = client.get_status()
        assert is_running(status.engine_pid)
    wait_until(lambda: not is_running(status.supervisor_pid))
