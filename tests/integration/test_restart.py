"""concordia-run --restart, and the directory that it provides for named state."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from concordia.commands import RUN
from concordia.commands.restart import compute_next_delay
from tests.conftest import find_supervisor, wait_until
from tests.fakes import fake_driver
from tests.support.launcher import Terminal, run_launcher

# Sets $attempt to 1, 2, ... by means of the state directory.
COUNT = """
mkdir -p "$CONCORDIA_STATE_DIR"; echo >> "$CONCORDIA_STATE_DIR/count"
attempt=$(wc -l < "$CONCORDIA_STATE_DIR/count")
"""


@pytest.fixture
def env(gpu_environment):
    return gpu_environment


def run_with_restarts(env, restarts, script, *options, **more):
    return run_launcher(env, f"--restart={restarts}", *options, "sh", "-c", COUNT + script, **more)


@contextmanager
def start_launcher(env, script, **options):
    command = [*RUN, "--restart=9", "sh", "-c", COUNT + script]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, process_group=0, **pipes, **options) as launcher:
        try:
            yield launcher
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


@pytest.mark.parametrize("machine", ["gpu_environment", "cpu_environment"])
def test_a_command_is_restarted_until_it_succeeds(request, machine, tmp_path):
    script = "echo $attempt; case $attempt in 1) kill -9 $$;; 2) exit 3;; esac"
    done = run_with_restarts(
        request.getfixturevalue(machine), 5, script, f"--events={tmp_path}/events"
    )
    assert (done.returncode, done.stdout.split()) == (0, ["1", "2", "3"])
    assert done.stderr.splitlines()[-2:] == [
        "concordia: the command died of signal 9: restart 1 of 5 in 0.1 s",
        "concordia: the command exited with status 3: restart 2 of 5 in 0.2 s",
    ]
    *_, first, second = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert second["time"] - first["time"] >= first["delay_s"]


def test_with_no_restart_left_the_status_is_the_last_attempts(env):
    done = run_with_restarts(env, 1, "exit $((attempt + 10))")
    assert done.returncode == 12
    assert done.stderr.endswith("exited with status 12, and no restart is left\n")


@pytest.mark.parametrize(("script", "status"), [("kill $$", 143), ("no-such-command", 127)])
def test_what_a_restart_cannot_fix_is_final(env, script, status):
    done = run_with_restarts(env, 3, f"echo $attempt; {script}")
    assert (done.returncode, done.stdout) == (status, "1\n")


@pytest.mark.parametrize(("deaths", "attempts", "status"), [(0, 1, 0), (1, 2, 0), (2, 2, 1)])
def test_status_0_does_not_hide_a_dead_gpu_process(env, deaths, attempts, status):
    worker = (
        "import os, sys; from tests.programs.console import buffer, contents, cuda;"
        "cuda.start(); contents(buffer(1), 1);"
        f"int(sys.argv[1]) > {deaths} or os.kill(os.getpid(), 9)"
    )
    script = f"echo $attempt; {sys.executable} -Sc '{worker}' $attempt; sleep 0.2"
    done = run_with_restarts(env | {"LD_LIBRARY_PATH": fake_driver.build()}, 1, script)
    assert (len(done.stdout.split()), done.returncode) == (attempts, status), done.stderr
    assert done.stderr.count("a GPU process died") == deaths


def test_delays_double_to_a_limit_and_a_long_run_resets_them():
    delays = [0]
    for _ in range(11):
        delays.append(compute_next_delay(delays[-1], run_seconds=1))
    assert delays[1:] == [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]
    assert compute_next_delay(30, run_seconds=61) == 0.1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_after_the_operators_signal_even_a_failure_is_final(env, number):
    script = "trap 'exit 5' TERM INT; echo ready; while :; do sleep 0.02; done"
    with start_launcher(env, script) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(number)
        assert (launcher.communicate(timeout=60), launcher.returncode) == (("", ""), 5)


def test_a_reload_is_no_request_to_stop(env):
    script = "[ $attempt = 2 ] && exit; trap 'exit 5' HUP; echo ready; while :; do sleep 0.02; done"
    with start_launcher(env, script) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGHUP)
        assert launcher.wait(60) == 0


def test_sigterm_ends_the_delay(env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from concordia.commands import restart; restart._INITIAL_DELAY = restart._MAX_DELAY = 999"
    )
    environment = env | {"PYTHONPATH": f"{env['PYTHONPATH']}:{tmp_path}"}
    with start_launcher(environment, "exit 3") as launcher:
        assert "restart 1 of 9 in 999 s" in launcher.stderr.readline()
        launcher.terminate()
        assert (launcher.wait(60), launcher.stderr.read()) == (3, "")


def test_ctrl_c_is_final(env):
    script = "trap 'exit 5' INT; echo ready; while :; do sleep 0.02; done"
    with Terminal([*RUN, "--restart=9", "sh", "-c", script], env) as terminal:
        terminal.read_line_after("ready")
        terminal.type("\x03")
        assert terminal.process.wait(60) == 5


def test_nothing_of_the_old_attempt_is_left_and_other_children_survive(env, tmp_path):
    script = f"""{COUNT}
        if [ $attempt = 2 ]; then [ -e /proc/$(cat daemon) ] || echo gone; exit; fi
        setsid sh -c 'trap "" TERM; sleep 100 & echo $! > daemon; wait' &
        until [ -s daemon ]; do sleep 0.01; done; exit 1"""
    caller = 'sleep 100 > /dev/null 2>&1 & echo $!; exec "$@"'
    command = ["sh", "-c", caller, "sh", *RUN, "--restart=1", "sh", "-c", script]
    output = subprocess.check_output(command, env=env, cwd=tmp_path, text=True, timeout=60)
    bystander, result = output.split()
    wait_until(lambda: "State:\tS" in Path(f"/proc/{bystander}/status").read_text())
    os.kill(int(bystander), signal.SIGKILL)
    assert result == "gone"


def test_orphans_do_not_pile_up_as_zombies(env):
    with start_launcher(env, "(true & echo $!); exec sleep 100") as launcher:
        orphan = Path("/proc", launcher.stdout.readline().strip())
        wait_until(lambda: not orphan.exists())
        assert launcher.poll() is None


def test_every_attempt_starts_as_the_first_did(env):
    def lower_the_limit():
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard_limit))

    script = "ulimit -n; ls /proc/self/fd; grep ^Sig[BI] /proc/self/status; echo $LD_PRELOAD"
    done = run_with_restarts(env, 1, script + "; echo END; exit 1", preexec_fn=lower_the_limit)
    first, second, _ = done.stdout.split("END\n")
    assert first == second
    assert first.startswith("200\n")


def test_a_child_that_ends_between_two_attempts_is_reaped():
    script = """
