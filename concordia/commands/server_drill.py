"""Start a server under concordia-run, and inject real faults while it streams completions."""

import asyncio
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp

from concordia.commands import load
from concordia.commands.child import to_shell_status
from concordia.commands.server_url import require_unused_address
from concordia.commands.supervised import Event, SupervisedRun, start_supervised
from concordia.errors import RequestRejectedError
from concordia.scratch import get_scratch_root
from concordia.settings import Settings

_STARTUP_POLL_INTERVAL = 0.2
_MODELS_TIMEOUT = 5.0
_MIN_REFUSAL_LIMIT = 5
_OUTPUT_TAIL_BYTES = 16 << 10
_OUTPUT_TAIL_LINE_COUNT = 30


@dataclass(frozen=True)
class Options:
    url: str
    fault_count: int
    lose_memory: bool
    client_count: int = 32
    prompt_token_count: int = 1024
    output_token_count: int = 256
    fault_interval: float = 3.0  # 20 faults a minute, below the default CONCORDIA_MAX_RECOVERIES
    startup_timeout: float = 900


@dataclass
class Result:
    options: Options
    startup_error: str | None = None  # if set, there was no load
    exit_status: int | None = None  # set if the server exited before the drill stopped it
    start_time: float = 0.0  # from here to `end_time`, every client was sending requests
    end_time: float = 0.0
    completions: list[load.Completion] = field(default_factory=list)
    injection_count: int = 0
    injection_refusals: list[str] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    exited_pids: set[int] = field(default_factory=set)  # gone before `start_time`
    output_tail: list[str] = field(default_factory=list)

    def filter_events(self, name: str) -> list[Event]:
        return [event for event in self.events if event["event"] == name]

    def list_request_errors(self) -> list[str]:
        return [each.error for each in self.completions if each.error]

    def list_problems(self) -> list[str]:
        """Why the drill failed; empty if it passed."""
        if self.startup_error:
            return [self.startup_error]
        problems = []
        if self.exit_status is not None:
            problems.append(f"The server exited under load, with status {self.exit_status}.")
        if errors := self.list_request_errors():
            problems.append(f"{len(errors):,} of {len(self.completions):,} requests failed.")
        if self.filter_events("refused"):
            problems.append("A recovery was refused.")
        elif not self.injection_count:
            problems.append("No fault landed.")
        elif len(self.filter_events("recovered")) < self.injection_count:
            problems.append("An injected fault was not recovered from.")
        return problems


class _StartupError(Exception):
    """The server cannot take the load. The message is a sentence for the report."""


async def _fetch_model_name(url: str) -> str | None:
    """The first model that the server lists; None if it is not ready."""
    endpoint = f"{url}/v1/models"
    try:
        async with (
            asyncio.timeout(_MODELS_TIMEOUT),
            load.create_session() as session,
            session.get(endpoint, allow_redirects=False) as response,
        ):
            if response.status >= 500:
                return None
            if response.status != 200:
                hint = " Set VLLM_API_KEY to its API key." if response.status in (401, 403) else ""
                raise _StartupError(f"{endpoint} answered with HTTP {response.status}.{hint}")
            return str((await response.json(content_type=None))["data"][0]["id"])
    except (aiohttp.ClientError, OSError):
        return None
    except (ValueError, LookupError, TypeError):
        raise _StartupError(f"{endpoint} did not answer with a list of models.") from None


def _wait_for_model(server: SupervisedRun, options: Options) -> str:
    deadline = time.monotonic() + options.startup_timeout
    while not server.has_exited():
        if (model := asyncio.run(_fetch_model_name(options.url))) is not None:
            return model
        if time.monotonic() >= deadline:
            raise _StartupError(
                f"The server did not answer at {options.url}/v1/models in "
                f"{options.startup_timeout:g} s. Check its port, or raise --startup-timeout."
            )
        time.sleep(_STARTUP_POLL_INTERVAL)
    status = to_shell_status(server.launcher.returncode)
    raise _StartupError(f"The server exited with status {status} before it answered.")


def _check_first_request(model: str, options: Options) -> None:
    """Fail before any fault if the server rejects the requests, as for too long a prompt."""
    body = next(load.generate_bodies(model, options.prompt_token_count, 1, seed=1))
    (completion,) = asyncio.run(load.run_clients(options.url, 1, iter([body]), lambda: False))
    if completion.error:
        raise _StartupError(f"The first request failed, before any fault: {completion.error}")


def _find_exited_pids(server: SupervisedRun) -> set[int]:
    """An exit has no event, so a helper that ended in a gap would seem to stay in it."""
    pids = {event["pid"] for event in server.read_events() if event["pid"]}
    with suppress(RequestRejectedError):
        return pids - {process.pid for process in server.list_processes()}
    return set()


def _inject_faults(server: SupervisedRun, result: Result) -> None:
    """The load continues for one more interval after the last recovery."""
    options = result.options
    refusal_limit = max(options.fault_count, _MIN_REFUSAL_LIMIT)
    while True:
        delay = options.fault_interval * random.uniform(0.5, 1.5)
        if (
            server.has_event_since_injection("refused")
            or server.wait_for_events({"refused"}, delay)
            or server.has_exited()
            or result.injection_count == options.fault_count
            or len(result.injection_refusals) == refusal_limit
        ):
            return
        try:
            server.inject_fault(options.lose_memory)
        except RequestRejectedError as error:
            result.injection_refusals.append(str(error))
            continue
        result.injection_count += 1
        if not server.wait_for_recovery():
            return


def _run_load(
    server: SupervisedRun, model: str, executor: ThreadPoolExecutor, result: Result
) -> None:
    options, stop = result.options, threading.Event()
    bodies = load.generate_bodies(model, options.prompt_token_count, options.output_token_count)
    result.exited_pids = _find_exited_pids(server)
    result.start_time = time.time()
    try:
        completions = executor.submit(
            asyncio.run, load.run_clients(options.url, options.client_count, bodies, stop.is_set)
        )
        _inject_faults(server, result)
    finally:
        stop.set()
    result.end_time = time.time()
    result.completions = completions.result()
    if server.has_exited():
        result.exit_status = to_shell_status(server.launcher.returncode)


def _read_output_tail(output_path: Path) -> list[str]:
    with output_path.open("rb") as file:
        file.seek(max(0, output_path.stat().st_size - _OUTPUT_TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-_OUTPUT_TAIL_LINE_COUNT:]


def run_drill(command: Sequence[str], options: Options, announce: Callable[[str], None]) -> Result:
    Settings.load(os.environ)
    require_unused_address(options.url)
    result = Result(options)
    with TemporaryDirectory(prefix="concordia-drill-", dir=get_scratch_root()) as directory:
        output_path, event_path = Path(directory, "output"), Path(directory, "events")
        announce(f"Starting the server under concordia-run, and waiting for {options.url}...")
        # After Ctrl-C the server ends first, so the executor does not wait for whole requests.
        with (
            ThreadPoolExecutor(1) as executor,
            start_supervised(command, output_path, event_path, is_server=True) as server,
        ):
            try:
                model = _wait_for_model(server, options)
                _check_first_request(model, options)
            except _StartupError as error:
                result.startup_error = str(error)
            else:
                announce(f"Sending load from {options.client_count} clients, with faults...")
                _run_load(server, model, executor, result)
            result.events = server.read_events()
            result.output_tail = _read_output_tail(output_path)  # without the shutdown's lines
    return result
