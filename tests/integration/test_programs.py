"""What serving engines do beyond launches and copies, each across faults."""

import pytest

from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

SETUP = "cuda.start(); a, b = buffer(1000), buffer(1000, 5)"
HASH_BUFFERS = "contents(a, 1000), contents(b, 1000)"

VMM = """
    from struct import pack
    SIZE = 2 << 20
    create_memory = lambda: cuda.new("cuMemCreate", SIZE, pack("4i16x", 1, 0, 1, 0), 0)
    def map_at(address, handle):
        cuda.cuMemMap(address, SIZE, 0, handle, 0)
        cuda.cuMemSetAccess(address, SIZE, pack("3i", 1, 0, 3), 1)
    base = cuda.new("cuMemAddressReserve", 4 * SIZE, 0, 0, 0)
    first, second = create_memory(), create_memory()
    map_at(base, first); map_at(base + SIZE, second)
    cuda.launch("fill", base, SIZE // 2, 3)
"""


def test_a_pool_that_is_remapped_between_checkpoints(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(SETUP)
    pair.assert_same_result(VMM)
    for count in (1, 2, 3):
        pair.assert_same_result("""
            cuda.launch("mix", base, base + SIZE, 1000, 1); cuda.cuCtxSynchronize()
            cuda.cuMemUnmap(base, 2 * SIZE); first, second = second, first
            map_at(base, first); map_at(base + SIZE, second)
            cuda.launch("mix", base, base + SIZE, 1000, 2)
            fault(base, SIZE); contents(base, SIZE // 2)
        """)
        pair.assert_recovered(count)
        if count == 2:
            pair.protected.checkpoint()


def test_memory_that_is_not_mapped_is_saved_too(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.assert_same_result(VMM + "    cuda.cuCtxSynchronize(); cuda.cuMemUnmap(base, SIZE)")
    pair.assert_same_result("cuda.cuMemRelease(second)")
    pair.protected.checkpoint()
    pair.protected.operate("inject-memory-loss")
    pair.assert_recovered(1)
    pair.assert_same_result("map_at(base + 2 * SIZE, first); contents(base + SIZE, SIZE // 2)")


@pytest.mark.parametrize("interval", ["1h", "2ms"])
def test_stream_ordered_allocation(program_pair, interval):
    pair = program_pair(CONCORDIA_INTERVAL=interval)
    pair.assert_same_result(f"""
        {SETUP}; cuda.cuCtxSynchronize()
        streams = [(cuda.new("cuStreamCreate", 1), total) for total in (a, b)]
        for step in range(200):
            stream, total = streams[step % 2]
            scratch = cuda.new("cuMemAllocAsync", 4000 << step % 3 * 5, stream)
            cuda.launch("fill", scratch, 1000, step, stream=stream)
            cuda.launch("mix", total, scratch, 1000, 1, stream=stream)
            if step == 150:
                fault(scratch, 4000, stream=stream)
            cuda.cuMemFreeAsync(scratch, stream)
        cuda.cuCtxSynchronize(); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


def test_a_graph_that_is_updated_between_launches(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; stream = cuda.new("cuStreamCreate", 0)
        def capture_graph(key):
            cuda.cuStreamBeginCapture(stream, 0)
            cuda.launch("mix", a, b, 1000, key, stream=stream)
            graph = ctypes.c_void_p(); cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
            return graph
        executable = cuda.new("cuGraphInstantiateWithFlags", capture_graph(0), 0)
        for key in range(1, 9):
            cuda.cuGraphLaunch(executable, stream)
            graph = capture_graph(key)
            if key % 3 == 0:
                fault(a, 4000); cuda.cuCtxSynchronize()
            cuda.cuGraphExecUpdate(executable, graph, ctypes.create_string_buffer(64))
            cuda.cuGraphDestroy(graph)
        cuda.cuGraphExecDestroy(executable); fault(); {HASH_BUFFERS}
    """)
    pair.assert_recovered(3)


def test_copies_in_two_dimensions(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; from struct import pack
        def pack_operand(kind, address, x, y, pitch):
            return pack("7Q", x, y, kind, address * (kind == 1), address * (kind == 2), 0, pitch)
        def pack_copy(source, destination, width, height):
            return pack_operand(*source) + pack_operand(*destination) + pack("2Q", width, height)
        host = ctypes.create_string_buffer(bytes(range(250)) * 8); address = ctypes.addressof(host)
        cuda.cuMemcpy2D(pack_copy((1, address, 3, 1, 100), (2, a, 8, 2, 200), 50, 10))
        cuda.cuMemcpy2DAsync(pack_copy((2, a, 0, 0, 200), (2, b, 4, 1, 160), 80, 15), 0)
        cuda.cuMemcpy2D(pack_copy((2, b, 0, 0, 160), (1, address, 0, 0, 100), 90, 12))
        fault(b, 4000); {HASH_BUFFERS}, digest(host.raw)
    """)
    pair.assert_recovered(1)


@pytest.mark.parametrize("has_status", [False, True])
def test_host_callbacks_run_once_and_never_see_the_fault(program_pair, has_status):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; observed, done = [], threading.Event()
        host = cuda.new("cuMemHostAlloc", 4000, 0)
        def callback(*arguments):
            number = arguments[-1]
            observed.append([number, arguments[1:-1], digest(ctypes.string_at(host, 4000))])
            ctypes.memset(host, number, 100)
            if number == 6:
                done.set()
        types = [ctypes.c_void_p, ctypes.c_int] * {has_status} + [ctypes.c_void_p]
        function = ctypes.CFUNCTYPE(None, *types)(callback)
        cuda.launch("sleep", 100_000)
        for number in range(1, 7):
            cuda.cuMemcpyDtoHAsync(host, a, 4000, 0)
            if {has_status}:
                cuda.cuStreamAddCallback(0, function, number, 0)
            else:
                cuda.cuLaunchHostFunc(0, function, number)
            cuda.cuMemcpyHtoDAsync(b, host, 4000, 0); cuda.launch("mix", a, b, 1000, number)
            if number == 3:
                fault(a, 4000)
        done.wait(60), observed, {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


def test_memory_is_shared_through_ipc_even_after_a_recovery(start_program):
    owner, importer = start_program(), start_program()
    before = owner(f"{SETUP}; fault(); contents(b, 1000)")
    owner.wait_for("recovered")
    handle = owner("""
        handle = ctypes.create_string_buffer(64); cuda.cuIpcGetMemHandle(handle, b)
        handle.raw.hex()
    """)
    observed = importer(f"""
        cuda.start()
        from tests.programs.script import IpcHandle
        handle = IpcHandle.from_buffer_copy(bytes.fromhex("{handle}"))
        shared = cuda.new("cuIpcOpenMemHandle", handle, 1)
        observed = contents(shared, 1000); cuda.launch("fill", shared, 1, 9)
        cuda.cuIpcCloseMemHandle(shared); observed
    """)
    assert observed == before
    assert owner("cuda.read(b, 4).hex()") == "09000000"
    assert "cuIpcGetMemHandle" in owner.wait_for("unprotected")["reason"]


@pytest.mark.parametrize("is_queued", [False, True])
def test_kernels_that_read_and_write_small_pinned_buffers(program_pair, is_queued):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; source, destination = (cuda.new("cuMemHostAlloc", 4000, 2) for _ in range(2))
        observed = []
        ctypes.memset(destination, 0, 4000)
        for step in range(6):
            ctypes.memset(source, step, 4000)
            if {is_queued} and step % 3 == 2:
                cuda.launch("sleep", 50_000); fault(a, 4000)
            cuda.launch("mix", a, source, 1000, 1); cuda.launch("mix", destination + 40, a, 900, 2)
            if not {is_queued} and step % 3 == 2:
                cuda.cuCtxSynchronize(); fault(a, 4000)
            cuda.cuCtxSynchronize(); observed.append(digest(ctypes.string_at(destination, 4000)))
        observed, {HASH_BUFFERS}
    """)
    pair.assert_recovered(2)
    assert not pair.protected.events("gap")


def test_a_kernel_that_writes_other_bytes_to_pinned_memory_on_replay_is_refused(start_program):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(
        f"{SETUP}; cuda.launch('nondeterministic', cuda.new('cuMemHostAlloc', 64, 2), 16)"
    )
    assert protected("cuda.cuCtxSynchronize(); fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "already seen" in protected.wait_for("refused")["reason"]


def test_a_graph_that_is_built_by_node_and_edited_between_launches(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; from struct import pack
        def pack_node(*values):
            global words, pointers
            words = (ctypes.c_uint64 * 4)(*values)
            pointers = (ctypes.c_void_p * 4)(*(ctypes.addressof(words) + 8 * i for i in range(4)))
            shape = [1] * 6 + [0]
            return pack("Q7I4Q", cuda.function("mix"), *shape, ctypes.addressof(pointers), 0, 0, 0)
        graph, nodes = cuda.new("cuGraphCreate", 0), []
        for key in range(4):
            earlier = (ctypes.c_void_p * key)(*nodes)
            parameters = pack_node(*[a, b][:: (-1) ** key], 1000, key)
            nodes.append(cuda.new("cuGraphAddKernelNode", graph, earlier, key, parameters))
            if key == 1:
                fault(); cuda.cuCtxSynchronize()
        executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)
        for key in range(8):
            cuda.cuGraphLaunch(executable, 0)
            parameters = pack_node(a, b, 1000, key)
            cuda.cuGraphExecKernelNodeSetParams(executable, nodes[key % 4], parameters)
            cuda.cuGraphKernelNodeSetParams(nodes[0], pack_node(b, a, 1000, 100 + key))
            if key % 3 == 2:
                fault(a, 4000); cuda.cuCtxSynchronize()
        other = cuda.new("cuGraphInstantiateWithFlags", graph, 0); cuda.cuGraphDestroy(graph)
        fault(); cuda.cuCtxSynchronize()
        cuda.cuGraphLaunch(other, 0); cuda.cuGraphLaunch(executable, 0); {HASH_BUFFERS}
    """)
    pair.assert_recovered(4)


def test_work_that_overtook_a_blocked_callback_is_not_replayed_out_of_order(start_program):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(f"""
        {SETUP}; cuda.cuCtxSynchronize(); unblocked = threading.Event()
        stream, other = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
        block = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: unblocked.wait(30) and None)
        cuda.cuLaunchHostFunc(stream, block, None); cuda.launch("mix", a, b, 1000, 1, stream=stream)
        cuda.launch("mix", a, b, 1000, 2, stream=other); cuda.cuStreamSynchronize(other)
        unblocked.set(); cuda.cuCtxSynchronize()
    """)
    assert protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "overtaken" in protected.wait_for("refused")["reason"]


@pytest.mark.parametrize("has_hmm", ["0", "1"])
def test_the_end_of_a_pinned_buffer_or_variable_moves_with_it(program_pair, has_hmm):
    pair = program_pair(FAKE_HMM=has_hmm, **NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; host = cuda.new("cuMemHostAlloc", 400, 0); ctypes.memset(host, 1, 400)
        variable = cuda.new("cuModuleGetGlobal", None, cuda.module, b"counter")
        for _ in range(2):
            cuda.launch("sum_range", a, variable, variable + 4); fault(); time.sleep(0.1)
            cuda.launch("sum_range", b, host, host + 400); cuda.cuCtxSynchronize()
        {HASH_BUFFERS}
    """)
    pair.assert_recovered(2)


def test_a_graph_that_outlives_its_module_does_not_stop_a_recovery(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"""
        {SETUP}; from tests.programs.script import IMAGE
        stream, graph, original = cuda.new("cuStreamCreate", 1), ctypes.c_void_p(), cuda.module
        cuda.module = cuda.new("cuModuleLoadData", IMAGE); cuda.function("sleep")
        cuda.cuStreamBeginCapture(stream, 1); cuda.launch("sleep", 1, stream=stream)
        cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)
        cuda.cuModuleUnload(cuda.module); cuda.module = original
    """)
    pair.protected.checkpoint()
    pair.assert_same_result(f"fault(a, 4000); {HASH_BUFFERS}")
    pair.assert_recovered(1)
    pair.assert_same_result("cuda.cuGraphExecDestroy(executable); cuda.cuGraphDestroy(graph)")


def test_the_nodes_of_a_captured_graph_keep_their_handles(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"""
        {SETUP}; stream, graph = cuda.new("cuStreamCreate", 0), ctypes.c_void_p()
        cuda.cuStreamBeginCapture(stream, 1)
        for key in range(3):
            cuda.launch("mix", a, b, 1000, key, stream=stream)
        cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        def list_nodes():
            nodes = (ctypes.c_void_p * 3)()
            cuda.cuGraphGetNodes(graph, nodes, ctypes.byref(ctypes.c_size_t(3)))
            return list(nodes)
        before = list_nodes(); fault(); cuda.cuCtxSynchronize(); list_nodes() == before
    """)
    pair.assert_recovered(1)


def test_callbacks_on_a_stream_of_their_own_open_no_gap(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; cuda.cuCtxSynchronize(); observed = []
        work, callback_stream = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
        event = cuda.new("cuEventCreate", 2)
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(observed.append)
        cuda.launch("sleep", 200_000, stream=work)
        for step in range(1, 20):
            cuda.launch("mix", a, b, 1000, step, stream=work); cuda.cuEventRecord(event, work)
            cuda.cuStreamWaitEvent(callback_stream, event, 0)
            cuda.cuLaunchHostFunc(callback_stream, callback, step)
        cuda.cuStreamSynchronize(work); fault(a, 4000); cuda.cuCtxSynchronize()
        observed, {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


def test_the_runtimes_context_storage_is_migrated_and_is_never_destroyed(program_pair):
    pair = program_pair()
    pair.assert_same_result(f"""
        {SETUP}; destroyed, word = [], ctypes.c_void_p
        table = cuda.new("cuGetExportTable", bytes.fromhex("c693336e") + bytes(12))
        put, _, get = map(ctypes.CFUNCTYPE(ctypes.c_int), (word * 3).from_address(table))
        destroy = ctypes.CFUNCTYPE(None, word, word, word)(lambda *_: destroyed.append(1))
        put(word(cuda.context), word(7), word(42), destroy)
    """)
    for count in (1, 2, 3):
        pair.assert_same_result("""
            fault(); cuda.cuCtxSynchronize(); value = word()
            get(ctypes.byref(value), word(cuda.context), word(7)), value.value, destroyed
        """)
        pair.assert_recovered(count)
    pair.protected.execute("cuda.new('cuGetExportTable', b'mine' + bytes(12))")
    assert "private table" in pair.protected.wait_for("unprotected")["reason"]


def test_a_profiler_ends_protection_and_is_named(start_program):
    program = start_program()
    program.execute(f"{SETUP}; cuda.new('cuGetExportTable', bytes.fromhex('2c8e0ad8') + bytes(12))")
    assert "profile in a separate run" in program.wait_for("unprotected")["reason"]
