"""A program that cannot be protected still works, and the reason is reported."""

from itertools import pairwise

import pytest

from tests.conftest import wait_until
from tests.programs.script import IMAGE
from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

SETUP = "cuda.start(); a = buffer(1000)"


def test_a_call_that_cannot_be_replayed_works_and_is_named(start_program):
    baseline, protected = start_program(protected=False), start_program()
    work = f"""
        {SETUP}; managed = cuda.new("cuMemAllocManaged", 4000, 1)
        cuda.launch("fill", managed, 1000, 9); cuda.launch("mix", a, managed, 1000, 1)
        b = buffer(1 << 20); cuda.cuMemFree(b); contents(a, 1000)
    """
    assert protected(work) == baseline(work)
    assert "cuMemAllocManaged" in protected.wait_for("unprotected")["reason"]
    assert protected.status.state == "unprotected"
    wait_until(lambda: protected.status.log_bytes == 0)
    assert protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert protected.stderr.count("running unprotected") == 1


def test_handles_still_work_when_protection_ends_after_a_recovery(start_program):
    protected = start_program()
    protected.execute(
        f"{SETUP}; old = cuda.new('cuStreamCreate', 0); fault(); cuda.cuCtxSynchronize()"
    )
    protected.wait_for("recovered")
    assert protected("""
        cuda.new("cuMemAllocManaged", 64, 1)
        streams = [old] + [cuda.new("cuStreamCreate", 0) for _ in range(50)]
        for stream in streams:
            cuda.launch("fill", a, 1, 7, stream=stream); cuda.cuStreamDestroy(stream)
        len(set(streams)), cuda.read(a, 4).hex()
    """) == [51, "07000000"]


def test_exclusive_mode_ends_protection(start_program):
    baseline, protected = start_program(protected=False), start_program(FAKE_COMPUTE_MODE="3")
    work = "cuda.start(); a = buffer(10 << 20); contents(a, 1000)"
    assert protected(work) == baseline(work)
    assert "exclusive mode" in protected.wait_for("unprotected")["reason"]
    work = "cuda.launch('mix', a, a, 1000, 1); contents(a, 1000)"
    assert protected(work) == baseline(work)


SET_FILE_SIZE_LIMIT = """
    import resource, signal
    from tests.programs.script import IMAGE
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # as in a C program; Python ignores it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""


@pytest.mark.parametrize("file_size", [None, 4 << 20, 8 << 20])
def test_a_module_larger_than_the_file_size_limit_loads(start_program, tmp_path, file_size):
    program = start_program()
    program.execute(SET_FILE_SIZE_LIMIT.format(4 << 20))
    program.execute(SETUP)
    if file_size:
        path = tmp_path / "module.ptx"
        path.write_bytes(IMAGE.ljust(file_size))
        program.execute(f"cuda.module = cuda.new('cuModuleLoad', {bytes(path)!r})")
    else:
        program.execute("cuda.module = cuda.new('cuModuleLoadData', IMAGE.ljust(8 << 20))")
    assert program("cuda.launch('count', a); cuda.read(a, 1)[0]") == 101
    assert "a module is larger than the file size" in program.wait_for("unprotected")["reason"]


def test_a_driver_larger_than_the_file_size_limit_ends_protection(start_program):
    program = start_program()
    program.execute(SET_FILE_SIZE_LIMIT.format(8192))
    assert program(f"{SETUP}; cuda.read(a, 1)[0]") == 1
    assert "libcuda is larger than the file size" in program.wait_for("unprotected")["reason"]


def test_a_recovery_under_a_lowered_file_size_limit_returns_the_original_error(start_program):
    program = start_program(CONCORDIA_STANDBY="false")
    program.execute(SETUP)
    program.execute(SET_FILE_SIZE_LIMIT.format(8192))
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "no new driver instance" in program.wait_for("refused")["reason"]


def test_a_broken_installation_does_not_stall_the_program(start_program, tmp_path):
    (tmp_path / "cffi.py").write_text("raise ImportError('cffi is broken')")
    program = start_program(PYTHONPATH=str(tmp_path))
    program.execute("cuda.start(); contents(buffer(8), 8)")
    assert program.wait_for("unprotected")["reason"] == "cffi is broken"


def test_a_missing_device_is_reported_once(start_program):
    protected = start_program(CUDA_VISIBLE_DEVICES="")
    assert protected("cuda.cuInit(0)") == protected("cuda.cuInit(0)") == {"error": 100}
    assert protected.finish() == 0
    assert protected.stderr.count("no GPU") == 1


def test_a_kernel_that_uses_pinned_memory_is_never_run_on_it_twice(start_program):
    protected = start_program(**NO_CHECKPOINTS)
    before = protected(f"""
        {SETUP}; host = cuda.new("cuMemHostAlloc", 4 << 20, 2)
        cuda.launch("mix", host, a, 1000, 1); cuda.cuCtxSynchronize()
        digest(ctypes.string_at(host, 4000))
    """)
    assert protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "pinned" in protected.wait_for("refused")["reason"]
    assert protected("digest(ctypes.string_at(host, 4000))") == before


def test_a_parameter_that_only_looks_like_a_pinned_address(start_program):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(
        f"{SETUP}; cuda.launch('mix', a, a, 1000, cuda.new('cuMemHostAlloc', 4 << 20, 2))"
    )
    before = protected("contents(a, 1000)")
    assert protected("fault(a, 4000); contents(a, 1000)") == before


CAPTURE = """
    stream, graph = cuda.new("cuStreamCreate", 0), ctypes.c_void_p()
    cuda.cuStreamBeginCapture(stream, 1); {}; cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
    cuda.cuGraphLaunch(executable := cuda.new("cuGraphInstantiateWithFlags", graph, 0), stream)
