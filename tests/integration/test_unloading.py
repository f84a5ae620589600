"""Unloading dead driver instances, and their copies of NCCL."""

import subprocess

import psutil
import pytest

from interpose.build import SOURCES
from tests.conftest import ROOT, wait_until
from tests.fakes import fake_driver
from tests.support.node_jobs import WAIT_FOR_STANDBY

LEAKED_BYTES = 16 << 20
FAULT = "fault(); cuda.cuCtxSynchronize()"


@pytest.fixture
def start_recovered(start_program):
    """Starts a program, and recovers it once: its first instance is never unloaded."""

    def start(**environment):
        program = start_program(FAKE_LEAKED_BYTES=str(LEAKED_BYTES), **environment)
        program.execute(f"import os, threading; cuda.start(); a = buffer(64); {FAULT}")
        return program

    return start


def count_mappings(process, name, permission):
    mappings = process.memory_maps(grouped=False)
    return sum(name in each.path and permission in each.perms for each in mappings)


def wait_for_clones(program, count):
    """Returns the process once it has `count` clones, and its standby is open."""
    program.execute(WAIT_FOR_STANDBY)
    process = psutil.Process(program.status.pid)
    wait_until(lambda: count_mappings(process, "libcuda-standby", "x") == count)
    return process


def get_usage(process):
    memory = process.memory_info()
    return process.num_threads(), process.num_fds(), memory.rss, memory.vms


def wait_for_usage(measure_usage, initial_usage):
    """The C library may add arenas and keep thread stacks, which take addresses."""
    limits = list(map(int.__add__, initial_usage, (0, 0, LEAKED_BYTES, 4 << 30)))
    wait_until(lambda: all(map(int.__le__, measure_usage(), limits)))


@pytest.mark.parametrize(("standby", "clone_count"), [("true", 2), ("false", 1)])
def test_recoveries_leak_no_thread_descriptor_or_memory(start_recovered, standby, clone_count):
    program = start_recovered(CONCORDIA_STANDBY=standby, CONCORDIA_INTERVAL="1h")
    expected = program("contents(a, 64)")

    def measure_usage():
        process = wait_for_clones(program, clone_count)
        # The standby imports the program's chunk later, which takes a descriptor.
        wait_until(lambda: count_mappings(process, "fake_driver-memory", "s") == clone_count)
        return get_usage(process)

    initial_usage = measure_usage()
    program.execute(f"for _ in range(12): {FAULT}")
    wait_for_usage(measure_usage, initial_usage)
    assert program("contents(a, 64)") == expected
    program.wait_for("recovered", 13)
    assert program.finish() == 0


def test_recoveries_leak_no_addresses_of_a_memory_pool(start_recovered):
    program = start_recovered()
    program.execute(f"""
        from struct import pack
        pool = cuda.new("cuMemPoolCreate", pack("4i72x", 1, 0, 1, 0))
        for _ in range(3): {FAULT}
    """)
    process = wait_for_clones(program, 2)
    wait_until(lambda: count_mappings(process, "fake-pool", "s") == 1)


def test_names_callbacks_and_thread_values_outlive_their_instance(start_recovered):
    program = start_recovered()
    program.execute(f"""
        cuda.cuGetErrorName(700, ctypes.byref(name := ctypes.c_char_p()))
        from tests.programs.recent_calls import *
        handle, event = register_log_callback(), threading.Event()
        def synchronize_and_wait():
            cuda.cuCtxSetCurrent(context); cuda.cuCtxSynchronize(); event.set(); barrier.wait()
        context, barrier = cuda.new("cuCtxGetCurrent"), threading.Barrier(2)
        (thread := threading.Thread(target=synchronize_and_wait)).start(); event.wait()
        {FAULT}
    """)
    wait_for_clones(program, 2)
    program.execute("cuda.cuLogsUnregisterCallback(handle)")
    program.execute("barrier.wait(); thread.join(); os.fork() or ctypes.CDLL(None).exit(0)")
    assert program("os.wait()[1], name.value.decode()") == [
        0,
        "CUDA_ERROR_ILLEGAL_ADDRESS",
    ]
    assert program.finish() == 0


