"""The process harness of the benchmarks and the GPU tests, on the fake driver."""

import subprocess
import sys
from functools import partial

import pytest

from concordia.liveness import is_running
from tests.fakes import fake_driver
from tools.harness import ROOT, Harness, ProcessError, create_python_command


@pytest.fixture
def harness(tmp_path):
    with Harness(tmp_path) as harness:
        yield harness


def test_a_protected_process_recovers_and_is_killed_with_its_descendants(harness):
    command = create_python_command("tests.programs.console")
    process = harness.start("0.6B", command, [], {"LD_LIBRARY_PATH": str(fake_driver.build())})
    expected = process.request("cuda.start(); a = buffer(1000, 5); contents(a, 1000)")
    process.operate("checkpoint")
    process.inject_fault()
    assert process.request("contents(a, 1000)") == expected
    process.wait_until(lambda: process.read_events("recovered"), "a recovery")
    status = process.get_status()
    harness.close()
    assert not any(map(is_running, (status.pid, status.engine_pid, status.supervisor_pid)))


def test_a_function_returns_its_value_or_fails_with_its_log(harness):
    assert harness.call(partial(int, "7")) == 7
    with pytest.raises(ProcessError, match=r"(?s)exit status 1.*invalid literal"):
        harness.call(partial(int, "x"))


def test_a_process_that_does_not_reply_times_out(harness):
    process = harness.start("idle", [sys.executable, "-c", "import signal; signal.pause()"])
    with pytest.raises(ProcessError, match=r"no output in 0\.05 s"):
        process.read_line(0.05)
    with pytest.raises(ProcessError, match=r"no exit in 0\.05 s"):
        process.finish(0.05)


def test_gpu_tests_are_collected_only_on_request():
    command = create_python_command("pytest", "--collect-only", "-q", "tests/gpu/test_nccl.py")
    for options, status in ([], pytest.ExitCode.NO_TESTS_COLLECTED), (["-mgpu"], 0):
        assert subprocess.run([*command, *options], cwd=ROOT).returncode == status
