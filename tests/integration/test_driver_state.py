"""Contexts, captures, attributes and variables keep their state across a recovery."""

import pytest

from tests.support.console_sources import HASH_BUFFERS, NO_CHECKPOINTS, OPEN_GAP, SETUP


def test_every_thread_keeps_its_context(program_pair):
    pair = program_pair()
    pair.assert_same_result("""
        cuda.start(); results = {}
        def run_worker(number):
            cuda.cuCtxPushCurrent(cuda.context)
            stream, address = cuda.new("cuStreamCreate", 0), buffer(1000, number)
            for step in range(200):
                cuda.launch("mix", address, address, 1000, step, stream=stream)
                if step == 50 * number + 20:
                    fault(address, 4000, stream=stream)
                if step % 10 == 0:
                    cuda.cuStreamSynchronize(stream)
            results[number] = contents(address, 1000), cuda.new("cuCtxPopCurrent") == cuda.context
        threads = [threading.Thread(target=run_worker, args=(number,)) for number in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        sorted(results.items())
    """)
    pair.protected.wait_for("recovered")


def test_a_fault_in_the_middle_of_a_capture(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"""
        {SETUP}; cuda.cuCtxSynchronize()
        main, side = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
        event = cuda.new("cuEventCreate", 2)
        cuda.cuStreamBeginCapture(main, 0)
        cuda.launch("mix", a, b, 1000, 1, stream=main)
        cuda.cuEventRecord(event, main)
        fault(b, 4000); time.sleep(0.2)
        cuda.cuStreamWaitEvent(side, event, 0)
        cuda.launch("mix", b, a, 1000, 2, stream=side)
        cuda.cuEventRecord(event, side); cuda.cuStreamWaitEvent(main, event, 0)
        graph = ctypes.c_void_p(); cuda.cuStreamEndCapture(main, ctypes.byref(graph))
        cuda.cuGraphLaunch(cuda.new("cuGraphInstantiateWithFlags", graph, 0), main)
        cuda.cuCtxSynchronize()
        {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


def test_a_shared_memory_limit_that_was_lowered_since(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}
        cuda.cuFuncSetAttribute(cuda.function("mix"), 8, 100_000)
        cuda.launch("mix", a, b, 1000, 1, shared=100_000)
        cuda.cuFuncSetAttribute(cuda.function("mix"), 8, 60_000)
        fault(); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)
    assert pair.protected("cuda.launch('mix', a, b, 1000, 1, shared=100_000)") == {"error": 1}


def test_an_attribute_of_a_kernel_is_set_unless_it_is_unchanged(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}
        library = cuda.new("cuLibraryLoadData", b".version 8.0", None, None, 0, None, None, 0)
        kernel = cuda.new("cuLibraryGetKernel", library, b"mix")
        module = cuda.new("cuLibraryGetModule", library)
        function = cuda.new("cuModuleGetFunction", module, b"mix")
        other = cuda.function
        cuda.function = lambda name, from_library: kernel if from_library else other(name)
        cuda.launch("mix", a, b, 1000, 1, style="kernel")

        def set_limits(*values, device=0):
            value, limits = ctypes.c_int(), []
            for each in values:
                cuda.cuKernelSetAttribute(8, each, kernel, device)
                cuda.cuKernelGetAttribute(ctypes.byref(value), 8, kernel, 0)
                limits.append(value.value)
            return limits

        set_limits(60_000, 60_000, 70_000, 60_000)
    """)
    pair.assert_same_result("cuda.cuFuncSetAttribute(function, 8, 80_000); set_limits(60_000)")
    pair.assert_same_result(
        "fault(); time.sleep(0.2); cuda.cuKernelSetAttribute(8, 60_000, kernel, 0)"
    )
    assert not pair.protected.events("fault"), "the call reached the driver"
    pair.assert_same_result("cuda.cuCtxSynchronize(); set_limits(60_000, 70_000, 70_000)")
    pair.assert_recovered(1)
    assert pair.protected("set_limits(70_000, device=5)") == {"error": 101}


