"""concordia-run as its caller and its command see it."""

import json
import os
import select
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from concordia import control
from concordia.commands import RUN
from concordia.commands.run import create_preload_environment
from concordia.errors import RequestRejectedError
from concordia.events import describe_event
from concordia.settings import INTERNAL_VARIABLES, SettingError
from tests.conftest import ROOT, wait_until
from tests.support.launcher import (
    LISTENER,
    Terminal,
    build_empty_library,
    run_launcher,
)


@contextmanager
def start_listener(env):
    """Yields the launcher and the command's process id."""
    with subprocess.Popen(
        [*RUN, *LISTENER], env=env, stdout=subprocess.PIPE, text=True, process_group=0
    ) as launcher:
        try:
            yield launcher, int(launcher.stdout.readline().split()[1])
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)


def is_stopped(pid):
    return "State:\tT" in Path(f"/proc/{pid}/status").read_text()


def test_streams_arguments_and_status_are_the_commands(gpu_environment):
    script = 'cat; printf "[%s]" "$@"; echo noise >&2; exit 3'
    done = run_launcher(
        gpu_environment, "sh", "-c", script, "sh", "--", "--quiet", "", "a b", input="in"
    )
    assert (done.returncode, done.stdout, done.stderr) == (3, "in[--][--quiet][][a b]", "noise\n")


def test_without_a_gpu_it_says_so_once_and_loads_no_shim(cpu_environment):
    done = run_launcher(cpu_environment, "--", "env")
    *given, state, attempt, control_socket = done.stdout.splitlines()
    expected = cpu_environment | {"PYTHONPATH": f"{ROOT}:{ROOT}/concordia/adapters"}
    assert given == [f"{name}={value}" for name, value in expected.items()]
    assert state.startswith("CONCORDIA_STATE_DIR=")
    assert attempt.startswith("CONCORDIA_ATTEMPT=")
    assert control_socket.startswith("CONCORDIA_CONTROL=")
    (line,) = done.stderr.splitlines()
    assert line.startswith("concordia: no GPU")


def test_the_environment_gains_only_what_the_manual_says(gpu_environment):
    given = gpu_environment | {"LD_PRELOAD": "libm.so.6", "LC_CTYPE": "C", "ODD": "a=b"}
    seen = dict(line.split("=", 1) for line in run_launcher(given, "env").stdout.splitlines())
    existing_preload, shim = seen["LD_PRELOAD"].split(":")
    assert (existing_preload, Path(shim).name) == ("libm.so.6", "libconcordia.so")
    assert seen.pop("CONCORDIA_SUPERVISOR")
    assert seen.pop("CONCORDIA_STATE_DIR")
    assert seen.pop("CONCORDIA_CONTROL")
    assert seen.pop("CONCORDIA_ATTEMPT").endswith(":1")
    adapter_directory = seen.pop("CONCORDIA_ADAPTERS")
    assert seen == {name: str(value) for name, value in given.items()} | {
        "ASAN_OPTIONS": "verify_asan_link_order=0",
        "NCCL_GRAPH_REGISTER": "0",
        "LD_PRELOAD": f"{existing_preload}:{shim}",
        "PYTHONPATH": f"{ROOT}:{adapter_directory}",
    }


def test_the_adapter_gets_the_parity_budget_and_reports_a_rebuild(gpu_environment, tmp_path):
    code = """if True:
        import os, pathlib, sys, time
        from concordia_retry.supervisor import report_event
        size = int(os.environ["CONCORDIA_KV_PARITY_BYTES"])
        fields = {"token_count": size, "rejected_token_count": 0, "parity_bytes": 1}
        report_event("rebuilt", total_ms=7.0, **fields)
        while "rebuilt" not in pathlib.Path(sys.argv[1]).read_text(): time.sleep(0.01)
    """
    path = tmp_path / "events"
    options = "--kv-parity=2m", f"--events={path}"
    run_launcher(gpu_environment, *options, sys.executable, "-c", code, str(path))
    messages = [describe_event(json.loads(line)) for line in path.read_text().splitlines()]
    assert "rebuilt KV from parity in 7 ms (tokens: 2097152)" in messages


def test_attempts_share_a_run_id_and_are_numbered(gpu_environment):
    command = "--restart", "1", "sh", "-c", "echo $CONCORDIA_ATTEMPT; kill -KILL $$"
    first, second = (run_launcher(gpu_environment, *command).stdout.split() for _ in range(2))
    run_id = first[0].partition(":")[0]
    assert first == [f"{run_id}:1", f"{run_id}:2"]
    assert set(first).isdisjoint(second)


