"""Real vLLM with two ranks on one GPU, so NCCL uses sockets and steps are slow. Twenty faults are
injected in random ranks under 32 clients.
"""

import asyncio
from collections.abc import Iterator
from math import inf
from statistics import median

from concordia.commands.load_statistics import compute_stalls, compute_token_gaps
from tools.benchmark.kv_parity import SHARED_GPU
from tools.benchmark.results import Figure
from tools.benchmark.workloads.vllm_server import Server, create_small_pool_flags, require_no_errors
from tools.harness import Harness

_FLAGS = (*create_small_pool_flags(4), "--tensor-parallel-size=2")


def measure(harness: Harness, shape: str) -> Iterator[Figure]:
    server = Server(harness, "protected", shape, (*_FLAGS, *SHARED_GPU))
    asyncio.run(server.wait_until_ready())
    completions = asyncio.run(server.run_load_with_faults())
    yield Figure("a step", f"median {1e3 * median(compute_token_gaps(completions)):.0f} ms")
    # The peer's fault is forced, and follows the injected one.
    events = [each for each in server.read_events() if each.get("injected", True)]
    stalls = [1e3 * (each or inf) for each in compute_stalls(completions, events)]
    measured = f"median {median(stalls):.0f} ms, at most {max(stalls):.0f}"
    yield Figure("error to next token", measured, "300 ms", median(stalls) <= 300)
    require_no_errors(completions)
    yield Figure("failed requests", f"0 of {len(completions)}")
