import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from concordia import control
from concordia.commands import RUN
from concordia.commands.restart import list_children
from concordia.liveness import list_thread_ids, read_stat_fields
from tests.fakes import fake_driver
from tests.support.endpoint import Endpoint
from tests.support.launcher import build_empty_library, create_environment

ROOT = Path(__file__).parents[1]
TIMEOUT = 120
sys.path.append(str(ROOT / "concordia/adapters"))  # as concordia-run does for a serving engine

# A shell starts background jobs with SIGINT ignored, and our programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["CONCORDIA_INCIDENT_DIR"] = "none"  # not the developer's home


def wait_until(predicate):
    """Polls `predicate` for up to TIMEOUT seconds, and returns its first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"predicate was still false after {TIMEOUT} s"
        time.sleep(0.01)
    return value


@contextmanager
def stop_process(pid):
    """SIGSTOP is asynchronous, so this waits until every thread of `pid` is in state T."""

    def get_thread_states():
        return {state for each in list_thread_ids(pid) for state in read_stat_fields(each)[:1]}

    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: get_thread_states() == {b"T"})
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def find_supervisor(launcher_pid):
    """The process id of a launcher's supervisor."""

    def list_supervisors():
        titles = {
            pid: Path(f"/proc/{pid}/cmdline").read_text() for pid in list_children(launcher_pid)
        }
        return [pid for pid, title in titles.items() if title.startswith("concordia-supervisor")]

    return wait_until(list_supervisors)[0]


class Program:
    """tests/programs/console.py on the fake driver: it runs the Python that we send it."""

    def __init__(self, directory, protected, within=(), **environment):
        directory.mkdir()
        self._events, self._stderr = directory / "events.jsonl", directory / "stderr"
        prefix = [*RUN, "--events", self._events, "--"] if protected else []
        settings = {
            "LD_LIBRARY_PATH": str(fake_driver.build()),
            "CONCORDIA_INTERVAL": "10ms",
            "CONCORDIA_MAX_RECOVERIES": "1000",
        }
        with self._stderr.open("w") as stderr:
            self.child = subprocess.Popen(
                [*within, *prefix, sys.executable, "-S", "-m", "tests.programs.console"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=os.environ | settings | environment,
                cwd=ROOT,
                text=True,
            )

    def send(self, source):
        print(json.dumps(source), file=self.child.stdin, flush=True)

    def result(self):
        line = self.child.stdout.readline()
        assert line, self.stderr
        return json.loads(line)

    def __call__(self, source):
        """The value of the last expression, or {"error": code} if a driver call failed."""
        self.send(source)
        return self.result()

    def execute(self, source):
        result = self(source)
        assert not isinstance(result, dict), (result, self.stderr)

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def client(self):
        return wait_until(lambda: control.discover(self.child.pid))[0]

    @property
    def status(self):
        return wait_until(self.client.get_status)[0]

    def events(self, *names):
        lines = self._events.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] in names]

    def wait_for(self, name, count=1):
        return wait_until(lambda: self.events(name)[count - 1 :])[0]

    def operate(self, operation, device=None):
        self.client.operate(self.status.pid, operation, device)

    def checkpoint(self):
        self.operate("checkpoint")
        self.wait_until_protected()

    def wait_until_protected(self):
        wait_until(lambda: self.status.state == "protected")

    def finish(self):
        self.child.stdin.close()
        self.child.stdout.read()
        return self.child.wait()


@pytest.fixture
def start_program(tmp_path):
    """Starts a `Program`, under concordia-run unless told otherwise."""
    started = []

    def start(protected=True, **environment):
        started.append(Program(tmp_path / str(len(started)), protected, **environment))
        return started[-1]

    yield start
    for program in started:
        if not program.child.stdin.closed:
            program.finish()


@pytest.fixture
def program_pair(start_program):
    """Runs the same source plain and protected. Only the protected one takes the faults."""

    class Pair:
        def __init__(self, **environment):
            self.baseline, self.protected = (
                start_program(protected=False),
                start_program(**environment),
            )
            self.baseline.execute("fault = lambda *_, **__: None")

        def assert_same_result(self, source):
            expected = self.baseline(source)
            assert not isinstance(expected, dict)
            assert self.protected(source) == expected, self.protected.stderr

        def assert_recovered(self, count):
            self.protected.wait_for("recovered", count)
            assert len(self.protected.events("fault")) == count
            assert not self.protected.events("refused", "unprotected")

    return Pair


@pytest.fixture
def start_pair(program_pair, request):
    """Starts a pair that has run the test module's `SETUP`."""

    def start_pair(**environment):
        pair = program_pair(**environment)
        pair.assert_same_result(request.module.SETUP)
        return pair

    return start_pair


@pytest.fixture(scope="session")
def gpu_environment(tmp_path_factory):
    """An environment whose driver loads. It has no functions, so calling one would fail."""
    directory = tmp_path_factory.mktemp("driver")
    build_empty_library(directory / "libcuda.so.1")
    return create_environment(directory)


@pytest.fixture(scope="session")
def cpu_environment(tmp_path_factory):
    """An environment whose driver cannot be loaded, on any machine."""
    directory = tmp_path_factory.mktemp("no-driver")
    (directory / "libcuda.so.1").touch()
    return create_environment(directory)


@pytest.fixture
def endpoint():
    """A port that stays ours: only a socket that also has SO_REUSEADDR can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield Endpoint(holder.getsockname()[1])


@pytest.fixture
def start_monitored(start_program, endpoint):
    def start_monitored(**environment):
        program = start_program(CONCORDIA_METRICS=str(endpoint.port), **environment)
        program.execute("None")
        return program

    return start_monitored
