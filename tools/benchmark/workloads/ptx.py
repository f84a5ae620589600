"""The kernels of ptx.cu, with PTX hooks."""

import time
from functools import cache
from pathlib import Path
from typing import Any

from ptx_rewriter import Control, instrument
from ptx_rewriter.hooks import Level
from tools.benchmark.workloads.gpu import Gpu, compile_ptx

LONG_KERNEL_SECONDS = 5


@cache
def compile_source(architecture: int = 90) -> str:
    return compile_ptx(Path(__file__).with_suffix(".cu").read_text(), architecture)


def load_hooked(gpu: Gpu, name: str, level: Level = "all") -> Any:
    return gpu.load(instrument(compile_source(), gpu.control_address, level).ptx, name)


def _pause_once(gpu: Gpu, progress_address: int, size: int) -> float:
    """Seconds from just before the write until the host reads progress that no longer changes."""
    start_time = time.perf_counter()
    gpu.write_word(gpu.control_address, Control.PAUSE)
    samples = []
    try:
        while time.perf_counter() < start_time + 0.03:
            samples.append((gpu.download(progress_address, size), time.perf_counter() - start_time))
        assert gpu.is_running(), "the kernel ended before it could be paused"
    finally:
        gpu.write_word(gpu.control_address, Control.RUN)
    time.sleep(0.01)
    final_progress = samples[-1][0]
    assert samples[len(samples) // 2][0] == final_progress, "the kernel did not stop"
    assert gpu.download(progress_address, size) != final_progress, "the kernel did not resume"
    return next(seconds for progress, seconds in samples if progress == final_progress)


def measure_pauses() -> dict[str, list[float]]:
    gpu = Gpu()
    block_count = 8 * gpu.sm_count
    progress = gpu.allocate(4 * block_count)
    long_kernel = load_hooked(gpu, "barrier_loop")
    short_kernel = load_hooked(gpu, "short_blocks", "entry")
    rounds = gpu.calibrate_rounds(LONG_KERNEL_SECONDS, long_kernel, block_count, progress)
    latencies = {}
    for name, kernel, grid in ("long", long_kernel, block_count), ("short", short_kernel, 1 << 30):
        gpu.launch(kernel, grid, progress, rounds)
        time.sleep(0.02)
        latencies[name] = [_pause_once(gpu, progress, 4 * block_count) for _ in range(10)]
        gpu.synchronize()
    return latencies
