"""Time added by `concordia-run`. The PyTorch program is timed five times, from its imports' end to
its exit, and the launcher's time is added.
"""

import subprocess
import sys
from collections.abc import Iterator
from statistics import median

from concordia.commands import RUN
from tools.benchmark.results import Figure
from tools.harness import Harness
from tools.machine import measure_seconds, warm_up_page_cache

RUN_COUNT, PYTORCH_RUN_COUNT = 30, 5
# The import does not reach the shim, and varies by more than concordia-run adds.
PYTORCH_SOURCE = """
import sys, torch
print(flush=True)
sys.stdin.read()
square = torch.ones(256, 256, device="cuda")
(square @ square).sum().item()
"""


def time_command(*command: str) -> float:
    return measure_seconds(lambda: subprocess.run(command, check=True))


def measure(harness: Harness) -> Iterator[Figure]:
    added = median(
        time_command(*RUN, "--", "true") - time_command("true") for _ in range(RUN_COUNT)
    )
    yield Figure("command without CUDA", f"{added:.3f} s", "0.15 s", added <= 0.15)
    warm_up_page_cache()
    processes = [
        harness.start(str(index), [sys.executable, "-c", PYTORCH_SOURCE], [] if index % 2 else None)
        for index in range(2 * PYTORCH_RUN_COUNT)
    ]
    for process in processes:
        process.read_line()
    # Without a timeout, `communicate` does not poll for the exit.
    times = [measure_seconds(process.child.communicate) for process in processes]
    for process in processes:
        if process.child.returncode:
            raise process.create_error(f"exit status {process.child.returncode}")
    added += median(times[1::2]) - median(times[::2])
    measured = f"{added:.2f} s, to {median(times[::2]):.2f}"
    yield Figure("PyTorch matrix product", measured, "0.5 s", added <= 0.5)
