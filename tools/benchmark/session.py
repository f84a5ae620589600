"""Medians. Logs are on tmpfs."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import numpy as np

from concordia import PagedKV, Session, Worker
from concordia.checkpoint.transfer import STAGING_PAGES
from concordia.log import PAGE
from jit_handlers import worker
from jit_handlers.device import Device, check, cu
from jit_handlers.fingerprint import Fingerprinter
from jit_handlers.scans import Pass, Specialization, create_span_table
from tools.benchmark.results import Comparison, Figure
from tools.benchmark.workloads.operators import COUNTER_SOURCE
from tools.fuzz.session import MIB, DLPackArray
from tools.harness import ROOT, Harness
from tools.machine import measure_seconds

TMPFS = "/dev/shm"
BLOCK_BYTES, DIRTY_BLOCKS = 64 << 10, 16


def _measure_median_ms(
    prepare: Callable[[int], object], work: Callable[[], object], rounds: int
) -> float:
    seconds = []
    for round_index in range(rounds):
        prepare(round_index)
        check(cu.cuCtxSynchronize())
        seconds.append(measure_seconds(work))
    return median(seconds) * 1e3


def measure_dirty_page() -> Iterator[Figure]:
    size, rng = 256 * MIB, np.random.default_rng(0)
    device = Device(guest=True)
    with device.use_context():
        data, fingerprints = device.allocate(size), device.allocate(size // 256)
        shadow = rng.integers(2**63, size=size // 8, dtype=np.uint64).view(np.uint8)
        device.upload(data, shadow)
        device.clear(fingerprints, size // 256)
        scanner = Fingerprinter(device, worker.Worker(device), 1, STAGING_PAGES)
        spans = create_span_table(data, size, fingerprints)
        while len(scanner.scan("delta", spans).pages):
            pass
        passes, written = [Pass("delta", 0, len(spans), Specialization.of(spans))], [0, 0]

        def write_data(_: int) -> None:
            written[:] = int(rng.integers(size // PAGE)), int(rng.integers(2**32))
            check(cu.cuMemsetD32(data + written[0] * PAGE, written[1], 1))

        def find_page() -> None:
            scanner.start(spans, passes)
            changes = scanner.wait_for_changes()
            first_word = int.from_bytes(scanner.drain(changes)[0, :4], "little")
            assert [*changes.pages.tolist(), first_word] == written, "the scan found another page"

        scan_ms = _measure_median_ms(write_data, find_page, 300)

        def compare_bytes() -> None:
            copy = np.empty(size, np.uint8)
            check(cu.cuMemcpyDtoH(copy.ctypes.data, data, size))
            np.flatnonzero((copy != shadow).reshape(-1, PAGE).any(axis=1))

        def compare_words() -> None:
            check(cu.cuMemcpyDtoH(pinned.address, data, size))
            differs = pinned.bytes.view(np.uint64) != shadow.view(np.uint64)
            np.flatnonzero(differs.reshape(-1, PAGE // 8).any(axis=1))

        pinned = device.pin(size)
        bytes_ms, words_ms = (
            _measure_median_ms(write_data, each, 5) for each in (compare_bytes, compare_words)
        )
        task = "a dirty page in 256 MiB"
        comparison = Comparison(task, scan_ms / 1e3, "a host compare", words_ms / 1e3)
        name = "finding one dirty page in 256 MiB"
        yield Figure(name, f"{scan_ms:.3f} ms", "0.14 ms", scan_ms <= 0.14, comparison)
        measured = f"{bytes_ms:.1f} ms, {bytes_ms / scan_ms:.0f} times"
        yield Figure("by host byte comparison", measured, "500", bytes_ms >= 500 * scan_ms)
        yield Figure("by pinned word comparison", f"{words_ms:.1f} ms")

        with tempfile.TemporaryDirectory(dir=TMPFS) as directory, Session(directory) as session:
            session.register("data", DLPackArray(data, (size,), gpu=True))
            session.checkpoint().wait()
            checkpoint_ms = _measure_median_ms(write_data, lambda: session.checkpoint().wait(), 300)
        yield Figure("as a whole checkpoint", f"{checkpoint_ms:.3f} ms")


def _measure_paged_ms(device: Device, size: int) -> float:
    """The pool is zeros but for the blocks written, which keeps the log small."""
    blocks, rng = size // BLOCK_BYTES, np.random.default_rng(0)
    pool, flags = device.allocate(size), device.allocate(blocks)
    device.clear(pool, size)
    device.synchronize()

    def write_data(round_index: int) -> None:
        for block in rng.choice(blocks, DIRTY_BLOCKS, replace=False).tolist():
            check(cu.cuMemsetD32(pool + block * BLOCK_BYTES, round_index + 1, BLOCK_BYTES // 4))
            check(cu.cuMemsetD8(flags + block, 1, 1))

    def save_pool() -> None:
        dirty_bytes = session.checkpoint(audit=False).wait().dirty_bytes
        assert dirty_bytes == DIRTY_BLOCKS * BLOCK_BYTES, f"{dirty_bytes} dirty bytes"

    with tempfile.TemporaryDirectory(dir=TMPFS) as directory, Session(directory) as session:
        handler = PagedKV(DLPackArray(flags, (blocks,), gpu=True))
        session.register("kv", DLPackArray(pool, (blocks, BLOCK_BYTES), gpu=True), handler)
        session.checkpoint().wait()
        milliseconds = _measure_median_ms(write_data, save_pool, 200)
        session.checkpoint(audit=True).wait()
    device.free(pool)
    return milliseconds


def measure_paged_pools() -> Iterator[Figure]:
    device = Device()
    small, large = (_measure_paged_ms(device, gib << 30) for gib in (1, 32))
    measured = f"{small:.3f} and {large:.3f} ms ({large / small - 1:+.0%})"
    name = f"{DIRTY_BLOCKS} dirty blocks of 64 KiB in 1 and 32 GiB"
    yield Figure(name, measured, "±20%", max(small, large) <= 1.2 * min(small, large))


def measure_ring(rounds: int = 20_000) -> Iterator[Figure]:
    source = Path(__file__).parent / "workloads/ring.c"
    with tempfile.TemporaryDirectory() as directory:
        build = ["cc", "-O2", "-shared", "-fPIC", f"-I{ROOT}", str(source)]
        subprocess.run([*build, "-o", f"{directory}/ring.so"], check=True)
        native = ctypes.CDLL(f"{directory}/ring.so")
    device, total = Device(), np.zeros(1, np.uint64)
    device.upload(counter := device.allocate(8), total)
    device.synchronize()

    with Worker() as resident_worker:
        slot, wake = (
            resident_worker.install("tally", COUNTER_SOURCE % 1),
            ctypes.CFUNCTYPE(None)(resident_worker.wake),
        )

        def time_bursts(burst: int, rounds: int) -> list[float]:
            times = np.zeros((2, rounds))
            arguments = (
                ctypes.c_void_p(resident_worker.ring_address),
                slot,
                ctypes.c_uint64(counter),
                wake,
            )
            is_done = native.time_bursts(
                *arguments, burst, rounds, times[0].ctypes, times[1].ctypes
            )
            assert is_done, "the worker timed out"
            return [float(each) / burst / 1e3 for each in np.median(times, axis=1)]

        submit_us, burst_trip_us = time_bursts(256, rounds // 100)
        single_submit_us, trip_us = time_bursts(1, rounds)
        measured = f"{submit_us:.3f} µs in bursts, {single_submit_us:.3f} alone"
        yield Figure("submitting a task from C", measured, "0.1 µs", submit_us < 0.1)
        measured = f"{trip_us:.2f} µs, {burst_trip_us:.2f} in bursts"
        yield Figure("round trip from C", measured, "6 µs", trip_us < 6)
        seconds = []
        for _ in range(rounds):
            start = time.perf_counter()
            resident_worker.wait(resident_worker.submit("tally", counter))
            seconds.append(time.perf_counter() - start)
        yield Figure("round trip from Python", f"{median(seconds) * 1e6:.2f} µs")
    device.download(total, counter)
    assert total[0] == 256 * (rounds // 100) + 2 * rounds, f"{total[0]} tasks ran"


def measure(harness: Harness) -> Iterator[Figure]:
    for case in measure_dirty_page, measure_paged_pools, measure_ring:
        yield from harness.call(case)
