"""Random memory. The first checkpoint is timed once; the rest are medians of three, with the memory
already logged. The driver's times are of `cuCheckpointProcess*`.
"""

from collections.abc import Iterator

from jit_handlers.device import check, cu
from tools.benchmark.results import Comparison, Figure
from tools.benchmark.workloads.suspension import COMMAND, measure_suspension
from tools.harness import Harness
from tools.machine import measure_seconds


def time_driver(harness: Harness, size_gib: int, expected_digest: str) -> tuple[float, float]:
    baseline = harness.start("plain", COMMAND)
    assert baseline.request(size_gib) == expected_digest, "the plain program has other bytes"
    pid = baseline.get_pid()
    check(cu.cuInit(0))
    check(cu.cuCheckpointProcessLock(pid, cu.CUcheckpointLockArgs()))
    save_seconds = measure_seconds(lambda: check(cu.cuCheckpointProcessCheckpoint(pid, None)))
    restore_seconds = measure_seconds(lambda: check(cu.cuCheckpointProcessRestore(pid, None)))
    check(cu.cuCheckpointProcessUnlock(pid, None))
    baseline.finish()
    return save_seconds, restore_seconds


def measure(harness: Harness) -> Iterator[Figure]:
    (small, _), (medium, digest), (large, _) = (measure_suspension(harness, n) for n in (4, 16, 40))
    save_seconds, restore_seconds = time_driver(harness, 16, digest)
    for name, goal, driver_seconds in (
        ("first checkpoint", 2.5, save_seconds),
        ("suspend", 1.0, save_seconds),
        ("resume", 1.5, restore_seconds),
        ("restore", 0.6, None),
    ):
        seconds, comparison = medium[name], None
        measured = f"{small[name]:.2f}, {seconds:.2f}, {large[name]:.2f} s"
        if driver_seconds:
            comparison = Comparison(f"{name}, 16 GiB", seconds, "the driver", driver_seconds)
        yield Figure(f"{name}, 4, 16, 40 GiB", measured, f"{goal} s", seconds <= goal, comparison)
    measured = f"{save_seconds:.1f} s, {restore_seconds:.1f} s"
    yield Figure("the driver's checkpoint, restore, 16 GiB", measured)
    yield Figure("log size, 4, 40 GiB", f"{small['log']:.2f}, {large['log']:.2f} GiB")
    growth = max(large[name] / small[name] for name in small)
    yield Figure("largest growth, 4 to 40 GiB", f"{growth:.1f} times", "12", growth <= 12)
