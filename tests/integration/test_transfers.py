"""Large transfers and pinned kernel arguments, within the host memory budget."""

import os
from pathlib import Path

import pytest

from interpose.protocol import MIN_JOURNAL_BYTES
from tests.conftest import wait_until
from tests.support.budgets import (
    ADAPTIVE,
    LARGE_BUDGET,
    LONG_INTERVAL,
    MIB,
    SEEDS,
    SETUP,
    SMALL_BUDGET,
    assert_always_protected,
    schedule_faults,
)
from tests.support.console_sources import NO_CHECKPOINTS


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize(
    "settings", [ADAPTIVE | LARGE_BUDGET, LONG_INTERVAL | SMALL_BUDGET], ids=["large", "small"]
)
def test_a_45_mib_upload_at_each_step(program_pair, settings, is_pinned, seed):
    pair = program_pair(FAKE_SEED=str(seed), **settings)
    schedule_faults(pair, seed, call_count=3 * 20, fault_count=5)
    pair.assert_same_result(f"""
        {SETUP}; size, observed = 45 << 20, []
        images, pageable = cuda.new("cuMemAlloc", size), ctypes.create_string_buffer(size)
        host = cuda.new("cuMemHostAlloc", size, 0) if {is_pinned} else ctypes.addressof(pageable)
        ctypes.memset(host, 1, size)
        for step in range(20):
            ctypes.memset(host + (step << 21), step + 2, 4000); maybe_fault(images, size)
            cuda.cuMemcpyHtoDAsync(images, host, size, 0); maybe_fault(images, size)
            cuda.launch("mix", a, images + (step << 21), 1000, step); maybe_fault(a, 4000)
            observed.append(contents(a, 1000))
        observed, contents(images, size // 4)
    """)
    assert_always_protected(pair)
    assert pair.protected.status.overhead_seconds["copies"] > 0
    if "1h" in settings.values():
        assert pair.protected.status.journal_bytes <= MIN_JOURNAL_BYTES


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "settings", [ADAPTIVE | LARGE_BUDGET, LONG_INTERVAL | SMALL_BUDGET], ids=["large", "small"]
)
def test_threads_that_stream_through_pinned_buffers(program_pair, settings, seed):
    pair = program_pair(FAKE_SEED=str(seed), **settings)
    schedule_faults(pair, seed, call_count=4 * 12 * 3, fault_count=6)
    pair.assert_same_result("""
        cuda.start(); size, results = 6 << 20, {}
        def run_worker(number):
            cuda.cuCtxSetCurrent(cuda.context)
            stream, host = cuda.new("cuStreamCreate", 1), cuda.new("cuMemHostAlloc", size, 0)
            device, observed = cuda.new("cuMemAlloc", size), []
            ctypes.memset(host, number, size)
            for step in range(12):
                ctypes.memset(host + 4000 * step, step, 4000); maybe_fault(device, size, stream)
                cuda.cuMemcpyHtoDAsync(device, host, size, stream)
                maybe_fault(device, size, stream)
                cuda.launch("mix", device, device, size // 4, step, stream=stream)
                cuda.cuMemcpyDtoHAsync(host, device, size, stream)
                maybe_fault(device, size, stream); cuda.cuStreamSynchronize(stream)
                observed.append(digest(ctypes.string_at(host, size)))
            results[number] = observed
        threads = [threading.Thread(target=run_worker, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        sorted(results.items())
    """)
    assert_always_protected(pair)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("has_hmm", ["0", "1"])
def test_kernels_that_read_and_write_large_pinned_buffers(program_pair, has_hmm, seed):
    pair = program_pair(FAKE_SEED=str(seed), FAKE_HMM=has_hmm, **ADAPTIVE, **LARGE_BUDGET)
    schedule_faults(pair, seed, call_count=4 * 30, fault_count=10)
    pair.assert_same_result(f"""
        {SETUP}; sizes, observed = (2 << 20, 9 << 20), []
        history, output = (cuda.new("cuMemHostAlloc", size, 2) for size in sizes)
        ctypes.memset(history, 0, sizes[0]); ctypes.memset(output, 0, sizes[1])
        for step in range(30):
            ctypes.memset(history + 60_000 * step, step + 1, 4000); maybe_fault(a, 4000)
            cuda.launch("mix", a, history + 60_000 * step, 1000, 1); maybe_fault(a, 4000)
            cuda.launch("mix", output + 300_000 * step, a, 1000, 2); maybe_fault(a, 4000)
            cuda.launch("mix", history, output, 1 << 19, 3); maybe_fault(a, 4000)
            cuda.cuCtxSynchronize()
            observed += map(digest, map(ctypes.string_at, (history, output), sizes))
        observed, contents(a, 1000)
    """)
    assert_always_protected(pair)
    status = pair.protected.status
    assert status.snapshot_bytes >= 30 * 2 * 22 * MIB
    assert "MB/s of snapshots" in status.reason


