"""Llama-3-8B's shape, 20 GiB with its KV pool. Throughput is the mean over whole checkpoint
intervals, against plain jobs before and after. Five faults are spread evenly over an interval.
"""

import math
import time
from collections.abc import Iterator
from itertools import pairwise
from statistics import mean, median, quantiles

from jit_handlers.device import Device
from tools.benchmark.results import Comparison, Figure
from tools.benchmark.workloads.decoding import Reply, create_job, require_recoveries
from tools.harness import Event, Harness, Process, create_python_command
from tools.machine import get_used_gpu_mib, warm_up_page_cache

DECODER = create_python_command("tools.benchmark.workloads.large_decoder")
# The steps in a job, and the number of checkpoint intervals that are measured.
LOADS = {"decode 1": (250, 6), "decode 32": (250, 3), "prefill 8": (10, 1)}
WARM_UP_CHECKPOINT_COUNT = 2  # until the checkpoint interval has adapted to a new load
TIMEOUT = 50
MAX_STEP_SECONDS = 0.3  # the step that a checkpoint delayed ends within this time after it
FAULT_COUNT, FAULTED_JOB = 5, create_job(1, 400, "decode 1")


def run_steady_load(protected: Process, mode: str) -> tuple[list[Reply], list[Event]]:
    """Returns the replies, and the checkpoints from the time that their interval is stable."""
    step_count, interval_count = LOADS[mode]
    skipped_count = len(protected.read_events("checkpoint")) + WARM_UP_CHECKPOINT_COUNT - 1
    runs: list[Reply] = []
    deadline = time.monotonic() + TIMEOUT
    while time.monotonic() < deadline:
        runs.append(protected.request(create_job(len(runs), step_count, mode)))
        end_time = runs[-1]["times"][-1] - MAX_STEP_SECONDS
        events = protected.read_events("checkpoint")[skipped_count:]
        if (
            len(checkpoints := [each for each in events if each["time"] < end_time])
            > interval_count
        ):
            return runs, checkpoints
    raise TimeoutError(f"too few checkpoints in {TIMEOUT} s: {checkpoints}")


def compute_gaps_ms(runs: list[Reply], start: float = 0, end: float = math.inf) -> list[float]:
    steps = (step for run in runs for step in pairwise(run["times"]))
    return [1e3 * (late - early) for early, late in steps if start < late - MAX_STEP_SECONDS <= end]


def measure_throughput(baseline: Process, protected: Process, mode: str) -> Iterator[Figure]:
    for process in baseline, protected:
        process.request(create_job(0, 2, mode))
    protected.operate("checkpoint")
    plain_runs = [baseline.request(create_job(0, LOADS[mode][0], mode))]
    runs, (first, *checkpoints) = run_steady_load(protected, mode)
    protected.operate("checkpoint")
    plain_runs.append(baseline.request(create_job(1, LOADS[mode][0], mode)))
    assert [run["digest"] for run in plain_runs] == [run["digest"] for run in runs[:2]], mode
    plain_gaps = compute_gaps_ms(plain_runs)
    gaps = compute_gaps_ms(runs, first["time"], checkpoints[-1]["time"])
    pause_ms = median(event["pause_ms"] for event in checkpoints)
    interval = (checkpoints[-1]["time"] - first["time"]) / len(checkpoints)
    ratio = mean(plain_gaps) / mean(gaps)
    measured = (
        f"{ratio:.2%}, {median(gaps):.2f} ms/step; {pause_ms:.1f} ms pause every {interval:.1f} s"
    )
    yield Figure(f"throughput, {mode}", measured, "99%", ratio >= 0.99)
    if mode.startswith("decode"):
        plain_p99, p99 = (quantiles(each, n=100)[-1] for each in (plain_gaps, gaps))
        measured = f"{p99:.2f} ms, plain {plain_p99:.2f}, worst {max(gaps):.1f}"
        yield Figure(f"p99 between tokens, {mode}", measured, "+10%", p99 <= 1.1 * plain_p99)


def measure_recovery(protected: Process, expected: Reply) -> tuple[Figure, float]:
    protected.request(create_job(0, 1, "grow 1"))
    for _ in range(3):  # until the checkpoint interval has adapted to the larger scan
        protected.request(create_job(0, 1, "decode 1"))
        protected.operate("checkpoint")
    last = protected.read_events("checkpoint")[-1]
    interval = last["interval_ms"] / 1e3
    if interval > expected["times"][-1] - expected["times"][0]:
        raise RuntimeError(f"FAULTED_JOB is shorter than the checkpoint interval of {interval} s")
    for index in range(FAULT_COUNT):
        protected.operate("checkpoint")
        protected.send(FAULTED_JOB)
        time.sleep((index + 0.5) / FAULT_COUNT * interval)
        protected.inject_fault()
        assert protected.receive()["digest"] == expected["digest"], f"logits after fault {index}"
    require_recoveries(protected, FAULT_COUNT)
    protected.finish()
    recoveries = protected.read_events("recovered")
    total_ms = median(event["total_ms"] for event in recoveries)
    replay_ms = median(event["phases"]["replay"] for event in recoveries)
    measured = (
        f"median {total_ms:.0f} ms (replay {replay_ms:.0f}); "
        f"{last['pause_ms']:.1f} ms pause every {interval:.2f} s"
    )
    name = f"recovery, 40 GiB pool, {protected.name}"
    return Figure(name, measured, "500 ms", total_ms <= 500), total_ms / 1e3


def measure(harness: Harness) -> Iterator[Figure]:
    warm_up_page_cache()
    idle_mib = get_used_gpu_mib()
    Device()
    context_mib = (initial_mib := get_used_gpu_mib()) - idle_mib
    start_time = time.perf_counter()
    baseline = harness.start("plain", DECODER)
    baseline.request(create_job(0, 1, "decode 1"))
    restart_seconds = time.perf_counter() - start_time
    yield Figure("restart to first token, no weights read", f"{restart_seconds:.1f} s")
    baseline_mib = get_used_gpu_mib() - initial_mib
    protected = harness.start("protected", DECODER, [])
    protected.request(create_job(0, 1, "decode 1"))
    protected.operate("checkpoint")
    extra_mib = get_used_gpu_mib() - initial_mib - 2 * baseline_mib - 2 * context_mib
    goal_mib = 256 + 0.005 * (baseline_mib - context_mib)
    measured = f"two contexts of {context_mib} MiB, plus {extra_mib} MiB"
    yield Figure("GPU memory added", measured, f"{goal_mib:.0f} MiB", extra_mib <= goal_mib)

    for mode in LOADS:
        yield from measure_throughput(baseline, protected, mode)
    protected.finish()
    expected = baseline.request(FAULTED_JOB)
    baseline.finish()
    figure, seconds = measure_recovery(harness.start("default", DECODER, []), expected)
    task = "a fault, 8B and 40 GiB of KV"
    figure.comparison = Comparison(task, seconds, "restarting", restart_seconds)
    yield figure
    yield measure_recovery(harness.start("3% overhead", DECODER, ["--max-overhead=3%"]), expected)[
        0
    ]