import os
from concordia.commands.child import Child
launcher = Child()
orphan = os.posix_spawnp("true", ["true"], {})
os.waitid(os.P_PID, orphan, os.WEXITED | os.WNOWAIT)
launcher.sleep_between_attempts(0)
print(os.path.exists(f"/proc/{orphan}"))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_the_private_directory_is_in_memory_and_ends_with_the_run(env):
    done = run_with_restarts(
        env, 0, 'echo "$CONCORDIA_STATE_DIR"; stat -fc %T "$CONCORDIA_STATE_DIR"'
    )
    directory, file_system = done.stdout.split()
    assert (file_system, Path(directory).exists()) == ("tmpfs", False)


def test_the_directory_of_a_killed_launcher_lasts_as_long_as_its_command(env):
    with start_launcher(env, 'echo "$CONCORDIA_STATE_DIR"; exec sleep 100') as launcher:
        directory = Path(launcher.stdout.readline().strip())
        run_launcher(env, "true")
        assert directory.exists()
        launcher.kill()
        launcher.wait()
        run_launcher(env, "true")
        assert directory.exists()
    wait_until(lambda: not directory.exists())


def test_the_next_attempt_replaces_a_killed_supervisor(env):
    worker = (
        "from tests.programs.console import buffer, contents, cuda, fault;"
        "cuda.start(); fault(); contents(buffer(1), 1)"
    )
    script = f"[ $attempt = 1 ] && {{ echo; read line; exit 1; }}; {sys.executable} -Sc '{worker}'"
    environment = env | {"LD_LIBRARY_PATH": fake_driver.build()}
    with start_launcher(environment, script, stdin=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        os.kill(find_supervisor(launcher.pid), signal.SIGKILL)
        assert "unprotected: the supervisor was killed by signal 9" in launcher.stderr.readline()
        _, stderr = launcher.communicate(timeout=60)
        assert (launcher.returncode, "recovered in" in stderr) == (0, True), stderr


def test_the_users_directory_is_used_and_kept(env, tmp_path):
    run_with_restarts(env | {"CONCORDIA_STATE_DIR": tmp_path}, 1, "exit 1")
    assert (tmp_path / "count").read_text() == "\n\n"


def test_flags_for_named_state_reach_the_command(env, tmp_path):
    flags = ["--state-dir=my state", "--fsync=always", "--state-budget=1g"]
    seen = run_launcher(
        env | {"CONCORDIA_FSYNC": "no"}, *flags, "env", cwd=tmp_path
    ).stdout.splitlines()
    assert f"CONCORDIA_STATE_DIR={tmp_path}/my state" in seen
    assert {"CONCORDIA_FSYNC=always", "CONCORDIA_STATE_BUDGET=1g"} <= set(seen)


@pytest.mark.parametrize(
    ("ending", "attempts"), [("os._exit(0)", 1), ("os._exit(1)", 2), ("raise SystemExit(3)", 2)]
)
def test_a_gpu_process_is_judged_by_its_own_status(env, ending, attempts):
    worker = f"import os; from tests.programs.console import cuda; cuda.start(); {ending}"
    script = f"echo $attempt; {sys.executable} -Sc '{worker}'; true"
    done = run_with_restarts(env | {"LD_LIBRARY_PATH": fake_driver.build()}, 1, script)
    assert len(done.stdout.split()) == attempts, done.stderr


EXIT_PREAMBLE = """
import ctypes, os
from tests.programs.console import cuda
libc = ctypes.CDLL(None, use_errno=True)
strings = lambda *items: (ctypes.c_char_p * (len(items) + 1))(*items)
arguments = b"sh", b"-c", b"echo $0 $VALUE", b"completed"
argv, envp = strings(*arguments), strings(b"VALUE=explicit")
os.environ["VALUE"] = "inherited"
cuda.start()
"""


def run_gpu_process(env, source):
    """The shell hides the exit status of the process."""
    command = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-Sc", EXIT_PREAMBLE + source]
    return run_launcher(env | {"LD_LIBRARY_PATH": fake_driver.build()}, "--restart=1", *command)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("libc.execv(b'/bin/sh', argv)", "completed inherited\n"),
        ("libc.execvp(b'sh', argv)", "completed inherited\n"),
        ("libc.execve(b'/bin/sh', argv, envp)", "completed explicit\n"),
        ("libc.execvpe(b'sh', argv, envp)", "completed explicit\n"),
        ("libc.fexecve(os.open('/bin/sh', os.O_RDONLY), argv, envp)", "completed explicit\n"),
        ("libc.execveat(-1, b'/bin/sh', argv, envp, 0)", "completed explicit\n"),
        ("libc.execl(b'/bin/sh', *arguments, None)", "completed inherited\n"),
        ("libc.execlp(b'sh', *arguments, None)", "completed inherited\n"),
        ("libc.execle(b'/bin/sh', *arguments, None, envp)", "completed explicit\n"),
        ("os.execvp('sh', ['sh', '-c', 'sleep 0.2; echo completed'])", "completed\n"),
        ("libc._Exit(0)", ""),
        ("libc.quick_exit(0)", ""),
    ],
)
def test_a_gpu_process_that_execs_or_exits_with_0_is_not_restarted(env, source, expected):
    result = run_gpu_process(env, source)
    assert (result.returncode, result.stdout, result.stderr) == (0, expected, "")