def test_nesting_is_harmless(gpu_environment):
    done = run_launcher(gpu_environment, *RUN, "sh", "-c", "echo $LD_PRELOAD; exit 9")
    assert (done.returncode, done.stdout.count("libconcordia"), done.stderr) == (9, 1, "")


@pytest.mark.parametrize("fixture_name", ["gpu_environment", "cpu_environment"])
def test_a_nested_run_inherits_no_internal_variable(request, fixture_name):
    outer = dict.fromkeys(INTERNAL_VARIABLES, "outer") | {"PYTHONPATH": f"{ROOT}:outer"}
    command = "--kv-parity=2m", *RUN, "--kv-parity=none", "env"
    output = run_launcher(request.getfixturevalue(fixture_name) | outer, *command).stdout
    variables = dict(line.split("=", 1) for line in output.splitlines())
    assert "outer" not in variables.values()
    assert "CONCORDIA_KV_PARITY_BYTES" not in variables
    assert variables["PYTHONPATH"] == f"{ROOT}:{ROOT}/concordia/adapters"


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "no command"),
        (["--"], {}, "no command"),
        (["--frobnicate", "echo"], {}, "--frobnicate"),
        (["--interval", "soon", "echo"], {}, "--interval='soon'"),
        (["--restart", "echo", "hello"], {}, "--restart='echo': expected a whole number"),
        (["echo"], {"CONCORDIA_LOG_BUDGET": "\x1b[2J"}, "CONCORDIA_LOG_BUDGET='\\x1b[2J'"),
        (["echo"], {"CONCORDIA_EVENTS": "/dev/null/events"}, "CONCORDIA_EVENTS"),
    ],
)
def test_its_own_failures_stop_before_the_command(gpu_environment, arguments, variables, message):
    done = run_launcher(gpu_environment | variables, *arguments)
    assert (done.returncode, done.stdout) == (125, "")
    assert message in done.stderr


def test_an_unknown_name_only_warns(cpu_environment):
    done = run_launcher(cpu_environment | {"CONCORDIA_EVENT": "x"}, "--quiet", "echo", "ran")
    assert done.stdout == "ran\n"
    (line,) = done.stderr.splitlines()
    assert "CONCORDIA_EVENTS" in line


@pytest.mark.parametrize(
    ("mode", "text", "status"),
    [(None, "", 127), (0o644, "exit 0", 126), (0o755, "exit 5", 5), (0o755, "kill -9 $$", 137)],
)
def test_statuses_are_those_of_env_in_a_shell(cpu_environment, tmp_path, mode, text, status):
    if mode:
        (tmp_path / "script").write_text(text)
        (tmp_path / "script").chmod(mode)
    done = run_launcher(cpu_environment, "--quiet", tmp_path / "script")
    assert done.returncode == status
    assert ("cannot run" in done.stderr) == (status in (126, 127))


@pytest.mark.parametrize("ignored", [[], [signal.SIGINT, signal.SIGHUP, signal.SIGCHLD]])
def test_the_command_inherits_signal_state_as_it_would_alone(gpu_environment, ignored):
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2})
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)

    command = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"]
    alone = subprocess.check_output(command, text=True, preexec_fn=prepare)
    done = run_launcher(gpu_environment, *command, preexec_fn=prepare)
    assert (done.returncode, done.stdout) == (0, alone)


def test_the_command_inherits_descriptors_as_it_would_alone(gpu_environment, tmp_path):
    command = ["ls", "/proc/self/fd"]
    with (tmp_path / "extra").open("w") as extra:
        options = {"pass_fds": [extra.fileno()], "preexec_fn": lambda: os.close(0)}
        alone = subprocess.check_output(command, text=True, **options)
        assert (
            run_launcher(
                gpu_environment, "--events", tmp_path / "events", *command, **options
            ).stdout
            == alone
        )


@pytest.mark.parametrize("machine", ["gpu_environment", "cpu_environment"])
def test_the_caller_sees_the_command_close_its_descriptors(request, machine):
    read_fd, write_fd = os.pipe()
    script = f"echo ready; exec <&- >&- {write_fd}>&-; exec sleep 100"
    with (
        subprocess.Popen(
            [*RUN, "bash", "-c", script],
            env=request.getfixturevalue(machine),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[write_fd],
        ) as launcher,
        os.fdopen(read_fd) as extra_pipe,
    ):
        os.close(write_fd)
        try:
            assert launcher.stdout.readline() == b"ready\n"
            for pipe in (launcher.stdout, extra_pipe, launcher.stdin):
                poller = select.poll()
                poller.register(pipe, 0)  # reports only that the other end is closed
                assert poller.poll(30_000), pipe
            assert launcher.poll() is None
        finally:
            launcher.terminate()


