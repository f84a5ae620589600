"""Kernel time with `entry` and `all` PTX hooks, relative to none."""

from collections.abc import Iterator
from statistics import median

from tools.benchmark.results import Figure
from tools.benchmark.workloads import ptx
from tools.benchmark.workloads.gpu import Gpu
from tools.harness import Harness


def measure(harness: Harness) -> Iterator[Figure]:
    gpu = Gpu()
    output = gpu.allocate(1 << 30)
    launches = {"one_store": (1 << 20, output, 1), "barrier_loop": (gpu.sm_count, output, 9999)}
    for name, launch in launches.items():
        kernels = [gpu.load(ptx.compile_source(), name)]
        kernels += ptx.load_hooked(gpu, name, "entry"), ptx.load_hooked(gpu, name, "all")
        samples = [[gpu.time_kernel(each, *launch, count=20) for each in kernels] for _ in range(5)]
        baseline, *hooked = map(median, zip(*samples, strict=True))
        measured = ", ".join(f"{each / baseline:.2f}" for each in hooked)
        goal = "1.3" if name == "one_store" else ""
        yield Figure(name, measured, goal, not goal or max(hooked) <= 1.3 * baseline)
    for name, latencies in ptx.measure_pauses().items():
        measured = f"median {median(latencies) * 1e3:.2f} ms, worst {max(latencies) * 1e3:.2f}"
        yield Figure(f"pausing {name} blocks", measured, "1 ms", max(latencies) <= 1e-3)
