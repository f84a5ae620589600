"""Decoders and long kernels under `concordia-run --hooks`."""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from concordia import control
from tools.benchmark.workloads import decoding, sass
from tools.benchmark.workloads.faults import measure_clock_offset
from tools.benchmark.workloads.gpu import THREAD_COUNT, Gpu, compile_ptx
from tools.harness import Harness, Process

LEVELS = ("off", "entry", "all")
ROUND_COUNT, STEP_COUNT = 15, 10
LONG_SECONDS, SHORT_SECONDS, PAUSE_SECONDS = 5.0, 0.1, 0.05
_SAMPLE_ROUNDS = 20_000


def require_hooks(process: Process) -> None:
    """Equal results prove nothing unless kernels were hooked."""
    kernel_count = sum(event["kernels"] for event in process.read_events("hooked"))
    assert kernel_count, f"{process.name} has no hooks: {process.read_events('not_hooked')[:3]}"


class Decoders:
    """A plain decoder, and two for each level: one with an empty hook cache, one with a full."""

    def __init__(self, harness: Harness) -> None:
        cache_directory = harness.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))

        def start(name: str, level: str) -> Process:
            # Checkpoints would add noise to the differences between levels.
            settings = {"CONCORDIA_HOOKS": level, "CONCORDIA_INTERVAL": "600s"}
            settings["XDG_CACHE_HOME"] = cache_directory
            return decoding.start_small_decoder(
                harness, name, name != "plain", "--wait", **settings
            )

        self.baseline = start("plain", "off")
        self.cold = {level: start(f"cold-{level}", level) for level in LEVELS}
        self.warm = {level: start(f"warm-{level}", level) for level in LEVELS}
        self._protected = [*self.cold.values(), *self.warm.values()]

    def compare_first_tokens(self) -> None:
        """The cold decoders generate together, and then the warm ones one at a time."""
        job, processes = decoding.create_job(1, 4), [self.baseline, *self.cold.values()]
        for process in processes:
            process.read_line()
            process.send(None)
        replies = decoding.request_from_all(processes, job)
        for process in self.warm.values():
            process.read_line()
            process.send(None)
            replies.append(process.request(job))
        assert len({reply["digest"] for reply in replies}) == 1, f"logits differ: {replies}"
        for level in sass.LEVELS:
            require_hooks(self.cold[level])
            require_hooks(self.warm[level])

    def compare_graphs(self) -> dict[Process, list[float]]:
        """Returns the seconds of each decoder's jobs, which it runs alternately with the others."""
        job = decoding.create_job(0, 1, "graph")
        decoding.request_from_all([self.baseline, *self._protected], job)
        with ThreadPoolExecutor(len(self._protected)) as pool:
            list(pool.map(lambda process: process.operate("checkpoint"), self._protected))
        times: dict[Process, list[float]] = {process: [] for process in self._protected}
        for seed in range(ROUND_COUNT):
            job = decoding.create_job(seed, STEP_COUNT, "graph")
            replies = [process.request(job) for process in times]
            assert len({reply["digest"] for reply in replies}) == 1, f"logits differ: {replies}"
            for samples, reply in zip(times.values(), replies, strict=True):
                samples.append(reply["seconds"])
        return times


def measure_pauses() -> Iterator[tuple[str, float]]:
    """Yields seconds from a request until all blocks stop. Run it under `--hooks=all`."""
    gpu, (client,) = Gpu(), control.discover(os.getppid())
    block_count, word_count = 8 * gpu.sm_count, gpu.sm_count * THREAD_COUNT
    expected, actual, stops = (gpu.allocate(4 * block_count * THREAD_COUNT) for _ in range(3))
    clock_kernel = sass.load_kernel(gpu, "short_blocks")

    def read_clock() -> int:
        gpu.launch(clock_kernel, 1, stops)
        return int(gpu.read_results(stops, 1, np.int64)[0])

    def pause_and_resume() -> int:
        time.sleep(SHORT_SECONDS / 10)  # the GPU favours some blocks, which end far sooner
        request_ns = time.monotonic_ns()
        client.operate(os.getpid(), "pause")
        time.sleep(PAUSE_SECONDS)
        client.operate(os.getpid(), "resume")
        return request_ns

    def run_with_pause(kernel: Any, seconds: float) -> float:
        sample_seconds = gpu.time_kernel(kernel, block_count, actual, stops, _SAMPLE_ROUNDS)
        rounds = int(_SAMPLE_ROUNDS * seconds / sample_seconds)
        gpu.time_kernel(kernel, gpu.sm_count, expected, stops, rounds)  # faster than all blocks
        client.operate(os.getpid(), "checkpoint")  # so that none is due during the pause
        clock_offset = measure_clock_offset(read_clock)  # its error makes a pause look slower
        with ThreadPoolExecutor() as pool:
            request_ns = pool.submit(pause_and_resume)
            gpu.time_kernel(kernel, block_count, actual, stops, rounds)
        stopped, resumed = gpu.read_results(stops, 2 * block_count, np.int64).reshape(-1, 2).T
        is_equal = gpu.read_results(expected, word_count) == gpu.read_results(actual, word_count)
        assert is_equal.all(), "the results differ after a pause"
        assert (resumed - stopped >= 0.9e9 * PAUSE_SECONDS).all(), "a block did not stop"
        return float(stopped.max() - clock_offset - request_ns.result()) / 1e9

    kernels = {
        "cubin": sass.load_kernel(gpu, "long_blocks"),
        "PTX": gpu.load(compile_ptx(sass.SOURCE, gpu.architecture), "long_blocks"),
    }
    for form, kernel in kernels.items():
        yield from ((form, run_with_pause(kernel, SHORT_SECONDS)) for _ in range(5))
    yield "cubin", run_with_pause(kernels["cubin"], LONG_SECONDS)
