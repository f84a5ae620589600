"""A server with Qwen3-0.6B's shape under exact replay, beside a plain one on the same streamed
requests. Then 5 faults are injected under load, without waiting for protection.
"""

import asyncio
import json
import random
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from math import inf
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.request import urlopen

import aiohttp

from concordia.commands.load import TOKEN_TIMEOUT, Body, Completion, create_session, generate_bodies
from concordia.commands.load_statistics import compute_stalls, compute_token_rate
from concordia.control import Status
from concordia.errors import RequestRejectedError
from tools.benchmark.programs import compute_status_share
from tools.benchmark.results import Figure
from tools.benchmark.workloads import vllm_server
from tools.harness import ROOT, Command, Harness, Process, create_python_command, print_progress
from tools.machine import find_free_port

FAULT_COUNT = 5
WARM_UP_SECONDS, LOAD_SECONDS, FAULT_INTERVAL_SECONDS = 5.0, 20.0, (3.0, 6.0)
PROMPT_TOKEN_COUNT, OUTPUT_TOKEN_COUNT = 256, 128


class ServerSetup(NamedTuple):
    command: Command
    client_count: int
    convert_body: Callable[[Body], Body] = dict


def set_up_transformers(model_directory: Path) -> ServerSetup:
    def convert_body(body: Body) -> Body:
        prompt = " ".join(f"t{each}" for each in body["prompt"])
        return {"prompt": prompt, "max_tokens": body["max_tokens"], "temperature": 0}

    command = create_python_command("transformers.cli.transformers", "serve", model_directory)
    return ServerSetup([*command, "--device=cuda:0"], 4, convert_body)


def set_up_llama(model_directory: Path) -> ServerSetup:
    path = model_directory.with_name(f"{model_directory.name}.gguf")
    command = create_python_command("tools.benchmark.workloads.gguf_model", model_directory, path)
    subprocess.run(command, cwd=ROOT, check=True)
    return ServerSetup(["llama-server", "-m", path, "-ngl", "999", "-c", "4096", "-np", "4"], 4)


def set_up_vllm(model_directory: Path) -> ServerSetup:
    """Without its adapter, and with a pool that fits the default budget."""
    command = [
        *("env", "-u", "CONCORDIA_ADAPTERS", "VLLM_PLUGINS="),
        *(*vllm_server.SERVE_COMMAND, model_directory, "--served-model-name=model"),
        *vllm_server.create_small_pool_flags(4, utilization=0.1),
        *("--max-model-len=2048", "--max-num-seqs=32", "--disable-uvicorn-access-log"),
    ]
    return ServerSetup(command, 32)


SETUPS = {"transformers": set_up_transformers, "llama": set_up_llama, "vllm": set_up_vllm}
REQUIRED_MODULES = {
    "transformers": ["accelerate", "fastapi", "openai", "uvicorn"],
    "llama": [],
    "vllm": ["vllm"],
}


async def stream_text(session: aiohttp.ClientSession, url: str, body: Body) -> Completion:
    """`load.stream_completion` needs request fields and a [DONE] that transformers lacks."""
    completion, finish_reason = Completion(body, time.time()), None
    async with (
        asyncio.timeout(TOKEN_TIMEOUT),
        session.post(f"{url}/v1/completions", json=body | {"stream": True}) as response,
    ):
        assert response.status == 200, await response.text()
        async for line in response.content:
            chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
            assert "error" not in chunk, chunk
            for choice in chunk.get("choices", ()):
                completion.token_times += [time.time()] * len(choice["text"].split())
                finish_reason = choice.get("finish_reason") or finish_reason
    assert finish_reason in ("length", "stop"), f"finish_reason is {finish_reason}"
    return completion


