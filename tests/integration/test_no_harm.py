"""Programs that work without Concordia, and never fault, must work under it."""

import os
import subprocess

import pytest

from tests.conftest import ROOT, RUN, wait_until
from tests.fakes import fake_driver
from tests.support.console_sources import NO_CHECKPOINTS

SETUP = """
    cuda.start(); a = buffer(1000)
    stream, other_stream = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
    unblocked, results = threading.Event(), []
    block = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: results.append(unblocked.wait(30)))
    get_free_mib = lambda: cuda.new("cuMemGetInfo", ctypes.create_string_buffer(8)) >> 20
"""


def test_a_stream_may_wait_for_later_work_on_another(start_program):
    protected = start_program()
    protected.execute(SETUP)
    protected.checkpoint()
    assert protected("""
        cuda.cuLaunchHostFunc(stream, block, None)
        for step in range(3):
            time.sleep(0.2)
            cuda.launch("fill", a, 1, step, stream=other_stream)
            cuda.cuStreamSynchronize(other_stream)
        unblocked.set(); cuda.cuCtxSynchronize(); results
    """) == [True]
    protected.checkpoint()
    assert protected("fault(a, 4); cuda.read(a, 4).hex()") == "02000000"


@pytest.mark.parametrize(
    "call",
    [
        "cuda.cuModuleUnload(module)",
        "cuda.new('cuModuleLoadData', IMAGE)",
        "cuda.cuMemcpy2D(pack('16Q', 0, 0, 2, 0, a, 0, 16, 0, 0, 1, address, 0, 0, 16, 16, 2))",
    ],
)
def test_a_call_that_waits_for_the_gpu_does_not_block_other_threads(start_program, call):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(SETUP)
    assert protected(f"""
        from struct import pack
        from tests.programs.script import IMAGE
        module, host = cuda.new("cuModuleLoadData", IMAGE), ctypes.create_string_buffer(64)
        address = ctypes.addressof(host)
        def unblock():
            time.sleep(0.2); cuda.cuCtxSetCurrent(cuda.context)
            cuda.new("cuEventCreate", 0); unblocked.set()
        cuda.cuLaunchHostFunc(0, block, None); threading.Thread(target=unblock).start()
        {call}; cuda.cuCtxSynchronize(); results
    """) == [True]


@pytest.mark.parametrize(
    "call",
    [
        "get_free_mib()",
        "cuda.cuMemRelease(physical); get_free_mib()",
        "cuda.cuMemcpyDtoDAsync(variable, a, 4, stream)",
    ],
)
def test_a_call_that_is_asynchronous_stays_asynchronous(start_program, call):
    protected = start_program()
    protected.execute(SETUP)
    protected.execute("""
        from struct import pack
        physical = cuda.new("cuMemCreate", 300 << 20, pack("4i16x", 1, 0, 1, 0), 0)
        variable = cuda.new("cuModuleGetGlobal", None, cuda.module, b"counter")
    """)
    protected.checkpoint()
    assert protected(f"""
        cuda.cuLaunchHostFunc(stream, block, None); time.sleep(0.2)
        {call}; unblocked.set(); cuda.cuCtxSynchronize(); results
    """) == [True]


def test_a_free_does_not_break_another_threads_capture(start_program):
    protected = start_program()
    protected.execute(SETUP)
    assert protected("""
        codes = set()
        def free_repeatedly():
            cuda.cuCtxSetCurrent(cuda.context)
            for _ in range(1500):
                codes.add(cuda.status("cuMemFree", cuda.new("cuMemAlloc", 4000)))
        thread = threading.Thread(target=free_repeatedly); thread.start()
        while thread.is_alive():
            graph = ctypes.c_void_p(); cuda.cuStreamBeginCapture(stream, 1)
            codes.add(cuda.status("cuStreamEndCapture", stream, ctypes.byref(graph)))
        list(codes)
    """) == [0]


@pytest.mark.parametrize(
    "end_capture",
    [
        "cuda.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p()))",
        "cuda.cuStreamDestroy(stream)",
    ],
)
def test_memory_freed_during_a_capture_is_released_afterwards(start_program, end_capture):
    protected = start_program()
    protected.execute(SETUP)
    before = protected("get_free_mib()")
    protected.execute(f"""
        address = cuda.new("cuMemAlloc", 300 << 20)
        cuda.cuStreamBeginCapture(stream, 2); cuda.cuMemFree(address); {end_capture}
    """)
    wait_until(lambda: protected("get_free_mib()") > before - 100)
    protected.checkpoint()


def test_a_free_during_a_capture_waits_for_queued_work(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.assert_same_result("""
        host, unused = cuda.new("cuMemHostAlloc", 4000, 0), cuda.new("cuMemAlloc", 4000)
        cuda.cuCtxSynchronize(); cuda.launch("sleep", 300_000, stream=other_stream)
        cuda.cuMemcpyDtoHAsync(host, a, 4000, other_stream)
        cuda.cuStreamBeginCapture(stream, 2); cuda.cuMemFree(unused)
        downloaded = digest(ctypes.string_at(host, 4000))
        cuda.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_void_p())); downloaded
    """)


def test_each_of_two_concurrent_frees_waits_for_queued_work(start_program):
    program = start_program(**NO_CHECKPOINTS, **fake_driver.get_lock_delay_environment())
    program.execute(SETUP)
    query_result = program("""
        first, second = cuda.new("cuMemAlloc", 4000), cuda.new("cuMemAlloc", 4000)
        def free_second():
            cuda.cuCtxSetCurrent(cuda.context); time.sleep(0.1); cuda.cuMemFree(second)
        set_unlock_delay = ctypes.CDLL(None).set_unlock_delay
        cuda.launch("sleep", 2_000_000, stream=other_stream)
        thread = threading.Thread(target=free_second); thread.start()
        set_unlock_delay(300_000); cuda.cuMemFree(first); set_unlock_delay(0)
        result = cuda.status("cuStreamQuery", other_stream); thread.join(); result
    """)
    assert query_result == 0


def test_a_pools_used_bytes_follow_its_own_allocations_through_either_free(start_program):
    program = start_program()
    program.execute("""
        cuda.start(); pool, value = cuda.new("cuDeviceGetDefaultMemPool", 0), ctypes.c_uint64()
        def get_used_bytes():
            cuda.cuMemPoolGetAttribute(pool, 7, ctypes.byref(value))
            return value.value
        first, second = (cuda.new("cuMemAllocAsync", size, 0) for size in (4000, 900))
    """)
    assert program("get_used_bytes()") == 4900
    assert program("cuda.cuMemFree(first); get_used_bytes()") == 900
    assert program("cuda.cuMemFreeAsync(cuda.new('cuMemAlloc', 50), 0); get_used_bytes()") == 900
    assert program("cuda.cuMemFreeAsync(second, 0); get_used_bytes()") == 0
    for call in "cuMemFree(second)", "cuMemFreeAsync(second, 0)":
        assert program(f"cuda.{call}") == {"error": 1}


@pytest.mark.parametrize("flags", [[], ["-fsanitize=address"]])
def test_a_program_that_only_probes_for_cuda(tmp_path, flags):
    probe = tmp_path / "probe"
    subprocess.run(["cc", *flags, ROOT / "tests/programs/dlsym_probe.c", "-o", probe], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())}
    environment["ASAN_OPTIONS"] = "detect_leaks=0"
    assert subprocess.check_output([*RUN, probe], env=environment, text=True) == "0 1\n"