def test_a_posix_lock_that_a_wrapper_took_is_kept(gpu_environment, tmp_path):
    wrapper = """
import fcntl, os, sys
fd = os.open("lock", os.O_RDWR | os.O_CREAT)
os.set_inheritable(fd, True)
fcntl.lockf(fd, fcntl.LOCK_EX)
os.execv(sys.argv[1], sys.argv[1:])
"""
    probe = "import fcntl, time; time.sleep(0.2); fcntl.lockf(open('lock', 'w'), 6)"  # LOCK_EX | NB
    command = [sys.executable, "-c", wrapper, *RUN, sys.executable, "-c", probe]
    result = subprocess.run(
        command, env=gpu_environment, cwd=tmp_path, capture_output=True, timeout=60
    )
    assert b"BlockingIOError" in result.stderr


def test_with_stderr_closed_messages_go_nowhere(cpu_environment, tmp_path):
    run_launcher(
        cpu_environment,
        "--events",
        tmp_path / "events",
        "true",
        preexec_fn=lambda: os.close(2),
    )
    assert json.loads((tmp_path / "events").read_text())["event"] == "no_gpu"


def test_signals_are_passed_on(gpu_environment):
    with start_listener(gpu_environment) as (launcher, _):
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGRTMIN):
            launcher.send_signal(number)
            assert launcher.stdout.readline() == f"got {number} from {launcher.pid}\n"
        launcher.terminate()
        assert launcher.wait(60) == 7
        with pytest.raises(ProcessLookupError):  # no helper is left in the group
            os.killpg(launcher.pid, 0)


def test_it_answers_on_its_control_socket_and_sigkill_spares_the_command(gpu_environment):
    with start_listener(gpu_environment) as (launcher, command):
        (client,) = wait_until(lambda: control.discover(launcher.pid))
        with pytest.raises(RequestRejectedError, match="is not using a GPU"):
            client.inject(command)
        launcher.kill()
        launcher.wait()
        os.kill(command, signal.SIGUSR1)
        assert launcher.stdout.readline().startswith(f"got {signal.SIGUSR1}")
        assert control.discover(launcher.pid) == [client]
        os.kill(command, signal.SIGTERM)
        wait_until(lambda: control.discover(launcher.pid) == [])


def test_stopping_only_the_command_does_not_stop_the_launcher(cpu_environment):
    with start_listener(cpu_environment) as (launcher, command):
        os.kill(command, signal.SIGSTOP)
        wait_until(lambda: is_stopped(command))
        os.kill(command, signal.SIGCONT)
        launcher.terminate()
        assert launcher.wait(60) == 7


def test_suspending_and_continuing_the_launcher_does_the_same_to_the_command(gpu_environment):
    with start_listener(gpu_environment) as (launcher, command):
        launcher.send_signal(signal.SIGTSTP)
        wait_until(lambda: is_stopped(command) and is_stopped(launcher.pid))
        launcher.send_signal(signal.SIGCONT)
        launcher.terminate()
        assert launcher.wait(60) == 7


SLOW_TO_STOP = """
import signal as s, time
s.pthread_sigmask(s.SIG_BLOCK, {s.SIGTSTP, s.SIGCONT})
print(flush=True)
while s.SIGTSTP not in s.sigpending():
    time.sleep(0.01)
print(flush=True)
raise SystemExit(0 if s.sigtimedwait({s.SIGCONT}, 10) else 1)
"""


def test_a_command_that_has_yet_to_stop_is_continued_too(gpu_environment):
    command = [*RUN, sys.executable, "-Sc", SLOW_TO_STOP]
    with subprocess.Popen(
        command, env=gpu_environment, stdout=subprocess.PIPE, process_group=0
    ) as launcher:
        for number in (signal.SIGTSTP, signal.SIGCONT):
            launcher.stdout.readline()
            launcher.send_signal(number)
        assert launcher.wait(60) == 0