class Server:
    def __init__(self, harness: Harness, setup: ServerSetup, is_protected: bool) -> None:
        port = find_free_port()
        self._setup, self._url = setup, f"http://127.0.0.1:{port}"
        self.process: Process = harness.start(
            "protected" if is_protected else "plain",
            [*setup.command, "--host", "127.0.0.1", "--port", str(port)],
            [] if is_protected else None,
            vllm_server.ENVIRONMENT | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"},
            log_stdout=True,
        )
        self.process.wait_until(self._is_ready, "/health", vllm_server.START_TIMEOUT)

    def _is_ready(self) -> bool:
        with suppress(OSError), urlopen(f"{self._url}/health", timeout=5):
            return True
        return False

    async def run_load(self, seed: int, action: Callable[[], object]) -> list[Completion]:
        """Streams until `action` returns, and then finishes the requests. A failed one raises."""
        source = generate_bodies("model", PROMPT_TOKEN_COUNT, OUTPUT_TOKEN_COUNT, seed)
        bodies, completions = map(self._setup.convert_body, source), list[Completion]()

        async def run_client() -> None:
            while not action_task.done():
                completions.append(await stream_text(session, self._url, next(bodies)))

        async with create_session() as session, asyncio.TaskGroup() as tasks:
            action_task = tasks.create_task(asyncio.to_thread(action))
            for _ in range(self._setup.client_count):
                tasks.create_task(run_client())
        return completions

    def measure_token_rate(self) -> float:
        asyncio.run(self.run_load(0, lambda: time.sleep(WARM_UP_SECONDS)))
        start_time = time.time()
        completions = asyncio.run(self.run_load(1, lambda: time.sleep(LOAD_SECONDS)))
        return compute_token_rate(completions, start_time, start_time + LOAD_SECONDS)


def inject_faults(process: Process, rejections: list[str]) -> None:
    generator = random.Random(0)
    for _ in range(FAULT_COUNT):
        time.sleep(generator.uniform(*FAULT_INTERVAL_SECONDS))
        try:
            process.get_client().inject(process.get_pid())
        except RequestRejectedError as error:
            rejections.append(str(error))
    time.sleep(FAULT_INTERVAL_SECONDS[0])


def measure_faults(server: Server, initial_status: Status) -> Iterator[Figure]:
    process, rejections = server.process, list[str]()
    completions = asyncio.run(server.run_load(2, lambda: inject_faults(process, rejections)))
    events = process.read_events()
    assert not process.read_events("refused"), process.read_events("refused")
    share = compute_status_share(initial_status, process.get_status())
    reasons = {each["reason"] for each in process.read_events("gap", "unprotected")}
    print_progress(f"reasons for gaps: {sorted(reasons)}; rejected faults: {rejections}")
    yield Figure("time protected", f"{share:.2%}", "99%", share >= 0.99)
    count = len(process.read_events("recovered"))
    measured = f"{count}, with 0 of {len(completions)} requests failed"
    yield Figure("faults survived", measured, str(FAULT_COUNT), count >= FAULT_COUNT)
    if stalls := [1e3 * (each or inf) for each in compute_stalls(completions, events)]:
        measured = f"median {median(stalls):.0f} ms, at most {max(stalls):.0f}"
        yield Figure("error to next token", measured)


def measure(harness: Harness, server_name: str) -> Iterator[Figure]:
    missing = [name for name in REQUIRED_MODULES[server_name] if not find_spec(name)]
    missing += ["llama-server"] * (server_name == "llama" and not shutil.which("llama-server"))
    if missing:
        print_progress(f"exact_replay:{server_name} is skipped: it needs {', '.join(missing)}")
        return
    setup = SETUPS[server_name](vllm_server.prepare_model("0.6B"))
    plain = Server(harness, setup, is_protected=False)
    plain_rate = plain.measure_token_rate()
    plain.process.kill()
    server = Server(harness, setup, is_protected=True)
    initial_status = server.process.get_status()
    assert not server.process.read_events("level"), "an adapter is active"
    ratio = server.measure_token_rate() / plain_rate
    measured = f"{ratio:.1%} of {plain_rate:,.0f} tokens/s, {setup.client_count} clients"
    yield Figure("throughput", measured, "95%", ratio >= 0.95)
    yield from measure_faults(server, initial_status)