"""


@pytest.mark.parametrize("size", [4096, 1 << 20])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_fault_that_overwrote_a_pinned_buffer_is_refused(start_program, size, in_graph):
    program = start_program()
    program.execute(f"{SETUP}; host = cuda.new('cuMemHostAlloc', {size}, 0); stream = 0")
    program.checkpoint()
    launch = f"fault(host, {size}, stream)"
    program(CAPTURE.format(launch) if in_graph else launch)
    assert program("cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert program(f"ctypes.string_at(host, {size}).count(0xDB)") == size
    assert not program.events("recovered")


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_stale_pinned_address_in_a_launch_that_the_fault_did_not_interrupt(
    program_pair, in_graph
):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"{SETUP}; host = cuda.new('cuMemHostAlloc', 1 << 20, 0)")
    launch = "cuda.launch('mix', a, a, 0, host, stream=stream)"
    pair.assert_same_result(CAPTURE.format(launch))
    launch = "cuda.cuGraphLaunch(executable, stream)" if in_graph else launch
    fault = "cuda.launch('sleep', 300_000, stream=stream); fault(a, 4000, stream)"
    pair.assert_same_result(f"{fault}; {launch}; cuda.cuCtxSynchronize(); contents(a, 1000)")
    pair.assert_recovered(1)


def test_an_overrun_of_a_pinned_buffer_does_not_reach_the_next(start_program):
    program = start_program()
    program.execute("""
        cuda.start(); size = 2 << 20
        first, second = (cuda.new("cuMemHostAlloc", size, 0) for _ in range(2))
    """)
    assert (
        program("cuda.launch('fill', first + size, 1, 7); cuda.cuCtxSynchronize()")
        == ILLEGAL_ADDRESS
    )
    assert program("ctypes.string_at(second, 4).hex()") == "00000000"


@pytest.mark.parametrize("flags", [0, 0x40], ids=["high_address", "MAP_32BIT"])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_kernel_that_uses_pageable_memory_is_never_run_on_it_twice(
    start_program, in_graph, flags
):
    program = start_program(FAKE_HMM="1", **NO_CHECKPOINTS)
    program.execute(
        f"{SETUP}; import mmap; pages = mmap.mmap(-1, 4000, mmap.MAP_PRIVATE | {flags})"
    )
    program.execute("host = (ctypes.c_char * 4000).from_buffer(pages); stream = 0")
    launch = "cuda.launch('mix', ctypes.addressof(host), a, 1000, 1, stream=stream)"
    program.execute(CAPTURE.format(launch) if in_graph else launch)
    expected = program("cuda.cuCtxSynchronize(); host.raw.hex()")
    assert expected != bytes(4000).hex()
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "pageable" in program.wait_for("refused")["reason"]
    assert program("host.raw.hex()") == expected


def test_values_that_are_not_pointers_to_pageable_memory_do_not_prevent_a_recovery(program_pair):
    pair = program_pair(FAKE_HMM="1", **NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}
        import mmap
        pages = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | 0x40)  # MAP_32BIT
        unmapped_address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        pages.close()
        cuda.launch("mix", a, a, 0, unmapped_address)
        for value in 0x5000, 1 << 47, 2**64 - 1:
            cuda.launch("mix", a, a, 1000, value)
        fault(a, 4000); contents(a, 1000)
    """)
    pair.assert_recovered(1)


