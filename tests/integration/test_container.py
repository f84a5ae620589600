"""concordia-run as a strict container runs it: as PID 1, as a user with no name, no home and no
capabilities, on a read-only root, and with a 64 MiB /dev/shm.
"""

import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import ROOT, RUN, wait_until
from tests.fakes import fake_driver
from tests.support.launcher import LISTENER

USER = 4321
CONCORDIA = [sys.executable, "-m", "concordia.commands.main"]
NEW_PIDS = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
AS_USER = ["unshare", f"--map-user={USER}", f"--map-group={USER}", "env", "-u", "XDG_CACHE_HOME"]
SETUP = "cuda.start(); a, b = buffer(1000), buffer(20 << 20, 5)"  # more than /dev/shm holds
STEP = "cuda.launch('mix', a, b, 1000, 7); contents(a, 1000), contents(b, 20 << 20)"
# Counts to 5 in a region of so many MiB. Its first attempt is killed at 3.
COUNTER = """
import concordia, numpy, os, sys
state = numpy.full(int(sys.argv[1]) << 20, 1, numpy.uint8)
with concordia.Session() as session:
    session.register("state", state)
    meta = session.restore()
    for step in range(meta["step"] if meta else 0, 5):
        state[:4096] += 1
        session.checkpoint({"step": step + 1}).wait()
        print(state[0] - 1, flush=True)
        if step == 2:
            os.kill(os.getpid(), 9)
"""


def create_pod_command(volume, shm="size=64m"):
    """The prefix that runs a command with the mounts of a pod. `volume` stays writable."""
    locations = ["/", ROOT, sys.prefix, Path.home(), tempfile.gettempdir(), "/var/tmp"]
    script = f"""
        set -e
        for place in {shlex.join(map(str, locations))}; do
            [ ! -d "$place" ] || read_only="$read_only $(stat -c %m "$place")"
        done
        mount --bind "$0" "$0"
        for mount in $read_only; do mount -o remount,bind,ro "$mount"; done
        mount -t tmpfs -o {shm} shm /dev/shm
        HOME=/ exec "$@"
    """
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, volume]


def create_environment():
    return os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build()), "PYTHONPATH": str(ROOT)}


def run_command(*command, **options):
    return subprocess.run(
        command, env=create_environment(), cwd=ROOT, capture_output=True, text=True, **options
    )


@pytest.fixture(autouse=True)
def container(tmp_path):
    prefix = [*create_pod_command(tmp_path), *NEW_PIDS, *AS_USER]
    trial = run_command("env", *prefix, "true")
    if trial.returncode:
        pytest.skip(f"namespaces are not allowed here: {trial.stderr}")
    return prefix


def find_init_pid(process):
    """The container's PID 1, by its number out here."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    return int(wait_until(children.read_text))


def test_the_container_is_as_strict_as_it_claims(container):
    script = """
        echo $$ $(id -u) $(grep CapEff /proc/self/status) $(df -m --output=size /dev/shm)
        for directory in / . /tmp /var/tmp ~; do test -w $directory && echo $directory; done
    """
    seen = run_command(*container, "sh", "-c", script).stdout.split()
    assert seen == ["1", str(USER), "CapEff:", "0" * 16, "1M-blocks", "64"]


@pytest.mark.parametrize("hooks", ["off", "all"])
def test_faults_are_survived_and_the_commands_reach_pid_1(container, program_pair, hooks):
    both = program_pair(within=container, CONCORDIA_HOOKS=hooks)
    protected = both.protected
    both.assert_same_result(f"{SETUP}; {STEP}")
    protected.execute(
        f"import subprocess; ask = lambda *words: subprocess.check_output([*{CONCORDIA}, *words])"
    )
    protected.execute("ask('checkpoint', '1')")
    both.assert_same_result(f"fault(b, 4000); {STEP}")
    protected.execute("ask('inject', '--lose-memory')")
    both.assert_same_result(STEP)
    both.assert_recovered(2)
    assert protected("json.loads(ask('status', '--json'))[0]['recoveries']") == 2
    assert protected.finish() == 0
    assert len(protected.stderr.splitlines()) == 2 * 3, protected.stderr


def test_orphans_are_reaped_and_their_status_is_not_the_commands(container):
    script = """
        orphans=$(for i in $(seq 20); do sh -c 'sh -c "exit 9" & echo $!'; done)
        for pid in $orphans; do while [ -e /proc/$pid ]; do sleep 0.01; done; done
        echo $(echo $orphans | wc -w); exit 3
    """
    done = run_command(*container, *RUN, "timeout", "--foreground", "60", "sh", "-c", script)
    assert (done.returncode, done.stdout) == (3, "20\n")


def test_signals_from_the_runtime_reach_the_command(container):
    with subprocess.Popen(
        [*container, *RUN, *LISTENER], env=create_environment(), stdout=subprocess.PIPE, text=True
    ) as runtime:
        try:
            assert runtime.stdout.readline().split()[2] == "1"
            for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1):
                os.kill(find_init_pid(runtime), number)
                assert runtime.stdout.readline() == f"got {number} from 1\n"
            for number in (signal.SIGTSTP, signal.SIGCONT):  # PID 1 cannot stop itself
                os.kill(find_init_pid(runtime), number)
            os.kill(find_init_pid(runtime), signal.SIGRTMIN)
            assert runtime.stdout.readline() == f"got {signal.SIGRTMIN} from 1\n"
            os.kill(find_init_pid(runtime), signal.SIGTERM)
            assert runtime.wait(60) == 7
        finally:
            runtime.kill()


def test_pid_1_loses_no_sigcont_to_a_stop_signal_of_its_own(container):
    """The SIGCONT arrives right after the launcher has seen that none is pending."""
    launcher = """