@pytest.mark.parametrize(
    ("reference", "reason"),
    [("read", "does not stop"), ("signal", "signal"), ("fork", "fork"), ("stack", "stack")],
)
def test_an_instance_that_may_still_run_stays_loaded(start_recovered, reference, reason):
    program = start_recovered(FAKE_REFERENCE=reference)
    program.execute(FAULT)
    assert reason in program.wait_for("not_unloaded")["reason"]
    wait_for_clones(program, 3)
    program.wait_for("recovered", 2)
    assert program.finish() == 0


def test_an_instance_that_returned_node_parameters_stays_loaded(start_recovered):
    program = start_recovered()
    program.execute(f"""
        from tests.programs.graphs import *
        stream, node = cuda.new("cuStreamCreate", 1), ctypes.c_void_p()
        graph = capture_graph(stream, lambda: cuda.launch("fill", a, 64, 7, stream=stream))
        cuda.cuGraphGetNodes(graph, ctypes.byref(node), ctypes.byref(ctypes.c_size_t(1)))
        cuda.cuGraphKernelNodeGetParams(node, parameters := (ctypes.c_uint64 * 9)())
        for _ in range(2): {FAULT}
    """)
    assert "pointers" in program.wait_for("not_unloaded")["reason"]
    wait_for_clones(program, 3)
    read_word = "ctypes.c_uint64.from_address({}).value".format
    assert program(f"{read_word(read_word('parameters[5]'))} == a")


def test_an_instance_that_holds_the_programs_reservation_stays_loaded(start_recovered):
    program = start_recovered()
    program.execute(f'cuda.new("cuMemAddressReserve", 2 << 20, 0, 1 << 41, 0); {FAULT}')
    assert "pointers" in program.wait_for("not_unloaded")["reason"]


@pytest.fixture
def start_leaking_job(start_job):
    def start(**environment):
        path = ":".join(map(str, [fake_driver.build(), *fake_driver.build_leaking_nccl()]))
        job = start_job(LD_LIBRARY_PATH=path, FAKE_LEAKED_BYTES=str(LEAKED_BYTES), **environment)
        job.join().checkpoint()
        return job

    return start


def recover_job(job, count):
    job.execute_on_all_ranks(f"steps(2); rank == {count % 2} and fault(x, 99); steps(2); state()")
    job.assert_recovered(count)
    job.execute_on_all_ranks(WAIT_FOR_STANDBY)


def test_a_ranks_recoveries_leak_no_thread_descriptor_or_memory(start_leaking_job):
    job = start_leaking_job(CONCORDIA_INTERVAL="1h")
    process = psutil.Process(job.pids[0])

    def measure_usage():
        wait_until(lambda: count_mappings(process, "libnccl-standby", "x") == 2)
        return get_usage(process)

    recover_job(job, 1)
    initial_usage = measure_usage()
    for count in range(2, 8):
        recover_job(job, count)
    wait_for_usage(measure_usage, initial_usage)
    assert not job.events("not_unloaded")
    assert job.finish() == [0]


def test_an_nccl_whose_thread_does_not_stop_stays_loaded(start_leaking_job):
    job = start_leaking_job(FAKE_NCCL_BLOCKED_THREAD="1")
    for count in 1, 2:
        recover_job(job, count)
    assert "does not stop" in wait_until(lambda: job.events("not_unloaded"))[0]["reason"]
    job.execute_on_all_ranks("steps(2); state()")
    assert job.finish() == [0]


def test_heap_blocks_do_not_overlap_across_threads(tmp_path):
    sources = ROOT / "tests/programs/clone_heap.c", SOURCES[0] / "clones/heap.c"
    flags = "-D_GNU_SOURCE", "-O2", "-pthread", f"-I{SOURCES[0]}"
    subprocess.run(["cc", *flags, *sources, "-o", tmp_path / "program"], check=True)
    assert subprocess.run([tmp_path / "program"], check=False).returncode == 0