def test_freed_memory_is_immediately_reusable(start_program):
    protected = start_program(FAKE_MEMORY=str(2 << 30))
    protected.execute(SETUP)
    for _ in range(3):
        protected.execute("cuda.cuMemFree(cuda.new('cuMemAlloc', 1500 << 20))")
    assert protected("cuda.new('cuMemAlloc', 8 << 30)") == {"error": 2}
    assert protected.status.state != "unprotected"


def test_each_allocation_has_its_own_range(start_program):
    assert start_program()("""
        cuda.start(); sizes = [1, 512, 513, 4000, 4000, 1 << 20, (1 << 20) + 1, 5 << 20]
        def get_range(address):
            base, size = ctypes.c_uint64(), ctypes.c_size_t()
            cuda.cuMemGetAddressRange(ctypes.byref(base), ctypes.byref(size), address)
            return base.value, size.value
        allocations = [(cuda.new("cuMemAlloc", size), size) for size in sizes]
        [get_range(base + size - 1) for base, size in allocations] == allocations
    """)


@pytest.mark.parametrize(("size", "count"), [(600_000, 400), (700_000, 350), (33_000, 7500)])
def test_small_allocations_that_fit_without_the_shim_fit_with_it(start_program, size, count):
    source = f"""
        cuda.start(); address = ctypes.c_uint64()
        [cuda.status('cuMemAlloc', ctypes.byref(address), {size}) for _ in range({count})].count(0)
    """
    for protected in False, True:
        assert start_program(protected=protected, FAKE_MEMORY=str(256 << 20))(source) == count


def test_allocations_of_random_sizes_are_aligned_disjoint_and_dense(start_program):
    program = start_program(**NO_CHECKPOINTS)
    program.execute("""
        import random
        cuda.start(); generator, sizes = random.Random(0), {}
        for _ in range(3000):
            size = generator.randint(1, 1 << generator.randint(1, 20))
            sizes[cuda.new("cuMemAlloc", size)] = size
            if generator.random() < 0.5:
                cuda.cuMemFree(address := generator.choice(list(sizes))); del sizes[address]
    """)
    allocations = program("sorted(sizes.items())")
    assert all(address % 512 == 0 for address, _ in allocations)
    assert all(start + size <= end for (start, size), (end, _) in pairwise(allocations))
    assert allocations[-1][0] - allocations[0][0] < 1.25 * sum(size for _, size in allocations)


def test_a_context_that_is_destroyed_prints_nothing_and_can_be_recreated(start_program):
    protected = start_program()
    protected.execute(f"{SETUP}; cuda.cuDevicePrimaryCtxRelease(0)")
    wait_until(lambda: protected.status.state == "unprotected")
    assert protected.stderr == ""
    protected.execute(
        "cuda = Cuda().start(); b = cuda.new('cuMemAlloc', 4); cuda.launch('fill', b, 1, 3)"
    )
    assert protected("cuda.read(b, 4).hex()") == "03000000"
    assert "created another" in protected.wait_for("unprotected")["reason"]


def test_a_forked_child_does_not_disturb_its_parent(start_program):
    protected = start_program()
    before = protected(f"{SETUP}; contents(a, 1000)")
    protected.execute("""
        import os
        if not (child := os.fork()):
            ctypes.CDLL(None).exit(0)
        os.waitpid(child, 0)
    """)
    protected.checkpoint()
    assert protected("fault(a, 4000); contents(a, 1000)") == before


def test_other_symbols_are_found_as_without_the_shim(start_program):
    baseline, protected = start_program(protected=False), start_program()
    work = """
        libc = ctypes.CDLL(None); libc.dlsym.restype = ctypes.c_void_p
        after_caller = libc.dlsym(ctypes.c_void_p(-1), b"getpid")
        after_caller == ctypes.cast(libc.getpid, ctypes.c_void_p).value, hasattr(libc, "cuserid")
    """
    assert protected(work) == baseline(work) == [True, True]
