"""The programs of tests/gpu/test_random_faults.py, without faults or pauses between steps. Plain
and protected runs alternate, and the ratio is by total time.
"""

import time
from collections.abc import Iterator
from importlib.util import find_spec

from concordia.commands.doctor.nccl_job import load_nccl
from concordia.control import Status
from tools.benchmark.results import Figure
from tools.harness import Harness, Process, create_python_command
from tools.machine import count_gpus

ENVIRONMENT = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01"}
DRIVER_MODES = ["pinned_history", "pinned_in_graph", "pinned_table", "graph_nodes", "kv_offload"]
DRIVER_MODES += ["enumerated_kernels_and_stream_waits", "image_upload", "remapped_weights"]
DRIVER_MODES += ["streaming_threads", "variable_table", "second_gpu", "session", "two_ranks"]
LIBRARY_PROGRAMS = {
    ("with_torch", "pinned_history"): ("torch", "triton"),
    ("with_torch", "image_upload"): ("torch",),
    ("with_jax", "default"): ("jax",),
}
PROGRAMS = [*(("inference", mode) for mode in DRIVER_MODES), *LIBRARY_PROGRAMS]
RUN_COUNT, RUN_SECONDS = 3, 1.5


def find_missing_requirement(program: str, mode: str) -> str | None:
    if mode == "second_gpu" and count_gpus() < 2:
        return "two GPUs"
    if mode == "two_ranks" and not load_nccl():
        return "NCCL"
    modules = LIBRARY_PROGRAMS.get((program, mode), ())
    return next((name for name in modules if not find_spec(name)), None)


def start_program(harness: Harness, program: str, mode: str, is_protected: bool) -> Process:
    command = create_python_command(f"tests.gpu.programs.{program}", mode, harness.directory)
    name = f"{program}-{mode}-{'protected' if is_protected else 'plain'}"
    return harness.start(name, command, [] if is_protected else None, ENVIRONMENT)


def run_step(process: Process) -> bytes:
    process.send(0)
    return process.read_line()


def compute_status_share(earlier: Status, later: Status) -> float:
    """The protected share of the time between two statuses of a process."""
    seconds = {
        state: sum(by_reason.values()) - sum(earlier.state_seconds.get(state, {}).values())
        for state, by_reason in later.state_seconds.items()
    }
    return seconds.get("protected", 0) / sum(seconds.values())


def measure_step_rate(process: Process) -> float:
    start_time, step_count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start_time) < RUN_SECONDS:
        run_step(process)
        step_count += 1
    return step_count / seconds


def measure_program(harness: Harness, program: str, mode: str) -> Figure:
    pair = [start_program(harness, program, mode, is_protected) for is_protected in (False, True)]
    assert len({run_step(process) for process in pair}) == 1
    pair[1].wait_until_protected()
    rates = [[measure_step_rate(process) for process in pair] for _ in range(1 + RUN_COUNT)]
    plain_rate, rate = (sum(each) / RUN_COUNT for each in zip(*rates[1:], strict=True))
    measured = f"{rate / plain_rate:.1%} of {plain_rate:,.0f} steps/s"
    if reason := pair[1].get_status().reason:  # a gap, or what protection costs
        measured += f"; {reason}"
    for process in pair:
        process.kill()
    return Figure(f"{program} {mode}", measured, "95%", rate >= 0.95 * plain_rate)


def measure(harness: Harness) -> Iterator[Figure]:
    for program, mode in PROGRAMS:
        if not find_missing_requirement(program, mode):
            yield measure_program(harness, program, mode)
