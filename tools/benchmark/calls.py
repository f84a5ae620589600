"""Time added in a C program: medians of 400 adjacent runs."""

import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from interpose.build import get_cuda_headers
from tools.benchmark.results import Figure
from tools.benchmark.workloads.decoding import pin_to_one_core, run_alternately
from tools.harness import Harness
from tools.machine import find_driver_library

PAIR_COUNT, RUN_COUNT = 4, 100
GOALS_NS = {"call": ("forwarded call", 10), "launch": ("journaled launch", 150)}


def measure(harness: Harness) -> Iterator[Figure]:
    program, source = harness.directory / "calls", Path(__file__).parent / "workloads/calls.c"
    command = ["cc", "-O2", f"-I{get_cuda_headers()}", str(source), "-o", str(program)]
    subprocess.run([*command, find_driver_library()], check=True)
    pairs = [
        (harness.start(f"plain-{i}", [program]), harness.start(f"protected-{i}", [program], []))
        for i in range(PAIR_COUNT)
    ]
    for process in (processes := [process for pair in pairs for process in pair]):
        process.request(0)
    pin_to_one_core(processes)
    runs = [run for pair in pairs for run in run_alternately(*pair, 0, "", RUN_COUNT)]
    for _, process in pairs:
        process.wait_until_protected()
    for key, (name, goal) in GOALS_NS.items():
        added = median(protected[key] - baseline[key] for baseline, protected in runs)
        measured = f"{added:.1f} ns, to {median(baseline[key] for baseline, _ in runs):.0f}"
        yield Figure(name, measured, f"{goal} ns", added <= goal)
