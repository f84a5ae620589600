"""Sends jobs to small_decoder.py, large_decoder.py and programs with their protocol."""

import os
import random
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tools.harness import Harness, Process, create_python_command

TOKEN_COUNT, FAULT_COUNT = 24, 20

Job = dict[str, Any]
Reply = dict[str, Any]


def create_job(seed: int, token_count: int, mode: str = "greedy") -> Job:
    return {"seed": seed, "token_count": token_count, "mode": mode}


def start_small_decoder(
    harness: Harness, name: str, is_protected: bool, *flags: str, **environment: str
) -> Process:
    command = create_python_command(f"{__package__}.small_decoder", *flags)
    return harness.start(name, command, [] if is_protected else None, environment)


def request_from_all(processes: Sequence[Process], job: Job) -> list[Reply]:
    for process in processes:
        process.send(job)
    return [process.receive() for process in processes]


def warm_up(decoders: Sequence[Process]) -> None:
    for mode, token_count in ("greedy", TOKEN_COUNT), ("sampled", TOKEN_COUNT), ("graph", 2):
        request_from_all(decoders, create_job(0, token_count, mode))


def run_with_fault(
    baseline: Process, protected: Process, seed: int, mode: str, fault_target: str = ""
) -> None:
    """Without `fault_target`, which the decoder overwrites itself, the fault is injected."""
    job = create_job(seed, TOKEN_COUNT * (5 if mode == "graph" else 1), mode)
    expected = baseline.request(job)
    protected.wait_until_protected()
    protected.send(job | {"fault_target": fault_target})
    if not fault_target:
        time.sleep(random.uniform(0.05, 0.7) * expected["seconds"])
        protected.inject_fault()
    assert protected.receive()["digest"] == expected["digest"], f"other logits for {job}"


def run_with_faults(baseline: Process, protected: Process) -> Iterator[None]:
    """Yields after each of FAULT_COUNT faults."""
    for seed in range(1, FAULT_COUNT + 1):
        mode, fault_target = ("greedy", "sampled")[seed % 2], ("", "weights", "kv")[seed % 3]
        run_with_fault(baseline, protected, seed, mode, fault_target)
        yield
    require_recoveries(protected, FAULT_COUNT)


def require_recoveries(process: Process, count: int) -> None:
    process.wait_until(lambda: process.read_events("recovered")[count - 1 :], "a recovery", 10)
    assert len(process.read_events("recovered")) == count, f"more than {count} recoveries"


def pin_to_one_core(processes: Iterable[Process]) -> None:
    """For CPU-bound programs that run one at a time, since cores differ in speed."""
    for process in processes:
        os.sched_setaffinity(process.get_pid(), {max(os.sched_getaffinity(0))})


def run_alternately(
    baseline: Process, protected: Process, token_count: int, mode: str, run_count: int
) -> Iterator[tuple[Reply, Reply]]:
    """Adjacent runs of one job, since a shared host drifts by more than the overhead."""
    for index in range(run_count):
        job = create_job(index, token_count, mode)
        if index % 2:
            protected_reply = protected.request(job)
            protected.operate("checkpoint")  # otherwise one that is due would slow the plain run
            yield baseline.request(job), protected_reply
        else:
            yield baseline.request(job), protected.request(job)
