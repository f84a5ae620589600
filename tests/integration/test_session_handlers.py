"""The host side of the GPU handlers and the resident worker, over the fake driver."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from jit_handlers.nvrtc import get_nvrtc_version
from tests.fakes import fake_driver
from tools.harness import read_json_lines


def run_python(*arguments):
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())}
    result = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_log_restores_between_gpu_and_host_and_matches_the_model():
    assert "12 checkpoints" in run_python("-m", "tools.fuzz.session", "--seeds", "1", "gpu", "host")


def run_protected(directory, *arguments):
    """Returns the program's output and its events."""
    events = directory / "events"
    options = "--events", events, "--max-recoveries=1000", "--incident-dir=none"
    output = run_python("-m", "concordia.commands.run", *options, "--", sys.executable, *arguments)
    return output, read_json_lines(events)


@pytest.mark.parametrize("seed", range(2))
def test_a_gpu_session_and_its_program_survive_random_faults(tmp_path, seed):
    output, events = run_protected(tmp_path, "-m", "tests.programs.session_faults", str(seed))
    counts = Counter(event["event"] for event in events)
    assert counts["recovered"] == counts["fault"] == int(output) >= 5
    assert not counts["unprotected"]
    gap_reasons = {event["reason"] for event in events if event["event"] == "gap"}
    assert gap_reasons <= {"a Session has restored GPU regions"}


def test_a_resident_worker_works_under_the_launcher_but_ends_protection(tmp_path):
    output, events = run_protected(tmp_path, "-m", "tests.programs.resident_worker")
    assert output == "5000\n"
    (reason,) = (event["reason"] for event in events if event["event"] == "unprotected")
    assert "as kernels" in reason


def test_a_driver_that_is_older_than_nvrtc_is_reported_with_advice(start_program):
    major = get_nvrtc_version()[0] - 1
    program = start_program(FAKE_DRIVER_VERSION=f"{major}080")
    assert program("cuda.start(); a = buffer(4); cuda.read(a, 4).hex()") == "01000000"
    assert f"a CUDA {major} driver cannot load" in program.wait_for("unprotected")["reason"]


def test_resident_worker_runs_each_task_once_and_restores_the_context():
    assert run_python("-m", "tests.programs.resident_worker") == "5000\n"


def test_native_code_submits_through_the_header():
    code = "from tools.benchmark.session import measure_ring; print(len(list(measure_ring(500))))"
    assert run_python("-c", code) == "3\n"  # the case itself checks that each task ran once
