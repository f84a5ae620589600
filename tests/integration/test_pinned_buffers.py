"""Pinned buffers that kernels use inside a graph, or through a pointer table, across faults."""

import random
import re
from pathlib import Path

import pytest

from tests.conftest import stop_process, wait_until
from tests.support.console_sources import ILLEGAL_ADDRESS

SETUP = """
    from struct import pack
    from tests.programs.graphs import *
    cuda.start(); a, table, seen = buffer(1024), buffer(8, 0), []
    stream, other = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
    sizes = 2 << 20, 1 << 20, 4096
    hosts = history, output, small = [cuda.new("cuMemHostAlloc", size, 2) for size in sizes]
    [ctypes.memset(host, 0, size) for host, size in zip(hosts, sizes)]
    read_hosts = lambda: list(map(digest, map(ctypes.string_at, hosts, sizes)))
    mix = lambda to, source: cuda.launch("mix", to, source, 1024, 1, stream=stream)
    follow = lambda index: cuda.launch("follow_address", a, table, index, stream=stream)
    upload = lambda *words, to=table: cuda.cuMemcpyHtoDAsync(
        to, pack(f"{len(words)}Q", *words), 8 * len(words), stream
    )
    capture = lambda call: instantiate_graph(capture_graph(stream, call))
    cuda.cuCtxSynchronize()
"""
HASH_BUFFERS = "cuda.cuCtxSynchronize() or (seen, read_hosts(), contents(a, 1024))"
LONG_INTERVAL = {"CONCORDIA_INTERVAL": "1h"}
WORK = {
    "parameters": "mix(a, history + 8192), mix(output, a), mix(small, output), mix(a, small)",
    "table": "follow(0), follow(1), follow(2), follow(0)",
}


@pytest.mark.parametrize(("seed", "has_hmm", "interval"), [(0, "0", "3ms"), (1, "1", "1h")])
@pytest.mark.parametrize(
    ("work", "in_graph"), [("parameters", True), ("table", False), ("table", True)]
)
def test_the_result_is_the_same_across_random_faults(
    start_pair, work, in_graph, seed, has_hmm, interval
):
    pair = start_pair(FAKE_SEED=str(seed), FAKE_HMM=has_hmm, CONCORDIA_INTERVAL=interval)
    generator = random.Random(f"{work} {in_graph} {seed}")
    faults = {
        step: generator.choice(["stream", "other"]) for step in generator.sample(range(16), 6)
    }
    pair.assert_same_result(f"""
        run = lambda: ({WORK[work]})
        executable = capture(run)
        for step in range(16):
            ctypes.memset(history + 8192, step, 100)
            if step % 3 == 0:
                upload(history + 8192 + 4 * step, hosts[1 + step % 2])
                upload(small + 4 * step, to=table + 16)
            cuda.cuGraphLaunch(executable, stream) if {in_graph} else run()
            if step in {faults}:  # on the other stream, this interrupts the work anywhere
                fault(0, 0, globals()[{faults}[step]])
            cuda.cuCtxSynchronize(); seen.append(read_hosts())
        {HASH_BUFFERS}
    """)
    pair.assert_recovered(6)
    assert not [each for each in pair.protected.events("gap") if "pinned" in each["reason"]]