def test_a_staged_buffer_keeps_its_alignment_and_its_end(program_pair):
    pair = program_pair(**LONG_INTERVAL)
    pair.assert_same_result(f"""
        {SETUP}; size = 1 << 20; storage = ctypes.create_string_buffer(b"x" * 3 * size)
        first, second = (ctypes.addressof(storage) + offset for offset in (12, size + 8192))
        for start in first, second:
            cuda.cuMemHostRegister(start, size, 2)
        cuda.launch("mix", second, first, size // 4, 1)
        cuda.launch("sum_range", a, second, second + size)
        fault(a, 4000); contents(a, 1000), digest(storage.raw)
    """)
    assert_always_protected(pair)


@pytest.mark.parametrize(
    ("settings", "size"), [(SMALL_BUDGET, 5 * MIB), (NO_CHECKPOINTS | LARGE_BUDGET, MIB)]
)
def test_a_pinned_buffer_is_not_snapshotted_beyond_the_budget_or_with_strict_overhead(
    start_program, settings, size
):
    program = start_program(**settings)
    program.execute(f"{SETUP}; cuda.launch('mix', a, cuda.new('cuMemHostAlloc', {size}, 2), 9, 1)")
    assert "pinned" in program.wait_for("gap")["reason"]
    assert program.status.snapshot_bytes == 0


def test_a_transfer_that_is_larger_than_an_entry(program_pair):
    pair = program_pair(**LONG_INTERVAL, CONCORDIA_LOG_BUDGET="8GiB")
    pair.assert_same_result(f"""
        {SETUP}; import mmap; size = (1 << 30) + 8000; pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        pages[-12_000:] = bytes(range(250)) * 48; large = cuda.new("cuMemAlloc", size)
        cuda.cuMemcpyHtoD(large, (ctypes.c_char * size).from_buffer(pages), size)
        fault(large + size - 12_000, 12_000); contents(large + size - 12_000, 3000)
    """)
    assert_always_protected(pair)


def test_snapshots_grow_during_another_streams_capture(program_pair):
    pair = program_pair(**LONG_INTERVAL)
    pair.assert_same_result(f"""
        {SETUP}; size, graph = 20 << 20, ctypes.c_void_p()
        device, host = buffer(size // 4), cuda.new("cuMemHostAlloc", size, 0)
        captured, other = (cuda.new("cuStreamCreate", 1) for _ in range(2)); cuda.cuCtxSynchronize()
        cuda.cuStreamBeginCapture(captured, 0); cuda.launch("mix", a, a, 1000, 1, stream=captured)
        cuda.cuMemcpyDtoHAsync(host, device, size, other)
        cuda.cuStreamEndCapture(captured, ctypes.byref(graph))
        cuda.cuGraphLaunch(cuda.new("cuGraphInstantiateWithFlags", graph, 0), other)
        fault(a, 4000, other); cuda.cuCtxSynchronize()
        contents(a, 1000), digest(ctypes.string_at(host, size))
    """)
    assert_always_protected(pair)


def test_snapshot_memory_that_cannot_be_pinned_opens_a_gap(program_pair):
    pair = program_pair(**LONG_INTERVAL, FAKE_UNPINNABLE_SIZE=str(32 * MIB))
    pair.assert_same_result(f"""
        {SETUP}; size = 20 << 20; device = buffer(size // 4)
        cuda.cuMemcpyDtoHAsync(host := cuda.new("cuMemHostAlloc", size, 0), device, size, 0)
        fault(a, 4000); contents(a, 1000), digest(ctypes.string_at(host, size))
    """)
    pair.assert_recovered(1)
    assert len(pair.protected.events("gap")) == 1


def read_resident_bytes(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


def test_an_idle_program_releases_the_journals_memory(start_program):
    program = start_program(**LONG_INTERVAL, **LARGE_BUDGET)
    program.execute("""
        cuda.start(); size = 50 << 20
        device, host = buffer(size // 4), cuda.new("cuMemHostAlloc", size, 0)
    """)
    program.checkpoint()
    program.execute("""
        stream, graph = cuda.new("cuStreamCreate", 1), ctypes.c_void_p()
        cuda.cuStreamBeginCapture(stream, 2)  # no checkpoint is taken meanwhile
        for _ in range(10): cuda.cuMemcpyHtoDAsync(device, host, size, 0)
        for _ in range(4): cuda.cuMemcpyDtoHAsync(host, device, size, 0)
        cuda.cuStreamSynchronize(0)
    """)
    pid = program.status.pid
    peak_bytes = read_resident_bytes(pid)
    assert program.status.journal_bytes >= 700 * MIB
    program.execute("cuda.cuStreamEndCapture(stream, ctypes.byref(graph))")
    program.checkpoint()
    program.checkpoint()
    wait_until(lambda: program.status.journal_bytes == MIN_JOURNAL_BYTES)
    assert read_resident_bytes(pid) < peak_bytes - 400 * MIB
