"""Real vLLM with default flags and seeded weights, beside plain vLLM on the same requests. Then 20
faults are injected under 32 clients, with a full KV pool.
"""

import asyncio
import time
from collections.abc import Iterator
from math import inf
from statistics import median
from typing import NamedTuple

from concordia.commands.load import generate_bodies, run_clients
from concordia.commands.load_statistics import (
    compute_percentile,
    compute_protected_share,
    compute_stalls,
    compute_token_gaps,
    compute_token_rate,
)
from tools.benchmark.results import Figure
from tools.benchmark.workloads.vllm_server import Server, require_no_errors
from tools.harness import Harness, print_progress

GIB = 1 << 30


class Workload(NamedTuple):
    name: str
    client_count: int
    prompt_token_count: int
    output_token_count: int
    request_counts: dict[str, int]  # by model shape
    seed: int


class Timing(NamedTuple):
    token_rate: float
    p99_gap: float


WARM_UP = Workload("warm-up", 64, 1024, 32, {"0.6B": 128, "8B": 64}, 0)
WORKLOADS = (
    Workload("32 clients", 32, 1024, 256, {"0.6B": 480, "8B": 192}, 1),
    Workload("1 client", 1, 1024, 256, {"0.6B": 10, "8B": 3}, 2),
    Workload("256 clients", 256, 1024, 256, {"0.6B": 512, "8B": 256}, 3),
    Workload("32k-token prompts", 4, 32768, 64, {"0.6B": 12, "8B": 6}, 4),
)


async def time_workload(server: Server, workload: Workload, shape: str) -> Timing:
    """Every server gets the same requests, and is timed from the first to the last."""
    source = generate_bodies("model", *workload[2:4], seed=workload.seed)
    bodies = [next(source) for _ in range(workload.request_counts[shape])]
    start_time = time.time()
    completions = await run_clients(server.url, workload.client_count, iter(bodies), bool)
    require_no_errors(completions)
    token_rate = compute_token_rate(completions, start_time, time.time())
    return Timing(token_rate, compute_percentile(compute_token_gaps(completions), 99))


def time_workloads(server: Server, shape: str) -> Iterator[tuple[str, Timing]]:
    asyncio.run(server.wait_until_ready())
    asyncio.run(time_workload(server, WARM_UP, shape))
    for workload in WORKLOADS:
        timing = asyncio.run(time_workload(server, workload, shape))
        print_progress(f"{server.name}: {workload.name}: {timing}")
        yield workload.name, timing


def compare_timings(name: str, plain: Timing, protected: Timing) -> Figure:
    rate_ratio = protected.token_rate / plain.token_rate
    gap_ratio = protected.p99_gap / plain.p99_gap
    measured = (
        f"{rate_ratio:.1%} of {plain.token_rate:,.0f} tokens/s; "
        f"p99 gap {gap_ratio:.1%} of {plain.p99_gap * 1e3:.1f} ms"
    )
    return Figure(name, measured, "99%, 105%", rate_ratio >= 0.99 and gap_ratio <= 1.05)


def compare_host_memory(name: str, server: Server, plain_bytes: int) -> Figure:
    weight_gib = (server.model_directory / "model.safetensors").stat().st_size / GIB
    extra_gib = (server.measure_host_bytes() - plain_bytes) / GIB
    measured = f"{extra_gib:.2f} GiB more than plain; weights {weight_gib:.2f} GiB"
    return Figure(name, measured, "weights + 4 GiB", extra_gib <= weight_gib + 4)


def measure_faults(server: Server) -> Iterator[Figure]:
    """Call it after `time_workloads`, whose requests fill the pool more than once."""
    start_time = time.time()
    completions, events = asyncio.run(server.run_load_with_faults()), server.read_events()
    share = compute_protected_share(events, start_time, time.time()) or 0
    yield Figure("time protected", f"{share:.3%}", "99.9%", share >= 0.999)
    stalls = [1e3 * (each or inf) for each in compute_stalls(completions, events)]
    phases = {
        name: median(each["phases"][name] for each in server.read_events("recovered"))
        for name in ("fence", "driver", "memory")
    }
    recovered, timed = server.read_events("recovered"), server.read_events("retry_timed")
    phases["dropped step"] = median(
        1e3 * (end["time"] - start["time"]) - end["total_ms"]
        for start, end in zip(recovered, server.read_events("retried"), strict=False)
    )
    phases |= {name: median(each["phases"][name] for each in timed) for name in timed[0]["phases"]}
    longest_gaps = [
        1e3 * max(compute_token_gaps(completions, each["time"], each["time"] + 1.9), default=inf)
        for each in server.read_events("fault")
    ]
    parts = ", ".join(f"{name} {value:.0f}" for name, value in phases.items())
    measured = (
        f"median {median(stalls):.0f} ms ({parts}), at most {max(stalls):.0f}; "
        f"a client's longest gap: median {median(longest_gaps):.0f} ms"
    )
    yield Figure("error to next token", measured, "150 ms", median(stalls) <= 150)
    require_no_errors(completions)
    yield Figure("failed requests", f"0 of {len(completions)}")


def measure(harness: Harness, shape: str) -> Iterator[Figure]:
    start_path = harness.directory / "start"  # vllm_worker.py waits for it
    start_path.unlink(missing_ok=True)
    plain = Server(harness, "plain", shape, is_protected=False)
    server = Server(harness, "protected", shape, (), {"BENCHMARK_START_FILE": str(start_path)})
    plain_timings = dict(time_workloads(plain, shape))
    plain_bytes = plain.measure_host_bytes()
    plain.process.kill()
    start_path.touch()
    for name, timing in time_workloads(server, shape):
        yield compare_timings(name, plain_timings[name], timing)
    yield compare_host_memory("host memory", server, plain_bytes)
    yield from measure_faults(server)
    yield compare_host_memory("host memory after the faults", server, plain_bytes)