import os, signal
from concordia.commands import child, run
def stop_after_sigcont(number, stop=child._stop_unless_continued):
    signal.sigpending = lambda: set()
    os.kill(os.getpid(), signal.SIGCONT)
    stop(number)
child._stop_unless_continued = stop_after_sigcont
run.main()
"""
    command = sys.executable, "-c", launcher, "sh", "-c", "kill -TSTP $$; exit 4"
    assert run_command(*container, *command, process_group=0, timeout=60).returncode == 4


def test_sigterm_stops_a_program_with_no_handler_and_is_not_restarted(container, start_program):
    protected = start_program(within=container, CONCORDIA_RESTART="3")
    protected.execute("cuda.start(); buffer(1000)")
    os.kill(find_init_pid(protected.child), signal.SIGTERM)
    assert (protected.child.wait(), protected.stderr) == (128 + signal.SIGTERM, "")


def test_named_state_comes_back_from_a_small_shm(container):
    done = run_command(*container, *RUN, "--restart=1", sys.executable, "-c", COUNTER, "16")
    assert (done.returncode, done.stdout.split()) == (0, list("12345")), done.stderr


def test_named_state_that_does_not_fit_says_what_to_do(container, tmp_path):
    command = [sys.executable, "-c", COUNTER, "80"]
    done = run_command(*container, *RUN, *command)
    assert done.returncode == 1
    message = done.stderr.splitlines()[-1]
    assert all(each in message for each in ("LogFull", "/dev/shm", "CONCORDIA_STATE_DIR")), message
    done = run_command(*container, *RUN, "--restart=1", f"--state-dir={tmp_path}/state", *command)
    assert (done.returncode, done.stdout.split()) == (0, list("12345")), done.stderr


def test_a_killed_containers_state_is_removed_and_a_living_ones_is_not(tmp_path):
    """A pod's containers share /dev/shm, which outlasts them, and each launcher is PID 1."""
    launch = shlex.join([*NEW_PIDS, *AS_USER, *RUN])
    keep = "mkdir $CONCORDIA_STATE_DIR; touch $CONCORDIA_STATE_DIR/$0; echo; exec sleep 100"
    script = f"""
        cd {tmp_path}; mkfifo ready
        {launch} sh -c '{keep}' living > ready & read _ < ready; living=$!
        {launch} sh -c '{keep}' killed > ready & read _ < ready
        kill -9 $(cat /proc/$!/task/$!/children); wait $!
        {launch} true
        find /dev/shm -name living -o -name killed
        kill $(cat /proc/$living/task/$living/children); wait
        ls -A /dev/shm
    """
    done = run_command(*create_pod_command(tmp_path), "sh", "-c", script)
    assert [Path(line).name for line in done.stdout.splitlines()] == ["living"], done.stderr


def test_protection_needs_no_writable_directory_at_all(tmp_path, program_pair):
    both = program_pair(within=[*create_pod_command(tmp_path, shm="ro"), *NEW_PIDS, *AS_USER])
    both.assert_same_result("cuda.start(); a = buffer(1000); fault(a, 4000); contents(a, 1000)")
    both.assert_recovered(1)


def test_the_doctor_and_the_drill_need_no_tmp(container):
    doctor = run_command(*container, *CONCORDIA, "doctor")
    assert (doctor.returncode, doctor.stderr) == (0, ""), doctor.stdout
    # It works until it has had its fault, which maps one more copy of the driver.
    program = """
import os, pathlib, time
from tests.programs.console import buffer, contents, cuda
cuda.start(); a = buffer(1000)
maps = pathlib.Path("/proc/self/maps")
while "CONCORDIA_SUPERVISOR" in os.environ and "libcuda-standby" not in maps.read_text():
    cuda.launch("fill", a, 1000, 1); time.sleep(0.01)
print(contents(a, 1000))
"""
    command = [*CONCORDIA, "drill", "--faults=1", sys.executable, "-Sc", program]
    drill = run_command(*container, "CONCORDIA_STANDBY=no", *command)
    assert (drill.returncode, drill.stderr) == (0, ""), drill.stdout
