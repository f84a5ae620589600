"""The drill and the real concordia-run, over a supervisor that follows a script."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from concordia.commands.drill import find_first_difference

# Put in place of the supervisor as Python starts. It begins in a gap, and is in another after each
# recovery. Each fault adds a line to the file FAULTS, which is all that the command sees of it.
SUPERVISOR = """
import contextlib, os, sys, types

class Supervisor(contextlib.nullcontext):
    address = "scripted"

    def __init__(self, settings, events):
        super().__init__(self)
        self.emit, self.states = events.emit, ["gap"]

    def start(self):
        if os.environ["OUTCOME"] in ("unprotected", "no_gpu"):
            self.emit(os.environ["OUTCOME"], 42, reason="it calls [/cuOdd]")
            self.mark()
        else:
            self.emit("protected", 42)

    def get_status(self):
        from concordia.control import Status
        self.state = self.states.pop() if self.states else "protected"
        return [Status(42, "job", self.state, None, 0.0, 0, 0, None)]

    def operate(self, pid, operation, device):
        assert (pid, self.state) == (42, "protected")
        self.emit("fault", pid, error="CUDA_ERROR_ILLEGAL_ADDRESS", call="cuCtxSynchronize")
        if os.environ["OUTCOME"] == "refused":
            self.emit("refused", pid, error="CUDA_ERROR_ILLEGAL_ADDRESS", reason="x", kernel="k")
        else:
            phases = {"fence": 1.0, "replay": 40.0}
            self.emit("recovered", pid, total_ms=41.0, phases=phases, replayed=1234,
                      restored_bytes=8000, checkpoint=5)
        if os.environ["OUTCOME"] == "retried":
            self.emit("retried", pid, total_ms=2.0, request_count=3, damaged_block_count=0)
        elif os.environ["OUTCOME"] == "retry_refused":
            self.emit("refused", pid, error="CUDA_ERROR_ILLEGAL_ADDRESS", reason="y", kernel=None)
        self.states = ["gap"]
        self.mark()

    def count_failed_processes(self):
        return 0

    def mark(self):
        with open(os.environ["FAULTS"], "a") as faults:
            print(file=faults)

sys.modules["concordia.supervisor"] = types.SimpleNamespace(Supervisor=Supervisor)
"""


def run_drill(env, *arguments):
    command = [sys.executable, "-m", "concordia.commands.main", "drill", *arguments]
    env = env | {"COLUMNS": "200"}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


@pytest.fixture
def scripted(gpu_environment, tmp_path):
    """Drills a command that, when supervised, works until it has seen `lasts` faults."""
    (tmp_path / "sitecustomize.py").write_text(SUPERVISOR)
    (tmp_path / "faults").touch()
    env = gpu_environment | {
        "PYTHONPATH": f"{tmp_path}:{gpu_environment['PYTHONPATH']}",
        "FAULTS": tmp_path / "faults",
    }

    def scripted(outcome="recovered", faults=1, lasts=1, then=":"):
        script = f"""
            echo tokens
            if [ "$CONCORDIA_SUPERVISOR" ]; then
                until [ $(wc -l < "$FAULTS") -ge {lasts} ]; do sleep 0.02; done
                {then}
            fi"""
        return run_drill(env | {"OUTCOME": outcome}, f"--faults={faults}", "--", "sh", "-c", script)

    return scripted


def test_a_passing_drill_shows_each_recovery(scripted):
    done = scripted(faults=2, lasts=2)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.count("CUDA_ERROR_ILLEGAL_ADDRESS in cuCtxSynchronize") == 2
    assert done.stdout.count("in 41.0 ms: fence 1.0, replay 40.0") == 2
    assert "PASSED\nSame output (7 bytes) and exit status (0). Faults survived: 2." in done.stdout


def test_step_retry_does_not_wait_for_checkpoints(scripted):
    done = scripted(outcome="retried", faults=10, lasts=10)
    assert "Faults survived: 10." in done.stdout
    fault_times = [float(each) for each in re.findall(r"([\d.]+) s +42 +fault", done.stdout)]
    assert fault_times[-1] - fault_times[0] < 5  # a checkpoint timeout for each would take 9 s


def test_faults_that_did_not_land_are_not_counted(scripted):
    done = scripted(faults=1000)
    assert done.returncode == 0
    assert "ended before all 1000 could land" in done.stdout


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ({"then": "echo more"}, "differs at line 2: nothing clean, 'more\\n' with faults"),
        ({"then": "exit 3"}, "exit status was 3, not 0"),
        ({"outcome": "no_gpu"}, "needs an NVIDIA GPU"),
        ({"outcome": "refused"}, "in kernel k: x"),
        ({"outcome": "retry_refused"}, "A recovery was refused."),
        ({"outcome": "unprotected"}, "No fault landed: the program was unprotected (it calls [/cu"),
    ],
)
def test_a_failing_drill_says_why(scripted, script, message):
    done = scripted(**script)
    assert done.returncode == 1
    assert "FAILED" in done.stdout
    assert message in done.stdout


def test_a_command_that_uses_no_gpu_does_not_pass(gpu_environment):
    done = run_drill(gpu_environment, "echo", "--faults", "is its own argument")
    assert done.returncode == 1
    assert "No fault landed: the program used no GPU" in done.stdout


def test_what_cannot_work_is_said_before_anything_runs(gpu_environment, cpu_environment, tmp_path):
    touch = ["touch", tmp_path / "ran"]
    for env, command, message in [
        (cpu_environment, touch, "needs an NVIDIA GPU"),
        (gpu_environment | {"CONCORDIA_INTERVAL": "soon"}, touch, "CONCORDIA_INTERVAL"),
        (gpu_environment, [tmp_path / "missing"], "No such file"),
    ]:
        done = run_drill(env, *command)
        (line,) = done.stderr.splitlines()
        assert (done.returncode, message in line) == (1, True)
    assert not (tmp_path / "ran").exists()


def test_a_difference_deep_in_a_long_line_is_shown(tmp_path):
    (tmp_path / "a").write_bytes(b"same\n" + b"1 " * 5000 + b"left\xff")
    (tmp_path / "b").write_bytes(b"same\n" + b"1 " * 5000 + b"right")
    message = find_first_difference(tmp_path / "a", tmp_path / "b")
    assert all(part in message for part in ("line 2", "1 left", "1 right"))
    assert len(message) < 200
    assert find_first_difference(tmp_path / "a", tmp_path / "a") is None
    assert "nothing with faults" in find_first_difference(tmp_path / "a", Path(os.devnull))
