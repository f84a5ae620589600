"""The fake driver has the behaviour that other tests depend on."""

import ctypes
import itertools
import os
import shutil
import struct
import subprocess
import sys
import threading
from ctypes import byref
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given
from hypothesis import strategies as st

from tests.fakes import fake_driver
from tests.programs.script import NOT_READY, Cuda, CudaError
from tests.support import scripts
from tests.support.toolkit import seeded

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT = 1, 2, 100, 201
OPERATING_SYSTEM, INVALID_HANDLE, ILLEGAL_ADDRESS = 304, 400, 700
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_UNJOINED = 900, 901, 904
GRANULE = 2 << 20
EXPORTABLE = struct.pack("4i16x", 1, 1, 1, 0)
READ_WRITE = struct.pack("3i", 1, 0, 3)


def close_instance_socket():
    """Closes the socket whose name prevents a second instance in this process."""
    expected = f"\0cuda-uvmfd-0-{os.getpid()}".encode()
    get_socket_name = ctypes.CDLL(None).getsockname
    for fd in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        address, size = ctypes.create_string_buffer(128), ctypes.c_int(128)
        if not get_socket_name(fd, address, byref(size)) and address[2 : size.value] == expected:
            os.close(fd)


@pytest.fixture
def load_driver(tmp_path):
    """Loads a fresh instance of the driver."""
    numbers = itertools.count()
    library = fake_driver.build() / fake_driver.NAME
    yield lambda **options: Cuda(shutil.copy(library, tmp_path / f"{next(numbers)}.so"), **options)
    close_instance_socket()


@pytest.fixture
def cuda(load_driver):
    driver = load_driver().start()
    close_instance_socket()
    return driver


def read_words(cuda, address, count=1):
    return list(struct.unpack(f"{count}I", cuda.read(address, 4 * count)))


def block_stream(cuda, stream):
    """Blocks `stream` until the returned word becomes 1."""
    address = cuda.new("cuMemHostAlloc", 4, 0)
    word = ctypes.c_uint32.from_address(address)
    word.value = 0
    cuda.cuStreamWaitValue32(stream, address, 1, 0)
    return word


def map_at(cuda, address, handle):
    cuda.cuMemMap(address, GRANULE, 0, handle, 0)
    cuda.cuMemSetAccess(address, GRANULE, READ_WRITE, 1)


def test_a_second_instance_fails_to_bind_the_socket(load_driver):
    load_driver().cuInit(0)
    assert load_driver().status("cuInit", 0) == OPERATING_SYSTEM


def test_no_visible_device(load_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert load_driver().status("cuInit", 0) == NO_DEVICE


def test_entry_points_are_the_exported_symbols(load_driver):
    def get_export(driver, name):
        return ctypes.cast(driver.library[name], ctypes.c_void_p).value

    legacy, per_thread = load_driver(), load_driver(per_thread=True)
    assert legacy.address("cuMemcpyHtoD") == get_export(legacy, "cuMemcpyHtoD_v2")
    assert per_thread.address("cuMemcpyHtoD") == get_export(per_thread, "cuMemcpyHtoD_v2_ptds")
    assert per_thread.address("cuMemAlloc") == get_export(per_thread, "cuMemAlloc_v2")
    assert legacy.address("cuCtxSynchronize", 12080) == get_export(legacy, "cuCtxSynchronize")
    assert legacy.address("cuCtxSynchronize", 13000) == get_export(legacy, "cuCtxSynchronize_v2")
    assert legacy.address("cuArrayCreate") is None


def test_foreign_and_stale_handles_are_rejected(cuda, load_driver):
    other, stream = load_driver().start(), cuda.new("cuStreamCreate", 0)
    assert other.status("cuStreamQuery", stream) == INVALID_HANDLE
    assert other.status("cuCtxSetCurrent", cuda.context) == INVALID_CONTEXT
    cuda.cuDevicePrimaryCtxReset(0)
    assert cuda.start().status("cuStreamQuery", stream) == INVALID_HANDLE


def test_a_new_thread_has_no_context(cuda):
    results = []
    thread = threading.Thread(target=lambda: results.append(cuda.status("cuCtxSynchronize")))
    thread.start()
    thread.join()
    assert results == [INVALID_CONTEXT]


def test_a_fault_is_late_and_sticky_and_does_not_affect_shared_memory_or_other_instances(
    cuda, load_driver
):
    other, fd = load_driver().start(), ctypes.c_int()
    address = cuda.new("cuMemAddressReserve", 1 << 40, 0, 0x3000_0000_0000, 0)
    other_address = other.new("cuMemAddressReserve", GRANULE, 0, address, 0)
    assert address == 0x3000_0000_0000 != other_address
    handle = cuda.new("cuMemCreate", GRANULE, EXPORTABLE, 0)
    map_at(cuda, address, handle)
    cuda.cuMemExportToShareableHandle(byref(fd), handle, 1, 0)

    word = block_stream(cuda, 0)
    cuda.launch("fill", address, 2, 7)
    cuda.launch("concordia_fault", address + GRANULE)
    cuda.launch("fill", address, 2, 99)
    word.value = 1
    assert cuda.status("cuCtxSynchronize") == ILLEGAL_ADDRESS
    cuda.cuMemUnmap(address, GRANULE)
    cuda.cuMemRelease(handle)
    cuda.cuMemAddressFree(address, 1 << 40)
    cuda.cuDevicePrimaryCtxReset(0)
    with pytest.raises(CudaError, match=str(ILLEGAL_ADDRESS)):
        cuda.start()

    assert other.new("cuMemAddressReserve", GRANULE, 0, address, 0) == address
    map_at(other, address, other.new("cuMemImportFromShareableHandle", fd.value, 1))
    assert read_words(other, address, 2) == [7, 8]


def test_a_kernel_spans_neighbouring_mappings(cuda):
    address = cuda.new("cuMemAddressReserve", 2 * GRANULE, 0, 0, 0)
    for offset in (0, GRANULE):
        map_at(cuda, address + offset, cuda.new("cuMemCreate", GRANULE, EXPORTABLE, 0))
    cuda.launch("fill", address + GRANULE - 4, 2, 5)
    assert read_words(cuda, address + GRANULE - 4, 2) == [5, 6]


def test_memory_is_exhausted_and_reusable_after_a_free(cuda):
    address = cuda.new("cuMemAlloc", 3 << 30)
    assert cuda.status("cuMemAlloc", byref(ctypes.c_uint64()), 2 << 30) == OUT_OF_MEMORY
    cuda.cuMemFree(address)
    cuda.cuMemFree(cuda.new("cuMemAlloc", 2 << 30))


def test_the_legacy_stream_blocks_only_blocking_streams(cuda):
    blocking, non_blocking = cuda.new("cuStreamCreate", 0), cuda.new("cuStreamCreate", 1)
    word = block_stream(cuda, 0)
    for stream in (blocking, non_blocking):
        cuda.launch("sleep", 0, stream=stream)
    cuda.cuStreamSynchronize(non_blocking)
    assert cuda.status("cuStreamQuery", blocking) == NOT_READY
    word.value = 1
    cuda.cuStreamSynchronize(blocking)


def test_pageable_sources_are_read_at_the_call_and_pinned_ones_when_the_copy_runs(cuda):
    address, pageable = cuda.new("cuMemAlloc", 8), ctypes.c_uint32(1)
    pinned = ctypes.c_uint32.from_address(cuda.new("cuMemHostAlloc", 4, 0))
    word = block_stream(cuda, 0)
    cuda.cuMemcpyHtoDAsync(address, byref(pageable), 4, 0)
    cuda.cuMemcpyHtoDAsync(address + 4, byref(pinned), 4, 0)
    pageable.value = pinned.value = 2
    word.value = 1
    assert read_words(cuda, address, 2) == [1, 2]


def test_a_host_function_runs_in_stream_order(cuda):
    results, word = [], block_stream(cuda, 0)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
        lambda data: results.append((data, word.value))
    )
    cuda.cuLaunchHostFunc(0, function, 5)
    word.value = 1
    cuda.cuStreamSynchronize(0)
    assert results == [(5, 1)]