def test_the_terminals_signals_arrive_once(gpu_environment):
    with Terminal([*RUN, *LISTENER], gpu_environment) as terminal:
        terminal.read_line_after("ready")
        launcher = terminal.process
        for key, number in (("\x03", signal.SIGINT), ("\x1c", signal.SIGQUIT)):
            # Held back, so that a second copy could not merge with the first.
            launcher.send_signal(signal.SIGSTOP)
            wait_until(lambda: is_stopped(launcher.pid))
            terminal.type(key)
            assert terminal.read_line_after("got") == f"{number} from 0"
            launcher.send_signal(signal.SIGCONT)
            launcher.send_signal(signal.SIGRTMIN)
            assert terminal.read_line_after("got") == f"{signal.SIGRTMIN} from {launcher.pid}"
        launcher.terminate()
        assert launcher.wait(60) == 7


def test_a_hang_up_reaches_the_command(gpu_environment):
    with Terminal([*RUN, "sh", "-c", "echo ready; exec sleep 100"], gpu_environment) as terminal:
        terminal.read_line_after("ready")
        terminal.hang_up()
        assert terminal.process.wait(60) == 128 + signal.SIGHUP


def test_ctrl_c_stops_a_shell_loop(gpu_environment):
    loop = 'for i in 1 2; do "$@" sh -c "echo ready; exec sleep 100"; done'
    with Terminal(["bash", "-c", loop, "bash", *RUN], gpu_environment) as terminal:
        terminal.read_line_after("ready")
        terminal.type("\x03")
        assert terminal.process.wait(60) == -signal.SIGINT


def test_ctrl_z_and_fg_work_in_a_shell(gpu_environment):
    job = 'set -m; "$@"; echo "suspended $?"; fg; echo "ended $?"'
    command = ["sh", "-c", "echo ready; read line; exit $line"]
    with Terminal(["bash", "-c", job, "bash", *RUN, *command], gpu_environment) as terminal:
        terminal.read_line_after("ready")
        terminal.type("\x1a")
        assert terminal.read_line_after("suspended") == str(128 + signal.SIGTSTP)
        terminal.type("6\n")
        assert terminal.read_line_after("ended") == "6"


def test_a_shim_under_a_path_with_spaces_is_loaded(tmp_path):
    shim = tmp_path / "My Projects/libconcordia.so"
    shim.parent.mkdir()
    build_empty_library(shim)
    variables = create_preload_environment(shim, {"LD_LIBRARY_PATH": "/theirs"})
    assert variables["LD_LIBRARY_PATH"].startswith("/theirs:")
    maps = subprocess.check_output([shutil.which("cat"), "/proc/self/maps"], env=variables)
    assert bytes(shim) in maps


def test_a_shim_that_cannot_be_loaded_is_a_clear_error(tmp_path):
    shim = tmp_path / "a:b.so"
    with pytest.raises(SettingError, match="is missing"):
        create_preload_environment(shim, {})
    shim.touch()
    with pytest.raises(SettingError, match="a path with no :"):
        create_preload_environment(shim, {})


def test_a_supervisor_that_cannot_start_leaves_the_command_running(gpu_environment):
    script = """
from concordia.commands.run import main
from concordia.supervisor import Supervisor
def start(self): raise RuntimeError("can't start new thread")
Supervisor.start = start
main()
"""
    command = [sys.executable, "-c", script, "sh", "-c", "exit 4"]
    done = subprocess.run(command, env=gpu_environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 4
    assert "unprotected: the supervisor could not start" in done.stderr


def test_start_up_imports_nothing_heavy(gpu_environment):
    report = run_launcher(gpu_environment | {"PYTHONPROFILEIMPORTTIME": "1"}, "true").stderr
    imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "concordia.control" in imported
    assert not imported & {"argparse", "typer", "rich", "numpy", "cffi", "cuda.bindings"}
    assert not imported & {"prometheus_client", "concordia.monitor"}


@pytest.mark.parametrize(("name", "module"), [("concordia-run", "run"), ("concordia", "main")])
def test_version_and_completion_script_are_printed(name, module):
    command = [sys.executable, "-m", f"concordia.commands.{module}"]
    assert (
        subprocess.check_output([*command, "--version"], text=True)
        == f"{name} {version('concordia')}\n"
    )
    # `concordia` takes the shell from its parent process. `exit` keeps bash from calling exec.
    command += ["--show-completion", *["bash"] * (name == "concordia-run")]
    script = subprocess.check_output(["bash", "-c", '"$@"; exit', "-", *command], text=True)
    listing = subprocess.check_output(["bash", "-c", f"{script}\ncomplete -p"], text=True)
    assert listing.split()[-1] == name
