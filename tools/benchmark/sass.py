"""Kernel time with `entry` and `all` SASS hooks, relative to none. Pauses are timed on the GPU."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tools.benchmark.results import Figure
from tools.benchmark.workloads import sass
from tools.benchmark.workloads.gpu import Gpu
from tools.harness import Harness

PLAIN_AND_LEVELS = None, *sass.LEVELS


def measure(harness: Harness) -> Iterator[Figure]:
    runs = [harness.call(partial(sass.run_torch_kernels, level)) for level in PLAIN_AND_LEVELS]
    assert len({digest for digest, _ in runs}) == 1, "PyTorch's results differ with hooks"
    measured = ", ".join(f"{seconds / runs[0][1]:.2f}" for _, seconds in runs[1:])
    yield Figure("graph of small PyTorch kernels", measured)
    gpu = Gpu()
    for name in "predicates", "callee", "divergent":
        ratios = (sass.compare_results(gpu, name, level) for level in sass.LEVELS)
        yield Figure(name, ", ".join(f"{each:.2f}" for each in ratios))
    launch = 1 << 20, gpu.allocate(1 << 30), 1 << 28
    for name, goal in ("store", "1.3"), ("guarded_store", ""):
        kernels = [sass.load_kernel(gpu, name, level) for level in PLAIN_AND_LEVELS]
        samples = [[gpu.time_kernel(each, *launch, count=20) for each in kernels] for _ in range(3)]
        baseline, *hooked = np.min(samples, axis=0)
        measured = ", ".join(f"{each / baseline:.2f}" for each in hooked)
        yield Figure(name, measured, goal, not goal or max(hooked) <= 1.3 * baseline)
    pauses = {f"short blocks, {each}": sass.pause_short_blocks(gpu, each) for each in sass.LEVELS}
    for name, times in (pauses | {"long blocks": sass.pause_long_blocks(gpu)}).items():
        measured = ", ".join(f"{each / 1e6:.2f} ms" for each in times)
        yield Figure(f"pausing and resuming {name}", measured, "1 ms", max(times) <= 1e6)
