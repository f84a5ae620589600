"""A vLLM server with a seeded model, plain or under concordia-run."""

import asyncio
import fcntl
import random
import shutil
import subprocess
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp
import psutil

from concordia import control
from concordia.commands.load import Completion, generate_bodies, run_clients
from tools.harness import ROOT, Harness, create_python_command, print_progress
from tools.machine import find_free_port

START_TIMEOUT, EVENT_TIMEOUT = 400.0, 60.0
FAULT_COUNT = 20
KILL_INTERVAL_SECONDS = 25, 35
LOCAL_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
ENVIRONMENT = LOCAL_ENVIRONMENT | {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
}
CONNECTOR = {
    "kv_connector": "ConcordiaConnector",
    "kv_connector_module_path": "concordia.integrations.vllm",
    "kv_role": "kv_both",
    "kv_load_failure_policy": "recompute",
}
WORKER_EXTENSION = f"{__package__}.vllm_worker.FaultInjector"
SERVE_COMMAND = create_python_command("vllm.entrypoints.cli.main", "serve")


def create_small_pool_flags(pool_gib: int, utilization: float = 0.05) -> tuple[str, str]:
    """vLLM starts only if the fraction `utilization` of the GPU's memory is free."""
    return f"--kv-cache-memory-bytes={pool_gib}G", f"--gpu-memory-utilization={utilization}"


def prepare_model(shape: str) -> Path:
    """Writes build/models/`shape` unless it exists. Concurrent callers wait for the first."""
    directory = ROOT / "build/models" / shape
    directory.parent.mkdir(parents=True, exist_ok=True)
    with (directory.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            partial_directory = directory.with_name("partial")
            shutil.rmtree(partial_directory, ignore_errors=True)
            command = create_python_command(f"{__package__}.vllm_models", partial_directory, shape)
            subprocess.run(command, cwd=ROOT, check=True)
            partial_directory.rename(directory)
            print_progress(f"wrote {directory}")
    return directory


def list_engine_statuses(client: control.Client) -> list[control.Status]:
    """One for each rank."""
    return [each for each in client.get_status() if each.level == "step retry"]


def get_engine_status(client: control.Client) -> control.Status:
    return list_engine_statuses(client)[0]


class Server:
    def __init__(
        self,
        harness: Harness,
        name: str,
        model: str | Path,  # a shape, or a directory
        flags: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        is_protected: bool = True,
        working_directory: Path = ROOT,
    ) -> None:
        self.model_directory = prepare_model(model) if isinstance(model, str) else model
        port = find_free_port()
        self.name, self.url = name, f"http://127.0.0.1:{port}"
        command = [
            *(*SERVE_COMMAND, self.model_directory),
            *("--host=127.0.0.1", f"--port={port}", "--served-model-name=model"),
            f"--worker-extension-cls={WORKER_EXTENSION}",
            *("--disable-uvicorn-access-log", *flags),
        ]
        run_options: list[str] | None = [] if is_protected else None
        variables = {**ENVIRONMENT, **(environment or {})}
        self.process = harness.start(
            name, command, run_options, variables, working_directory, log_stdout=True
        )
        self.read_events = self.process.read_events

    def require_alive(self) -> None:
        failures = self.read_events("refused", "unprotected", "server_engine_lost")
        failures += [each for each in self.read_events("level") if each["reason"]]
        if failures or self.process.child.poll() is not None:
            status = self.process.child.returncode
            raise self.process.create_error(f"exit status {status}, events {failures}")

    async def post(self, path: str, body: object = None) -> str:
        async with (
            aiohttp.ClientSession() as session,
            session.post(self.url + path, json=body) as response,
        ):
            if response.status != 200:
                raise RuntimeError(f"{path}: HTTP {response.status}: {await response.text()}")
            return str(await response.text())

    async def call_worker(self, method: str, *arguments: str) -> str:
        return await self.post("/collective_rpc", {"method": method, "args": arguments})

    async def wait_until_ready(self) -> None:
        async with asyncio.timeout(START_TIMEOUT), aiohttp.ClientSession() as session:
            while True:
                self.require_alive()
                with suppress(aiohttp.ClientError):
                    async with session.get(f"{self.url}/health") as response:
                        if response.status == 200:
                            return print_progress(f"{self.name}: ready")
                await asyncio.sleep(0.25)

    async def wait_for_events(self, name: str, count: int, timeout: float = EVENT_TIMEOUT) -> None:
        deadline = time.monotonic() + timeout
        while len(self.read_events(name)) < count:
            self.require_alive()
            if time.monotonic() > deadline:
                raise self.process.create_error(f"no {name} event {count} in {timeout} s")
            await asyncio.sleep(0.05)

    def get_status(self) -> control.Status:
        return get_engine_status(self.process.get_client())

    async def inject_fault(
        self, operation: control.Operation = "inject", rank_count: int = 1
    ) -> None:
        """In `rank_count` random ranks at once."""
        client = self.process.get_client()
        statuses = await asyncio.to_thread(list_engine_statuses, client)
        pids = random.sample([each.pid for each in statuses], rank_count)
        await asyncio.gather(*(asyncio.to_thread(client.operate, pid, operation) for pid in pids))

    async def run_load_with_faults(self) -> list[Completion]:
        """Injects the server's first FAULT_COUNT faults while 32 clients stream."""
        is_done, bodies = False, generate_bodies("model", 1024, 256, seed=100)
        load = asyncio.create_task(run_clients(self.url, 32, bodies, lambda: is_done))
        try:
            for count in range(1, FAULT_COUNT + 1):
                await asyncio.sleep(random.uniform(2, 4))
                retry_count = len(self.read_events("retried"))
                await self.inject_fault()
                await self.wait_for_events("retried", retry_count + 1)
                print_progress(f"{self.name}: retried after fault {count}")
        finally:
            is_done = True
        return await load

    def kill_engine(self) -> None:
        processes = self.process.list_descendants()
        (engine,) = (each for each in processes if "EngineCore" in str(each.cmdline()))
        engine.kill()

    async def read_metric(self, name: str) -> float:
        """The sum of the Prometheus samples called `name`."""
        async with aiohttp.ClientSession() as session, session.get(f"{self.url}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))

    async def run_with_kills(
        self, load: Callable[[Callable[[], bool]], Awaitable[list[Completion]]], kill_count: int
    ) -> tuple[list[Completion], list[float]]:
        """`load` gets a function that says when to stop. Also returns the times of the kills."""
        is_done, kill_times = False, []
        clients = asyncio.ensure_future(load(lambda: is_done))
        try:
            for count in range(1, kill_count + 1):
                await asyncio.sleep(random.uniform(*KILL_INTERVAL_SECONDS))
                self.kill_engine()
                kill_times.append(time.time())
                await self.wait_for_events("server_engine_restarted", count, START_TIMEOUT)
                print_progress(f"{self.name}: restarted after {time.time() - kill_times[-1]:.1f} s")
        finally:
            is_done = True
        return await clients, kill_times

    def measure_host_bytes(self) -> int:
        """The proportional set size of all its processes. The checkpoint engine maps the log."""
        processes = psutil.Process(self.process.child.pid), *self.process.list_descendants()
        return sum(each.memory_full_info().pss for each in processes)


def require_no_errors(completions: Sequence[Completion]) -> None:
    errors = [each.error for each in completions if each.error]
    assert not errors, f"{len(errors)} of {len(completions)} requests failed: {errors[0]}"
