"""Real GPU faults that do not use Concordia's injector, and small programs that take faults."""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from concordia import control
from jit_handlers.compiler import load_module
from jit_handlers.device import Device, check, cu
from tools.machine import get_host_usage

WORD_COUNT = 1 << 20
LEAK_FAULT_COUNT, _WARM_UP_FAULT_COUNT = 100, 5
LEAK_OPTIONS = ("--quiet", "--max-recoveries=1000")
UNLOAD_SECONDS = 4  # a dead instance is unloaded after the next standby is built
_WINDOW_NS = 15_000_000  # shorter than the driver takes to report a fault, so a replay is harmless


class Kernels:
    def __init__(self) -> None:
        self.device = Device()
        self._module = load_module(Path(__file__).with_suffix(".cu"), self.device.architecture)

    def launch(self, name: str, *values: int, blocks: int = 1, stream: int = 0) -> None:
        kernel = check(cu.cuModuleGetFunction(self._module, name.encode()))
        arguments = values, (ctypes.c_ulonglong,) * len(values)
        check(cu.cuLaunchKernel(kernel, blocks, 1, 1, 256, 1, 1, 0, stream, arguments, 0))


class TransientFault:
    """A kernel that faults only if it runs within `window_ns` of its launch."""

    def __init__(self, window_ns: int = _WINDOW_NS) -> None:
        self._window_ns = window_ns
        # The clocks are compared in another process: a time downloaded here would differ on replay.
        unprotected = ["env", "-u", "CONCORDIA_SUPERVISOR", "-u", "LD_PRELOAD", sys.executable]
        self._clock_offset = int(subprocess.check_output([*unprotected, "-m", __name__]))
        self.kernels = Kernels()
        self.kernels.launch("overwrite_and_fault", 0, 0, 0)

    def get_deadline(self) -> int:
        """The time, by the GPU's clock, until which a kernel that is launched now faults."""
        return time.monotonic_ns() + self._clock_offset + self._window_ns

    def trigger(self, address: int = 0, size: int = 0) -> None:
        """Overwrites `size` bytes at `address` and faults, the first time that the launch runs."""
        check(cu.cuCtxSynchronize())
        self.kernels.launch("overwrite_and_fault", self.get_deadline(), address, size)


def measure_clock_offset(read_gpu_clock: Callable[[], int]) -> int:
    """A lower bound on the nanoseconds by which the GPU's clock is ahead of `monotonic_ns`."""
    return max(read_gpu_clock() - time.monotonic_ns() for _ in range(50))


def get_resource_usage() -> dict[str, float]:
    """This process's share of the host, and the whole GPU's memory in use."""
    free, total = check(cu.cuMemGetInfo())  # which waits for the standby
    return {"gpu_mib": (total - free) / 2**20, **get_host_usage(os.getpid())}


def run_faulting_kernel() -> float:
    """Returns the seconds until PyTorch raises the error of a kernel that always faults."""
    import torch

    matrix, kernels = torch.randn(4096, 4096, device="cuda"), Kernels()
    for _ in range(50):
        (matrix @ matrix).sum().item()
        time.sleep(0.1)
    start_time = time.perf_counter()
    try:
        kernels.launch("always_faults", 8)
        torch.cuda.synchronize()
    except RuntimeError as error:
        assert "illegal memory access" in str(error), error
        return time.perf_counter() - start_time
    raise AssertionError("always_faults raised no error")


def measure_leaks() -> dict[str, float]:
    """The growth of each resource per recovery. Run it under concordia-run with LEAK_OPTIONS."""
    kernels, (client,) = Kernels(), control.discover(os.getppid())
    device, actual = kernels.device, np.empty(WORD_COUNT, np.uint64)
    words = device.allocate(actual.nbytes)
    device.clear(words, actual.nbytes)
    client.operate(os.getpid(), "checkpoint")
    history = []
    for index in range(LEAK_FAULT_COUNT):
        kernels.launch("add_indices", words, WORD_COUNT, blocks=64, stream=device.stream)
        client.operate(os.getpid(), "inject")
        device.download(actual, words)
        device.synchronize()
        if index in (_WARM_UP_FAULT_COUNT, LEAK_FAULT_COUNT - 1):
            time.sleep(UNLOAD_SECONDS)
        history.append(get_resource_usage())
    assert (actual == LEAK_FAULT_COUNT * np.arange(WORD_COUNT, dtype=np.uint64)).all()
    assert (count := client.get_status()[0].recoveries) == LEAK_FAULT_COUNT, f"{count} recoveries"
    first, *later = history[_WARM_UP_FAULT_COUNT:]
    return {name: (later[-1][name] - first[name]) / len(later) for name in first}


def _print_clock_offset() -> None:
    kernels, reading = Kernels(), np.zeros(1, np.int64)
    address = kernels.device.allocate(reading.nbytes)

    def read_clock() -> int:
        kernels.launch("read_clock", address, stream=kernels.device.stream)
        kernels.device.download(reading, address)
        return int(reading[0])

    print(measure_clock_offset(read_clock))


if __name__ == "__main__":
    _print_clock_offset()