@pytest.mark.parametrize(
    "source",
    [
        "assert libc.execv(b'/missing', argv) == -1 and ctypes.get_errno() == 2",
        "import subprocess; subprocess.run(['true'], check=True)",
    ],
    ids=["failed_exec", "exec_in_a_child"],
)
def test_a_death_still_counts_after_an_exec_that_left_the_process_running(env, source):
    result = run_gpu_process(
        env, f"{source}; print('running', flush=True); os.kill(os.getpid(), 9)"
    )
    assert (result.returncode, result.stdout) == (1, "running\n" * 2), result.stderr


def test_an_exec_that_bypasses_the_shim_is_no_death(env):
    source = "ctypes.CDLL('libc.so.6').execv(b'/bin/sleep', strings(b'sleep', b'5'))"
    result = run_gpu_process(env, source)
    assert result.returncode == 0, result.stderr
    assert "lost its connection to the supervisor" in result.stderr


@pytest.mark.parametrize(("policy", "attempt_count"), [("1/1h", 2), ("1/50ms", 4), ("always", 4)])
def test_only_restarts_within_the_window_count(env, policy, attempt_count):
    done = run_with_restarts(env, policy, "echo $attempt; [ $attempt = 4 ]")
    assert len(done.stdout.split()) == attempt_count
    assert ("no restart is left" in done.stderr) == bool(done.returncode) == (attempt_count < 4)
