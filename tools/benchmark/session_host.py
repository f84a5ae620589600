"""A checkpoint of 1 GiB of host memory with 1% dirty, beside safetensors' `save_file`. Medians of
11.
"""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from concordia import Session
from concordia.log import PAGE
from tools.benchmark.results import Figure
from tools.harness import Harness
from tools.machine import measure_seconds

PAGE_COUNT, ROUND_COUNT = (1 << 30) // PAGE, 11


def measure_directory(name: str, directory: str) -> Figure:
    generator, times, file_times = np.random.default_rng(0), [], []
    pages = generator.integers(2**63, size=(PAGE_COUNT, PAGE // 8))
    with Session(directory) as session:
        session.register("state", pages)
        session.checkpoint().wait()
        for _ in range(ROUND_COUNT):
            pages[generator.choice(PAGE_COUNT, PAGE_COUNT // 100, replace=False), 0] += 1
            times.append(measure_seconds(lambda: session.checkpoint().wait()))
    # After the checkpoints, so that neither waits for the other's write-back.
    path = Path(directory, "state.safetensors")
    for _ in range(ROUND_COUNT):
        path.unlink(missing_ok=True)
        file_times.append(measure_seconds(lambda: save_file({"state": pages}, path)))
    speedup = median(file_times) / median(times)
    return Figure(name, f"{median(times) * 1e3:.0f} ms, {speedup:.1f} times faster")


def measure(harness: Harness) -> Iterator[Figure]:
    for name, parent in ("the output directory", harness.directory), ("tmpfs", Path("/dev/shm")):
        with TemporaryDirectory(dir=parent) as directory:
            yield measure_directory(name, directory)
