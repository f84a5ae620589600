"""Real vLLM with four ranks on one GPU, so NCCL uses sockets. A rank loses all its memory while a
request with a 32k-token prompt decodes. The baseline is that prompt's time to its first token.
"""

import asyncio
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any

from concordia.commands.load import Completion, create_session, generate_bodies, stream_completion
from concordia.commands.load_statistics import compute_token_gaps
from tools.benchmark.results import Figure
from tools.benchmark.step_retry import GIB, Workload, time_workload
from tools.benchmark.workloads.vllm_server import (
    Server,
    create_small_pool_flags,
    list_engine_statuses,
    require_no_errors,
)
from tools.harness import Harness

RANK_COUNT, PROMPT_TOKEN_COUNT = 4, 32768
SHARED_GPU = (
    "--distributed-executor-backend=mp",
    "--worker-cls=tools.benchmark.workloads.shared_gpu_worker.SharedGpuWorker",
)
WORKLOADS = (
    Workload("1k-token prompts", 8, 1024, 32, {"0.6B": 16, "8B": 8}, 1),
    Workload("32k-token prompts", 1, PROMPT_TOKEN_COUNT, 32, {"0.6B": 2, "8B": 1}, 2),
)
_FLAGS = (*create_small_pool_flags(3), "--enforce-eager")
_BODY = next(generate_bodies("model", PROMPT_TOKEN_COUNT, 1, seed=100)) | {
    "max_tokens": 48,
    "logprobs": 0,
}
_FAULT_TOKEN_COUNT = 8  # a fault follows about this many output tokens


def start_server(
    harness: Harness, shape: str, has_parity: bool, environment: Mapping[str, str] | None = None
) -> Server:
    flags = (*_FLAGS, *SHARED_GPU, f"--tensor-parallel-size={RANK_COUNT}")
    variables = {"CONCORDIA_KV_PARITY": "4GiB" if has_parity else "none", **(environment or {})}
    return Server(harness, "parity" if has_parity else "no-parity", shape, flags, variables)


async def complete_request(server: Server, **changes: object) -> Completion:
    async with create_session() as session:
        completion = await stream_completion(session, server.url, _BODY | changes, 300)
    require_no_errors([completion])
    return completion


async def time_prefill(server: Server) -> tuple[Completion, float]:
    """Call once. It leaves the prompt in the prefix cache, and sealed."""
    await complete_request(server, prompt=[10] * 8000, max_tokens=2)  # too short to be sealed
    completion = await complete_request(server)
    return completion, completion.token_times[0] - completion.start_time


async def run_with_memory_loss(server: Server, rank: int) -> tuple[Completion, dict[str, Any]]:
    """Repeats `time_prefill`'s request. Also returns the `rebuilt` event."""
    client, event_count = server.process.get_client(), len(server.read_events("rebuilt"))
    pids = sorted(each.pid for each in list_engine_statuses(client))
    metric = "vllm:generation_tokens_total"
    fault_token_count = await server.read_metric(metric) + _FAULT_TOKEN_COUNT
    request = asyncio.create_task(complete_request(server))
    while not request.done() and await server.read_metric(metric) < fault_token_count:
        await asyncio.sleep(0.01)
    await asyncio.to_thread(client.operate, pids[rank], "inject-memory-loss")
    completion = await request
    await server.wait_for_events("rebuilt", event_count + 1, timeout=5)
    return completion, server.read_events("rebuilt")[-1]


def describe_rebuild(
    server: Server, event: Mapping[str, Any], prefill_seconds: float
) -> tuple[Figure, Figure, Figure]:
    """The tokens, the host memory and the speed. Both baselines count only the rebuilt tokens."""
    count, rejected_count = event["token_count"], event["rejected_token_count"]
    config = json.loads((server.model_directory / "config.json").read_text())
    head_count = config["num_hidden_layers"] * config["num_key_value_heads"]
    copy_bytes = count * head_count * config["head_dim"] * 4  # a key and a value of 16 bits
    share, seconds = event["parity_bytes"] / max(copy_bytes, 1), event["total_ms"] / 1e3
    speedup = prefill_seconds * count / PROMPT_TOKEN_COUNT / seconds
    return (
        Figure(
            "tokens rebuilt",
            f"{count}, and {rejected_count} rejected",
            "95% of the prompt",
            count >= 0.95 * PROMPT_TOKEN_COUNT and not rejected_count,
        ),
        Figure(
            "parity and its pinned buffers",
            f"{share:.1%} of copies: {event['parity_bytes'] / GIB:.2f} GiB",
            "30%",
            share <= 0.3,
        ),
        Figure(
            "rebuild",
            f"{speedup:.1f} times prefill's speed: {seconds:.2f} against {prefill_seconds:.2f} s",
            "4.2 times",
            speedup >= 4.2,
        ),
    )


def measure(harness: Harness, shape: str) -> Iterator[Figure]:
    token_rates: dict[str, list[float]] = {each.name: [] for each in WORKLOADS}
    for has_parity in True, False:
        server = start_server(harness, shape, has_parity)
        asyncio.run(server.wait_until_ready())
        _, prefill_seconds = asyncio.run(time_prefill(server))
        measured = f"{prefill_seconds:.2f} s; then {server.measure_host_bytes() / GIB:.2f} GiB"
        yield Figure(f"{server.name}: prefill, and all host memory", measured)
        if has_parity:
            rank = random.randrange(RANK_COUNT)
            completion, event = asyncio.run(run_with_memory_loss(server, rank))
            yield from describe_rebuild(server, event, prefill_seconds)
            gaps = compute_token_gaps([completion])
            yield Figure("the client's longest gap", f"{max(gaps):.2f} s")
        for workload in WORKLOADS:
            timing = asyncio.run(time_workload(server, workload, shape))
            token_rates[workload.name].append(timing.token_rate)
        server.process.kill()
    for name, (rate, plain_rate) in token_rates.items():
        measured = f"{rate / plain_rate:.1%}: {rate:.2f} against {plain_rate:.2f} tokens/s"
        yield Figure(f"{name}, throughput with parity", measured)
