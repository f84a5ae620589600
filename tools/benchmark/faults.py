"""The scan's ceiling is the faster of a read-only kernel and a device copy. Leaks are from 100
faults in a small driver-API program, less the first five.
"""

from collections.abc import Iterator

from tools.benchmark.results import Figure
from tools.benchmark.workloads import faults
from tools.benchmark.workloads.scan import measure_scan
from tools.harness import Harness


def measure(harness: Harness) -> Iterator[Figure]:
    rates = harness.call(measure_scan)
    ratio = rates["scan"] / max(rates["read"], rates["copy"])
    measured = f"{rates['scan'] / 1e12:.2f} TB/s, {ratio:.0%} of HBM bandwidth"
    yield Figure("fingerprint scan, 8 GiB", measured, "92%", ratio >= 0.92)
    seconds = harness.call(faults.run_faulting_kernel, [])
    yield Figure("reporting a kernel that always faults", f"{seconds:.2f} s", "3 s", seconds <= 3)
    growth = harness.call(faults.measure_leaks, faults.LEAK_OPTIONS)
    measured = ", ".join(f"{name} {value:+.2f}" for name, value in growth.items())
    yield Figure("leaked per recovery", measured)