def test_launches_of_a_graph_on_two_streams_stay_ordered(start_pair):
    pair = start_pair(**LONG_INTERVAL)
    pair.assert_same_result(f"""
        executable = capture(lambda: (mix(a, small), mix(small, a)))
        for step in range(12):
            cuda.cuGraphLaunch(executable, [stream, other][step % 2])
        cuda.cuCtxSynchronize(); fault(a, 4096); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


@pytest.mark.parametrize("has_hmm", ["0", "1"])
@pytest.mark.parametrize(
    ("work", "reason"),
    [
        ("mix(small, a), cuda.cuMemcpyHtoDAsync(a, small, 64, stream)", "has no snapshot"),
        ("mix(small, a), cuda.cuEventRecordWithFlags(event, stream, 1)", "has no snapshot"),
        ("follow(1)", "has no snapshot"),
        ("cuda.launch('nondeterministic', output, 8, stream=stream)", "already seen"),
    ],
)
def test_a_graph_that_cannot_be_replayed_is_refused(start_program, work, reason, has_hmm):
    settings = {"CONCORDIA_LOG_BUDGET": "256MiB", "FAKE_HMM": has_hmm}
    program = start_program(**LONG_INTERVAL, **settings)
    program.execute(SETUP)
    source = f"""
        event, pool = cuda.new("cuEventCreate", 0), cuda.new("cuMemHostAlloc", 8 << 20, 2)
        upload(small, pool); cuda.cuGraphLaunch(capture(lambda: ({work})), stream)
        cuda.cuCtxSynchronize(); read_hosts()
    """
    if has_hmm == "1" and reason == "has no snapshot":  # a checkpoint closes this gap at once
        before = program(source)
        wait_until(lambda: [each for each in program.events("gap") if reason in each["reason"]])
    else:
        with stop_process(program.status.engine_pid):  # or a checkpoint may precede the fault
            before = program(source)
            program.execute("fault()")
        assert program("cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
        assert reason in program.wait_for("refused")["reason"]
    assert program("read_hosts()") == before


def test_a_table_that_the_gpu_has_changed_is_refused_until_a_checkpoint(start_pair):
    change_table = """
        source = buffer(2); cuda.cuCtxSynchronize(); upload(output, to=source); upload(history)
        cuda.cuMemcpyDtoDAsync(table, source, 8, stream); follow(0); cuda.cuCtxSynchronize()
    """
    pair = start_pair(**LONG_INTERVAL, FAKE_HMM="1")
    pair.assert_same_result(change_table)
    pair.protected.checkpoint()
    pair.assert_same_result(f"follow(0); fault(table, 8, stream); {HASH_BUFFERS}")
    pair.assert_recovered(1)
    pair.assert_same_result(change_table)
    assert pair.protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "upload the table" in pair.protected.wait_for("refused")["reason"]


def test_memory_that_is_no_longer_a_table_takes_no_snapshots(start_pair):
    program = start_pair(**LONG_INTERVAL).protected
    overwrite = "cuda.launch('fill', table, 8, 9, stream=stream); cuda.cuCtxSynchronize()"
    program.execute(f"upload(history); {overwrite}")
    for _ in range(2):
        program.checkpoint()
        program.execute(overwrite)
    program.execute(f"upload(history, 1 << 60); {overwrite}")
    assert program.status.snapshot_bytes == 2 * 2 * (2 << 20)  # of the first two launches


@pytest.mark.parametrize("interval", ["3ms", "1h"])
def test_large_pageable_copies_are_replayed_exactly(start_pair, interval):
    pair = start_pair(CONCORDIA_INTERVAL=interval)
    pair.assert_same_result("""
        import random
        size = (9 << 20) + 7; device = buffer(3 << 20); generator = random.Random(0)
        downloaded = ctypes.create_string_buffer(size); cuda.cuCtxSynchronize()
        for step in range(9):
            cuda.cuMemcpyHtoDAsync(device + step, generator.randbytes(size), size, stream)
            if step % 3 == 2: fault(device, size, stream)
            cuda.cuCtxSynchronize(); cuda.cuMemcpyDtoH(downloaded, device, size)
            seen.append(digest(downloaded.raw))
        seen
    """)
    pair.assert_recovered(3)


def count_unforked_bytes(pid):
    """The total size of the process's private mappings that have MADV_DONTFORK."""
    pattern = r"^Size: +(\d+) kB.*?^VmFlags:([^\n]*)"
    mappings = re.findall(pattern, Path(f"/proc/{pid}/smaps").read_text(), re.M | re.S)
    return sum(int(size) << 10 for size, flags in mappings if "dc" in flags and "sh" not in flags)


def test_a_fork_does_not_share_snapshot_segments(start_pair):
    pair = start_pair(**LONG_INTERVAL)
    pair.assert_same_result("""
        import os
        size = 20 << 20; device, host = buffer(size // 4), cuda.new("cuMemHostAlloc", size, 0)
    """)
    pair.protected.checkpoint()
    pid = pair.protected.status.pid
    previous_bytes = count_unforked_bytes(pid)
    pair.assert_same_result("cuda.cuMemcpyDtoHAsync(host, device, size, stream)")
    assert count_unforked_bytes(pid) - previous_bytes >= 20 << 20
    pair.assert_same_result("""
        _, exit_status = os.waitpid(os.fork() or ctypes.CDLL(None).exit(0), 0)
        cuda.cuMemcpyHtoDAsync(device + 4, host, size - 4, stream); fault(device, size, stream)
        cuda.cuCtxSynchronize(); exit_status, contents(device, size // 4)
    """)
    pair.assert_recovered(1)
