"""`vllm serve` under 32 streaming clients, whose EngineCore gets five SIGKILLs. The gap is from a
kill to the next token. The baseline is the second of two plain starts, to its first token.
"""

import asyncio
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

from concordia.commands.load import generate_bodies, run_clients
from tools.benchmark.results import Figure
from tools.benchmark.workloads.vllm_server import Server, require_no_errors
from tools.harness import Harness

CLIENT_COUNT, KILL_COUNT = 32, 5
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CPU_FLAGS = ("--enforce-eager", "--dtype=float32", "--max-model-len=1024")
_CPU_ENVIRONMENT = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def start_server(
    harness: Harness, shape: str, name: str, is_protected: bool, flags: Sequence[str] = ()
) -> Server:
    if shape != "cpu":
        return Server(harness, name, shape, flags, is_protected=is_protected)
    from huggingface_hub import snapshot_download

    model = Path(snapshot_download(CPU_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    return Server(harness, name, model, (*_CPU_FLAGS, *flags), _CPU_ENVIRONMENT, is_protected)


def time_plain_start(harness: Harness, shape: str) -> float:
    server, start_time = start_server(harness, shape, "plain", False), time.time()
    asyncio.run(server.wait_until_ready())
    bodies = islice(generate_bodies("model", 16, 4, seed=0), 1)
    completions = asyncio.run(run_clients(server.url, 1, bodies, bool))
    require_no_errors(completions)
    server.process.kill()
    return completions[0].token_times[0] - start_time


def measure(harness: Harness, shape: str) -> Iterator[Figure]:
    _, plain_seconds = (time_plain_start(harness, shape) for _ in range(2))
    server = start_server(harness, shape, "protected", True)
    asyncio.run(server.wait_until_ready())
    lengths = (32, 128) if shape == "cpu" else (1024, 256)
    bodies = generate_bodies("model", *lengths, seed=1)
    load = partial(run_clients, server.url, CLIENT_COUNT, bodies)
    completions, kill_times = asyncio.run(server.run_with_kills(load, KILL_COUNT))
    require_no_errors(completions)

    token_times = sorted(each for completion in completions for each in completion.token_times)
    restart_times = [each["time"] for each in server.read_events("server_engine_restarted")]
    gaps = [
        next(each for each in token_times if each > restart_time) - kill_time
        for kill_time, restart_time in zip(kill_times, restart_times, strict=True)
    ]
    measured = f"median {median(gaps):.1f} s, at most {max(gaps):.1f}"
    yield Figure("gap", measured, "half of a start", median(gaps) <= plain_seconds / 2)
    yield Figure("starting the command again", f"{plain_seconds:.1f} s")
    yield Figure("failed requests", f"0 of {len(completions)}")