def test_stream_attributes_survive_recoveries(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"""
        {SETUP}; from struct import pack
        source, copy, reset, unset = (cuda.new("cuStreamCreate", 0) for _ in range(4))
        WINDOW, POLICY = 1, 3
        def get_attribute(stream, attribute):
            cuda.cuStreamGetAttribute(stream, attribute, value := ctypes.create_string_buffer(64))
            return value.raw.hex()
        for stream, policy in (source, 1), (source, 4), (reset, 2), (0, 3):
            cuda.cuStreamSetAttribute(stream, POLICY, pack("i60x", policy))
        cuda.cuStreamSetAttribute(source, WINDOW, pack("2Qf2i36x", 0, 4000, 0.5, 2, 1))
        cuda.cuStreamCopyAttributes(copy, source); cuda.cuStreamCopyAttributes(reset, unset)
    """)
    for count in 1, 2:
        pair.assert_same_result("""
            fault(); cuda.cuCtxSynchronize(); streams = source, copy, reset, 0
            [get_attribute(stream, each) for stream in streams for each in (WINDOW, POLICY)]
        """)
        pair.assert_recovered(count)


def test_stream_ids_stay_constant_and_unique_across_recoveries(start_program):
    program = start_program()
    program.execute("""
        cuda.start(); streams, value = [0, 2], ctypes.c_uint64()
        def get_ids():
            return [cuda.cuStreamGetId(each, ctypes.byref(value)) or value.value
                    for each in streams]
    """)
    for _ in range(3):
        program.execute("[cuda.cuStreamDestroy(cuda.new('cuStreamCreate', 0)) for _ in range(3)]")
        expected = program(
            "streams += [cuda.new('cuStreamCreate', 0) for _ in range(5)]; get_ids()"
        )
        assert len(set(expected)) == len(expected)
        assert program("fault(); cuda.cuCtxSynchronize(); get_ids()") == expected


def test_cache_configurations_survive_a_recovery(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"""
        {SETUP}; function, kernel = cuda.function("mix"), cuda.function("fill", from_library=True)
        cuda.cuCtxSetCacheConfig(1); cuda.cuCtxSetSharedMemConfig(2)
        cuda.cuFuncSetCacheConfig(function, 2); cuda.cuKernelSetCacheConfig(kernel, 3, 0)
        fault(); cuda.cuCtxSynchronize()
        (cuda.new("cuCtxGetCacheConfig"), cuda.new("cuCtxGetSharedMemConfig"),
         cuda.new("cuFuncGetAttribute", 9, function),
         cuda.new("cuKernelGetAttribute", 9, kernel, 0))
    """)
    pair.assert_recovered(1)


SETUP_COUNTER = """
    cuda.start(); out = buffer(1)
    image = b".version 8.0\\n.target sm_90\\n.address_size 64\\n.global .u32 counter = 100;\\n"
    cuda.module = cuda.new("cuModuleLoadData", image)
    count = lambda: (cuda.launch("count", out), cuda.read(out, 4).hex())[1]
    count(), count()
"""


@pytest.mark.parametrize("other_count", [0, 4])  # a few are copied, and more are gathered
def test_a_variable_that_only_kernels_touch(program_pair, other_count):
    pair = program_pair()
    idle = "".join(f".global .u32 idle{number};" for number in range(other_count))
    pair.assert_same_result(SETUP_COUNTER.replace(".global", idle + ".global"))
    for fault_count in (1, 2):
        pair.protected.checkpoint()
        pair.assert_same_result("count(); fault(); count()")
        pair.assert_recovered(fault_count)


def test_the_address_of_a_variable_stays_valid(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP_COUNTER)
    pair.assert_same_result(
        "address = cuda.new('cuModuleGetGlobal', None, cuda.module, b'counter')"
    )
    for fault_count in (1, 2):
        pair.assert_same_result(
            "cuda.cuMemcpyHtoD(address, b'abcd', 4);"
            "cuda.launch('mix', address, address, 1, 3); fault()"
        )
        pair.assert_same_result("count(), cuda.read(address, 4).hex()")
        pair.assert_recovered(fault_count)
        pair.protected.checkpoint()
    pair.assert_same_result(
        "address == cuda.new('cuModuleGetGlobal', None, cuda.module, b'counter')"
    )


def test_variables_that_change_in_a_gap_are_saved(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(SETUP_COUNTER)
    pair.protected.checkpoint()
    pair.assert_same_result(OPEN_GAP + "; count(), count()")
    pair.protected.checkpoint()
    pair.assert_same_result("fault(); count()")
    pair.assert_recovered(1)