def test_captures_that_synchronise_or_do_not_join_fail(cuda):
    main, side = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
    event, graph = cuda.new("cuEventCreate", 0), ctypes.c_void_p()
    cuda.cuStreamBeginCapture(main, 0)
    assert cuda.status("cuStreamSynchronize", main) == CAPTURE_UNSUPPORTED
    assert cuda.status("cuStreamEndCapture", main, byref(graph)) == CAPTURE_INVALIDATED
    cuda.cuStreamBeginCapture(main, 0)
    cuda.cuEventRecord(event, main)
    cuda.cuStreamWaitEvent(side, event, 0)
    cuda.launch("sleep", 0, stream=side)
    assert cuda.status("cuStreamEndCapture", main, byref(graph)) == CAPTURE_UNJOINED


def test_each_module_has_its_own_globals(cuda):
    address = cuda.new("cuMemAlloc", 4)
    for style in ("params", "extra", "kernel"):
        cuda.launch("count", address, style=style)
    assert read_words(cuda, address) == [101]
    assert read_words(cuda, cuda.new("cuModuleGetGlobal", None, cuda.module, b"counter")) == [102]


def test_large_shared_memory_needs_the_attribute(cuda):
    with pytest.raises(CudaError, match=f"with {INVALID_VALUE}$"):
        cuda.launch("sleep", 0, shared=64 << 10)
    cuda.cuFuncSetAttribute(cuda.function("sleep"), 8, 64 << 10)
    cuda.launch("sleep", 0, shared=64 << 10)


def test_cuda_bindings_can_use_the_fake():
    program = """
from cuda.bindings import driver as d
d.cuInit(0)
d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1])
mix = d.cuModuleGetFunction(d.cuModuleLoadData(b"image")[1], b"mix")[1]
print(d.cuFuncGetParamInfo(mix, 3)[1:], d.cuFuncGetParamInfo(mix, 4)[0].name)
print(d.cuCtxSynchronize()[0].name)
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output == "(24, 8) CUDA_ERROR_INVALID_VALUE\nCUDA_SUCCESS\n"


def test_the_seed_changes_the_outcome_of_a_race():
    race = [["launch", f"s{key % 2}", "mix", [["b", 0], ["b", 0], 1, key]] for key in range(40)]
    start = [["create_stream", "s0", True], ["create_stream", "s1", True], ["alloc", "b", 1]]
    steps = [*start, ["launch", "legacy", "sleep", [20_000]], *race]
    assert len({scripts.run_script(steps, seed).stdout for seed in range(3)}) > 1


@seeded(max_examples=25, suppress_health_check=list(HealthCheck))
@given(scripts.generate_scripts())
def test_a_script_prints_the_same_under_every_seed(steps):
    first, second = (scripts.run_script(steps, seed) for seed in (1, 2))
    assert (first.returncode, first.stderr, "error" in first.stdout) == (0, "", False)
    assert first.stdout == second.stdout


@seeded(max_examples=10, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_a_fault_anywhere_ends_a_script(data):
    result = scripts.run_script(
        data.draw(scripts.generate_scripts().flatmap(scripts.insert_faults))
    )
    assert result.stdout.endswith(f"failed with {ILLEGAL_ADDRESS}\n")
