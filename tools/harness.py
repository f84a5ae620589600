"""Runs the programs of the benchmarks and of tests/gpu, plain or under concordia-run."""

import json
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import GeneratorType
from typing import Any

import psutil

from concordia import control
from concordia.commands import RUN

ROOT = Path(__file__).parents[1]
TIMEOUT = 120.0  # seconds
_LOG_TAIL_LENGTH = 6000
_START_TIME = time.monotonic()

Event = dict[str, Any]
Command = Sequence[str | Path]


class ProcessError(Exception):
    """A process exited early, failed or timed out. The message ends with the tail of its log."""


def create_python_command(module: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-m", module, *arguments]


def print_progress(message: str) -> None:
    print(f"{time.monotonic() - _START_TIME:4.0f} s  {message}", file=sys.stderr, flush=True)


def read_json_lines(path: Path) -> list[Any]:
    """Ignores an incomplete last line."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


class Process:
    """A child that exchanges lines on stdin and stdout. `Harness.start` creates it."""

    def __init__(self, child: subprocess.Popen[bytes], log_path: Path, is_protected: bool) -> None:
        self.child, self.log_path, self.is_protected = child, log_path, is_protected
        self.name = log_path.stem
        self._unread_output = b""

    def create_error(self, problem: str) -> ProcessError:
        return ProcessError(f"{self.name}: {problem}\n{self.read_log()[-_LOG_TAIL_LENGTH:]}")

    def read_log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def read_events(self, *names: str) -> list[Event]:
        """All events if `names` is empty."""
        events = read_json_lines(self.log_path.with_suffix(".jsonl"))
        return [event for event in events if not names or event["event"] in names]

    def send(self, value: object) -> None:
        assert self.child.stdin
        with suppress(BrokenPipeError):  # `read_line` reports the exit
            self.child.stdin.write(json.dumps(value).encode() + b"\n")

    def read_line(self, timeout: float = TIMEOUT) -> bytes:
        assert self.child.stdout
        while b"\n" not in self._unread_output:
            if not select.select([self.child.stdout], [], [], timeout)[0]:
                raise self.create_error(f"no output in {timeout:g} s")
            if not (data := self.child.stdout.read(1 << 16)):
                raise self.create_error(f"exit status {self.child.wait(timeout)} before a reply")
            self._unread_output += data
        line, _, self._unread_output = self._unread_output.partition(b"\n")
        return line

    def receive(self) -> Any:
        return json.loads(self.read_line())

    def request(self, value: object) -> Any:
        self.send(value)
        return self.receive()

    def finish(self, timeout: float = TIMEOUT) -> None:
        """Closes stdin, and requires exit status 0."""
        try:
            self.child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise self.create_error(f"no exit in {timeout:g} s") from None
        if self.child.returncode:
            raise self.create_error(f"exit status {self.child.returncode}")

    def get_result(self, timeout: float = TIMEOUT) -> Any:
        """Waits for the value of the function that was given to `Harness.start_function`."""
        self.finish(timeout)
        return pickle.loads(self.log_path.with_suffix(".result").read_bytes())

    def list_descendants(self) -> list[Any]:
        is_running = self.child.poll() is None
        return psutil.Process(self.child.pid).children(recursive=True) if is_running else []

    def kill(self) -> None:
        """Also kills descendants in other sessions, such as torchrun's ranks."""
        descendants = self.list_descendants()
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        kill_processes(descendants)
        self.child.wait()

    def wait_until[T](
        self, predicate: Callable[[], T | None], description: str, timeout: float = TIMEOUT
    ) -> T:
        """Returns the first true value of `predicate`. The process must keep running."""
        deadline = time.monotonic() + timeout
        while True:
            status = self.child.poll()  # first, since `predicate` may wait for the exit
            if value := predicate():
                return value
            if status is not None:
                raise self.create_error(f"exit status {status} before {description}")
            if time.monotonic() > deadline:
                raise self.create_error(f"timed out after {timeout:g} s waiting for {description}")
            time.sleep(0.02)

    def get_client(self) -> control.Client:
        return self.wait_until(lambda: control.discover(self.child.pid), "a control socket")[0]

    def get_status(self) -> control.Status:
        """Of the GPU process, which is the first that has an engine if there are several."""
        statuses = self.wait_until(self.get_client().get_status, "a status")
        return min(statuses, key=lambda each: (not each.engine_pid, each.pid))

    def get_pid(self) -> int:
        return self.get_status().pid if self.is_protected else self.child.pid

    def operate(self, operation: control.Operation) -> None:
        self.get_client().operate(self.get_pid(), operation)

    def wait_until_protected(self, allow_unprotected: bool = False) -> control.Status:
        def get_final_status() -> control.Status | None:
            status = self.get_status()
            has_checkpoint = status.state == "protected" and status.checkpoint_age is not None
            return status if has_checkpoint or status.state == "unprotected" else None

        status = self.wait_until(get_final_status, "a checkpoint")
        if status.state == "unprotected" and not allow_unprotected:
            raise self.create_error(f"unprotected: {status.reason}")
        return status

    def inject_fault(self) -> None:
        self.get_client().inject(self.wait_until_protected().pid)


def kill_processes(processes: Sequence[Any]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=10)


class Harness(ExitStack[None]):
    """Keeps each process's NAME.log and NAME.jsonl in `directory`, and kills them all on exit."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory.absolute()
        self.directory.mkdir(parents=True, exist_ok=True)

    def start(
        self,
        name: str,
        command: Command,
        run_options: Sequence[str] | None = None,
        environment: Mapping[str, str] | None = None,
        working_directory: Path = ROOT,
        log_stdout: bool = False,
    ) -> Process:
        """With `run_options`, even empty ones, `command` runs under concordia-run."""
        log_path, events_path = (self.directory / f"{name}.{each}" for each in ("log", "jsonl"))
        events_path.write_text("")
        if run_options is not None:
            command = [
                *RUN,
                f"--events={events_path}",
                "--incident-dir=none",
                *run_options,
                "--",
                *command,
            ]
        with log_path.open("wb") as log:
            child = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log if log_stdout else subprocess.PIPE,
                stderr=log,
                cwd=working_directory,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
        process = Process(child, log_path, run_options is not None)
        self.callback(process.kill)
        return process

    def start_function(
        self,
        name: str,
        function: Callable[[], object],
        run_options: Sequence[str] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Process:
        """Calls a module-level function, or a `partial` of one, in a new process."""
        path = self.directory / f"{name}.call"
        path.write_bytes(pickle.dumps(function))
        command = create_python_command(__name__, path)
        return self.start(name, command, run_options, environment, log_stdout=True)

    def call(self, function: Callable[[], object], run_options: Sequence[str] | None = None) -> Any:
        """The value of `function` in a new process. A generator's values come as a list."""
        name = f"{getattr(function, 'func', function).__name__}-{time.monotonic_ns()}"
        return self.start_function(name, function, run_options).get_result(2 * TIMEOUT)


if __name__ == "__main__":
    call_path = Path(sys.argv[1])
    result = pickle.loads(call_path.read_bytes())()
    result = list(result) if isinstance(result, GeneratorType) else result
    call_path.with_suffix(".result").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # PyTorch cannot clean up after a trap
