"""Qwen3-0.6B's shape in transformers' `generate()`. Of 20 faults, 14 overwrite weights or KV.
Recovery times exclude the driver's reporting delay. Eight plain/protected pairs alternate on one
core; throughput is the median ratio of adjacent runs.
"""

import time
from collections.abc import Iterator
from functools import partial
from itertools import chain
from statistics import median

from tools.benchmark.results import Comparison, Figure
from tools.benchmark.workloads import decoding
from tools.harness import Harness, Process
from tools.machine import get_host_usage, warm_up_page_cache

PAIR_COUNT = 8  # two processes of one Python program differ by a few percent


def measure_recovery(
    baseline: Process, faulted: Process, restart_seconds: float
) -> Iterator[Figure]:
    usages = [
        get_host_usage(faulted.get_pid()) for _ in decoding.run_with_faults(baseline, faulted)
    ]
    recoveries = faulted.read_events("recovered")
    times = [event["total_ms"] for event in recoveries]
    phases = ", ".join(
        f"{name} {median(event['phases'][name] for event in recoveries):.0f}"
        for name in recoveries[0]["phases"]
    )
    measured = f"median {median(times):.0f} ms ({phases}), worst {max(times):.0f}"
    comparison = Comparison("a fault, 0.6B", median(times) / 1e3, "restarting", restart_seconds)
    yield Figure("recovery", measured, "100 ms", median(times) <= 100, comparison)
    yield Figure("restart to first token", f"{restart_seconds:.1f} s")
    host_mib = [usage["host_mib"] for usage in usages]
    growth = (median(host_mib[-5:]) - median(host_mib[5:10])) / (len(host_mib) - 10)
    yield Figure("host memory leaked per recovery", f"{growth:.1f} MiB")


def measure_throughput(
    pairs: list[tuple[Process, Process]], mode: str, token_count: int, duration: float
) -> Figure:
    def compute_ratio(runs: list[tuple[float, float]]) -> float:
        return median(baseline / protected for baseline, protected in runs)

    runs_by_pair: list[list[tuple[float, float]]] = [[] for _ in pairs]
    deadline = time.monotonic() + duration
    while time.monotonic() < deadline:
        for runs, pair in zip(runs_by_pair, pairs, strict=True):
            replies = decoding.run_alternately(*pair, token_count, mode, 2)
            runs += [(baseline["seconds"], protected["seconds"]) for baseline, protected in replies]
    for _, protected in pairs:
        protected.wait_until_protected()
    runs, ratios = list(chain(*runs_by_pair)), list(map(compute_ratio, runs_by_pair))
    baseline_times, protected_times = zip(*runs, strict=True)
    measured = (
        f"{compute_ratio(runs):.1%} of {token_count / median(baseline_times):.0f} tokens/s; "
        f"{sum(baseline_times) / sum(protected_times):.1%} by total time; "
        f"pairs {min(ratios):.1%}-{max(ratios):.1%}"
    )
    return Figure(f"throughput, {mode}", measured, "99%", compute_ratio(runs) >= 0.99)


def measure(harness: Harness) -> Iterator[Figure]:
    start = partial(decoding.start_small_decoder, harness)
    warm_up_page_cache()
    start_time = time.perf_counter()
    baselines = [start("plain-0", False, PYTHONHASHSEED="0")]
    baselines[0].request(decoding.create_job(0, 1))
    restart_seconds = time.perf_counter() - start_time
    # The same hash seed gives a pair's dictionaries the same layout.
    baselines += [start(f"plain-{i}", False, PYTHONHASHSEED=str(i)) for i in range(1, PAIR_COUNT)]
    protected = [start(f"protected-{i}", True, PYTHONHASHSEED=str(i)) for i in range(PAIR_COUNT)]
    faulted = start("faulted", True, "--faults")
    decoding.warm_up([*baselines, *protected, faulted])
    yield from measure_recovery(baselines[0], faulted, restart_seconds)

    decoding.pin_to_one_core(baselines + protected)
    pairs = list(zip(baselines, protected, strict=True))
    # A run is longer than the checkpoint interval, so that the median run has a checkpoint.
    yield measure_throughput(pairs, "greedy", 6, 51)
    yield measure_throughput(pairs, "graph", 96, 6)
    events = [event for process in protected for event in process.read_events("checkpoint")]
    pause_ms, size = (median(each[key] for each in events) for key in ("pause_ms", "scanned_bytes"))
    measured = f"{pause_ms:.2f} ms for {size / 2**30:.2f} GiB"
    yield Figure("checkpoint pause", measured, "1.5 ms", pause_ms <= 1.5)
