"""Named state in the default directory is never removed while in use, or without a message."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from concordia import Session
from concordia.liveness import is_running
from tests.conftest import find_supervisor, wait_until

# concordia-run with its own /dev/shm, since any run collects the leftovers of the same user.
LAUNCHER = """
import pathlib, sys
from concordia.commands import run, state
state.SHARED_MEMORY_DIRECTORY = pathlib.Path(sys.argv.pop(1))
state._MAX_RETAINED_SHARE = float(sys.argv.pop(1))
run.main()
"""
SAVE_CHECKPOINT = """
import os, sys, concordia, numpy
session = concordia.Session()
session.register("values", numpy.ones(8))
step = (session.restore() or {"step": 0})["step"] + 1
session.checkpoint({"step": step}).wait()
print(step, session.state_dir, flush=True)
"""


@pytest.fixture
def launch(gpu_environment, tmp_path):
    @contextmanager
    def launch(source, *options, max_share=0.25):
        launcher = [sys.executable, "-c", LAUNCHER, tmp_path, str(max_share), *options]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*launcher, sys.executable, "-c", source]
        with subprocess.Popen(command, env=gpu_environment, text=True, **pipes) as process:
            yield process

    return launch


@pytest.fixture
def run(launch):
    def run(*arguments, **keywords):
        with launch(*arguments, **keywords) as process:
            return process.communicate(timeout=100)

    return run


@pytest.fixture
def kept_directory(run):
    stdout, _ = run(SAVE_CHECKPOINT + "sys.exit(3)")
    return Path(stdout.split()[-1])


@pytest.mark.parametrize("restart_count", [0, 1])
def test_a_failed_run_keeps_its_state_and_says_how_to_resume(run, restart_count, tmp_path):
    stdout, stderr = run(SAVE_CHECKPOINT + "sys.exit(3)", f"--restart={restart_count}")
    directory, option = Path(stdout.split()[-1]), stderr.split()[-1]
    assert option == f"--state-dir={directory}"
    assert run("pass") == ("", "")
    assert run(SAVE_CHECKPOINT, option) == (f"{restart_count + 2} {directory}\n", "")
    run("pass", max_share=1e-15)
    assert list(tmp_path.iterdir()) == [directory]  # it is now the user's


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(SAVE_CHECKPOINT, id="success"),
        pytest.param("import concordia; concordia.Session(); exit(3)", id="no_checkpoint"),
    ],
)
def test_state_that_nothing_can_resume_from_is_removed(run, source, tmp_path):
    _, stderr = run(source)
    assert (stderr, list(tmp_path.iterdir())) == ("", [])


def test_a_stopped_run_keeps_its_state(launch):
    with launch(SAVE_CHECKPOINT + "sys.stdin.read()") as launcher:
        directory = launcher.stdout.readline().split()[-1]
        launcher.terminate()
        assert f"pass --state-dir={directory}" in launcher.stderr.read()
    assert list(Path(directory).iterdir())


@pytest.mark.parametrize("kill_supervisor", [False, True])
@pytest.mark.parametrize("closing", ["", "session.close(); "], ids=["open", "closed"])
def test_the_next_run_keeps_the_state_of_a_running_program(launch, run, kill_supervisor, closing):
    with launch(f"{SAVE_CHECKPOINT}{closing}print(os.getpid(), flush=True); input()") as launcher:
        directory = Path(launcher.stdout.readline().split()[-1])
        pids = [int(launcher.stdout.readline()), find_supervisor(launcher.pid)]
        launcher.kill()
        launcher.wait()
        if kill_supervisor:
            os.kill(pids[1], signal.SIGKILL)
            wait_until(lambda: not is_running(pids[1]))
        for _ in range(2):
            assert run("pass", max_share=1e-15) == ("", "")
        assert (directory / "concordia.log").exists()
        _, stderr = launcher.communicate("\n", timeout=100)
    wait_until(lambda: not any(map(is_running, pids)))
    assert f"--state-dir={directory}" in stderr + run("pass")[1]
    assert (directory / "concordia.log").exists()


def test_a_daemon_keeps_its_state_after_the_command_exits(launch):
    with launch(f"import os; os.fork() and os._exit(0); input(){SAVE_CHECKPOINT}") as launcher:
        assert launcher.wait(100) == 0
        stdout, stderr = launcher.communicate("\n", timeout=100)
    assert f"--state-dir={stdout.split()[-1]}" in stderr


@pytest.mark.parametrize("wait_flags", [0, os.WNOWAIT], ids=["reaped", "zombie"])
def test_the_supervisor_keeps_stderr_if_its_last_process_has_just_exited(wait_flags):
    script = f"""
import os
from concordia.commands.supervisor_process import _release_unshared_stderr
pid = os.posix_spawnp("true", ["true"], {{}})
os.waitid(os.P_PID, pid, os.WEXITED | {wait_flags})
_release_unshared_stderr({{pid}})
os.write(2, b"state is kept")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert result.stderr == b"state is kept"


def test_kept_state_expires_with_a_message(run, kept_directory, tmp_path):
    os.utime(kept_directory.with_suffix(".lock"), (0, time.time() - 25 * 3600))
    assert f"{kept_directory}: its run failed over 24 hours ago" in run("pass")[1]
    assert list(tmp_path.iterdir()) == []


def test_kept_state_that_takes_too_much_memory_is_removed_unless_open(run, kept_directory):
    with Session(kept_directory) as session:
        session.register("values", np.zeros(8))
        assert run("pass", max_share=1e-15) == ("", "")
        assert session.restore() == {"step": 1}
    assert f"removed the named state in {kept_directory}" in run("pass", max_share=1e-15)[1]
    assert not kept_directory.exists()
