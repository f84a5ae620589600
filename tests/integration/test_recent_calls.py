"""Driver calls of CUDA 12.9 to 13.5, and FABRIC memory, on the fake driver."""

import pytest

from tests.support.console_sources import NO_CHECKPOINTS

INVALID_VALUE, NOT_PERMITTED = 1, 800
SOURCE_ACCESS_ORDERS = {"stream": 1, "during_call": 2, "any": 3}

SETUP = "from tests.programs.recent_calls import *"
START = "cuda.start(); a, b = buffer(1024), buffer(1024, 5); stream = cuda.new('cuStreamCreate', 0)"


@pytest.fixture
def start_pair(program_pair):
    def start_pair(per_thread=False, **environment):
        pair = program_pair(**NO_CHECKPOINTS, **environment)
        pair.assert_same_result(SETUP)
        pair.assert_same_result(f"cuda.__init__(per_thread={per_thread}); {START}")
        return pair

    return start_pair


@pytest.mark.parametrize("unloads", ["0", "1"])
def test_log_callbacks_keep_protection_and_return_to_their_own_instance(start_program, unloads):
    program = start_program(CONCORDIA_UNLOAD_DRIVERS=unloads, CONCORDIA_STANDBY="0")
    program.execute(SETUP)
    program.execute(f"handles = [register_log_callback()]; {START}")
    for count in (1, 2):
        program.execute("handles.append(register_log_callback()); fault(); cuda.cuCtxSynchronize()")
        program.wait_for("recovered", count)
    program.execute("cuda.cuLogsRegisterCallback(log_callback, None, None); time.sleep(0.2)")
    unregister = "[cuda.status('cuLogsUnregisterCallback', handle) for handle in handles]"
    assert program(unregister) == [0] * 3
    assert program(unregister) == [INVALID_VALUE] * 3
    assert program("cuda.cuLogsRegisterCallback(None, None, None)") == {"error": INVALID_VALUE}
    assert program.status.state == "protected"


def test_a_function_that_the_driver_lacks_is_not_found_through_the_shim(start_pair):
    pair = start_pair()
    lookups = """
        [hasattr(library, "cuGraphGetId") for library in (cuda.library, ctypes.CDLL(None))] + [
            cuda.address("cuGraphGetId", 13050)]
    """
    assert pair.protected(lookups) == pair.baseline(lookups) == [False, False, None]


@pytest.mark.parametrize("per_thread", [False, True])
def test_a_host_function_with_a_sync_mode_runs_once_across_a_fault(start_pair, per_thread):
    pair = start_pair(per_thread)
    pair.assert_same_result("""
        calls = []
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(calls.append)
        launch = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_uint)(
            cuda.address("cuLaunchHostFunc", 13050))
        results = [launch(stream, function, 1, 1), launch(stream, function, 9, 77)]
        fault(a, SIZE, stream)
        results.append(launch(stream, function, 2, 0))
        cuda.cuCtxSynchronize()
    """)
    assert pair.protected("results, calls") == [[0, INVALID_VALUE, 0], [1, 2]]
    pair.assert_recovered(1)


@pytest.mark.parametrize("order", SOURCE_ACCESS_ORDERS)
@pytest.mark.parametrize("kind", ["pinned", "pageable"])
def test_copies_with_attributes_are_replayed(start_pair, kind, order):
    pair = start_pair()
    pair.assert_same_result(f"""
        source, result = allocate_host({kind!r}, 1), allocate_host({kind!r})
        cuda.launch("mix", a, b, 1024, 3, stream=stream)
        copy_async(stream, a, source, {SOURCE_ACCESS_ORDERS[order]})
        if {order != "during_call"}:
            cuda.cuStreamSynchronize(stream)
        ctypes.memset(source, 0xEE, SIZE)
        copy_async(stream, b, a); cuda.launch("mix", b, a, 1024, 7, stream=stream)
        copy_async(stream, result, b)
        cuda.cuStreamSynchronize(stream)
        fault(a, SIZE, stream)
        contents(a, 1024), contents(b, 1024), digest(ctypes.string_at(result, SIZE))
    """)
    pair.assert_recovered(1)


@pytest.mark.parametrize("kind", ["pinned", "pageable"])
def test_a_stream_ordered_source_is_journaled_after_earlier_work_writes_it(start_pair, kind):
    pair = start_pair()
    pair.assert_same_result(f"""
        host = allocate_host({kind!r})
        write = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda _: (time.sleep(0.1), ctypes.memset(host, 7, SIZE)))
        cuda.cuLaunchHostFunc(stream, write, None); copy_async(stream, a, host)
        cuda.cuStreamSynchronize(stream); ctypes.memset(host, 0xEE, SIZE)
        fault(a, SIZE, stream); contents(a, 1024)
    """)
    pair.assert_recovered(1)


def test_3d_copies_with_attributes_are_replayed(start_pair):
    pair = start_pair()
    pair.assert_same_result("""
        def copy_3d(destination, source):  # each is an address, a row length and a layer height
            operands = pack("i4x3Q8x", 1, *source) + pack("i4x3Q8x", 1, *destination)
            cuda.cuMemcpy3DWithAttributesAsync(operands + pack("3Q2i", 24, 3, 4, 1, 0), 0, stream)
        result = allocate_host("pageable")
        copy_3d((a, 64, 5), (allocate_host("pinned", 1), 0, 0))
        copy_3d((b + 8, 0, 7), (a, 64, 5))
        copy_3d((result, 32, 0), (b + 8, 0, 7))
        cuda.cuStreamSynchronize(stream); fault(b, SIZE, stream)
        contents(a, 1024), contents(b, 1024), digest(ctypes.string_at(result, SIZE))
    """)
    pair.assert_recovered(1)


def test_fabric_memory_is_protected_until_it_is_exported(start_program):
    program = start_program(FAKE_IMEX="1", **NO_CHECKPOINTS)
    program.execute(SETUP)
    expected = program(f"""
        {START}; cuda.cuMemFree(cuda.new("cuMemAlloc", 2 << 20))  # not reusable as FABRIC memory
        handle = create_fabric_memory()
        address = cuda.new("cuMemAddressReserve", 2 << 20, 0, 0, 0)
        cuda.cuMemMap(address, 2 << 20, 0, handle, 0)
        cuda.cuMemSetAccess(address, 2 << 20, pack("3i", 1, 0, 3), 1)
        cuda.launch("fill", address, 1024, 9); contents(address, 1024)
    """)
    export = """
        exported = ctypes.create_string_buffer(64)
        cuda.cuMemExportToShareableHandle(exported, handle, FABRIC, 0); exported.value.decode()
    """
    program.checkpoint()
    assert program("fault(address, SIZE); contents(address, 1024)") == expected
    program.operate("suspend")
    program.operate("resume")  # onto fresh memory, which keeps its handle types
    assert program("contents(address, 1024)") == expected
    assert not program.events("unprotected")
    assert program(export) == "fabric"
    assert "cuMemExportToShareableHandle" in program.wait_for("unprotected")["reason"]


def test_fabric_memory_without_an_imex_channel_gets_the_drivers_error(start_pair):
    pair = start_pair()
    for program in (pair.baseline, pair.protected):
        assert program("create_fabric_memory()") == {"error": NOT_PERMITTED}
    pair.assert_same_result("fault(a, SIZE); contents(a, 1024)")
    pair.assert_recovered(1)
