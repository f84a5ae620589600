"""Enumerated kernels, batched copies and stream memory operations, across faults."""

import random

import pytest

from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

SETUP = """
    from struct import pack
    from tests.programs.recent_calls import SIZE, allocate_host
    cuda.start(); a, b, flag = buffer(1024), buffer(1024, 5), buffer(2, 0)
    stream, other = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
    host, seen = allocate_host("pinned", 1), []
    read_host = lambda address, size=SIZE: digest(ctypes.string_at(address, size))
    cuda.cuCtxSynchronize()
"""
HASH_BUFFERS = "cuda.cuCtxSynchronize() or (seen, contents(a, 1024), contents(b, 1024))"


@pytest.mark.parametrize("is_library", [False, True])
def test_enumerated_kernels_keep_their_handles_and_attributes(start_pair, is_library):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        from tests.programs.script import IMAGE
        def enumerate_kernels(owner):
            handles = (ctypes.c_uint64 * 64)(*[5] * 64)  # more than there are
            call = "cuLibraryEnumerateKernels" if {is_library} else "cuModuleEnumerateFunctions"
            cuda.call(call, handles, 64, owner)
            get_name = "cuKernelGetName" if {is_library} else "cuFuncGetName"
            found = [each for each in handles if each != 5]
            return {{ctypes.string_at(cuda.new(get_name, each)): each for each in found}}
        loaded = []
    """)
    for count in (1, 2, 3):
        pair.assert_same_result(f"""
            if {is_library}:
                owner = cuda.new("cuLibraryLoadData", IMAGE, None, None, 0, None, None, 0)
            else:
                owner = cuda.new("cuModuleLoadData", IMAGE)
            kernels = enumerate_kernels(owner); function = kernels[b"mix"]
            if {is_library}:
                function = cuda.new("cuKernelGetFunction", function)
            cuda.cuFuncSetAttribute(function, 8, 100_000)
            loaded.append((owner, kernels, function, cuda.new("cuFuncGetModule", function)))
            for _, kernels, _, _ in loaded:
                cuda._functions["mix", False] = kernels[b"mix"]
                cuda.launch("mix", a, b, 1024, 3, shared=100_000)
            fault(a, SIZE); cuda.cuCtxSynchronize()
            for owner, kernels, function, module in loaded:
                seen.append(enumerate_kernels(owner) == kernels)
                seen.append(cuda.new("cuFuncGetModule", function) == module)
                seen.append(cuda.new("cuModuleGetFunction", module, b"mix") == function)
            {HASH_BUFFERS}
        """)
        pair.assert_recovered(count)
    assert pair.protected("all(seen)")


@pytest.mark.parametrize("kind", ["pinned", "pageable"])
@pytest.mark.parametrize("seed", range(3))
def test_batches_that_offload_blocks_to_a_ring(start_pair, kind, seed):
    pair, generator = start_pair(FAKE_SEED=str(seed)), random.Random(seed)
    faults = {step: generator.randrange(4) for step in generator.sample(range(1, 60, 3), 5)}
    pair.assert_same_result(f"""
        ring = [allocate_host({kind!r}, index) for index in range(4)]
        def copy_blocks(destination, source):
            copies = [(destination + 512 * i, source + 512 * (7 - i), 512) for i in range(8)]
            cuda.copy_batch(stream, copies)
        for step in range(60):
            calls = [
                lambda: copy_blocks(ring[step % 4], a),
                lambda: copy_blocks(b, ring[(step + 1) % 4]),
                lambda: cuda.launch("mix", a, b, 1024, step, stream=stream),
            ]
            if step in {faults}:
                calls.insert({faults}[step], lambda: fault(a, SIZE, stream))
            [call() for call in calls]
            if step % 3 == 2:
                cuda.cuStreamSynchronize(stream); seen.append(read_host(ring[step % 4]))
                ctypes.memset(ring[step % 4], step, 100)
        {HASH_BUFFERS}
    """)
    pair.assert_recovered(5)


def test_each_copy_of_a_batch_has_its_own_access_order(start_pair):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        ephemeral = allocate_host("pinned", 2)
        cuda.cuMemcpyDtoHAsync(ephemeral, b, 4, stream); cuda.cuStreamSynchronize(stream)
        cuda.launch("sleep", 50_000, stream=stream); cuda.cuMemcpyDtoHAsync(host, b, SIZE, stream)
        copies = [(a, host, 1000), (a + 1000, host + 2000, 1000), (a + 2000, ephemeral, 1000)]
        cuda.copy_batch(stream, copies, [(0, 1), (2, 2)]); ctypes.memset(ephemeral, 0xEE, SIZE)
        cuda.cuStreamSynchronize(stream); fault(a, SIZE); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


def test_batches_and_words_reach_a_variable_that_has_moved(start_pair):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(
        'variable = cuda.new("cuModuleGetGlobal", None, cuda.module, b"counter")'
    )
    for count in (1, 2, 3):
        pair.assert_same_result(f"""
            cuda.copy_batch(stream, [(variable, a, 4)]); cuda.launch("count", b, stream=stream)
            operands = pack("i4x3Q8x", 1, variable, 0, 0) + pack("i4x3Q8x", 1, a + 8, 0, 0)
            cuda.cuMemcpy3DBatchAsync(1, operands + pack("3Q2i", 4, 1, 1, 1, 0), 0, stream)
            cuda.cuStreamWriteValue32(stream, variable, {count}, 0)
            cuda.cuStreamBatchMemOp(stream, 1, pack("i4xQQi20x", 1, variable, {count}, 1), 0)
            cuda.launch("count", b + 4, stream=stream); fault(a, SIZE, stream); {HASH_BUFFERS}
        """)
        pair.assert_recovered(count)


def test_invalid_batches_get_the_drivers_error_and_keep_protection(start_pair):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        seen.append(cuda.status("cuMemcpyBatchAsync", None, None, None, 3, None, None, 1, stream))
        seen.append(cuda.status("cuMemcpy3DBatchAsync", 2, None, 0, stream))
        seen.append(cuda.status("cuStreamWriteValue32", stream, a + 1, 7, 0))
        fault(a, SIZE); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


# A word, and the operands of a wait that it satisfies, for GEQ, EQ, AND and NOR.
CONDITIONS = [(1, -3, 0), (9, 9, 1), (6, 12, 2), (-2, 2, 3)]


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("in_graph", [False, True])
def test_each_wait_condition_is_replayed(start_pair, bits, in_graph):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        def submit():
            for word, value, condition in {CONDITIONS}:
                cuda.cuStreamWriteValue{bits}(stream, flag, word % 2**{bits}, 0)
                cuda.cuStreamWaitValue{bits}(stream, flag, value % 2**{bits}, condition)
                cuda.launch("mix", a, flag, 2, 1, stream=stream)
        if {in_graph}:
            graph = ctypes.c_void_p(); cuda.cuStreamBeginCapture(stream, 1); submit()
            cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
            executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)
            submit = lambda: cuda.cuGraphLaunch(executable, stream)
    """)
    for count in (1, 2):
        pair.assert_same_result(f"submit(); fault(flag, 8, stream); submit(); {HASH_BUFFERS}")
        pair.assert_recovered(count)


@pytest.mark.parametrize(
    ("word", "value", "condition"), [(1, 2, 0), (9, 8, 1), (6, 9, 2), (-2, 1, 3)]
)
def test_a_wait_that_only_later_work_satisfies_is_refused(start_pair, word, value, condition):
    program = start_pair(**NO_CHECKPOINTS).protected
    program.execute(f"""
        cuda.cuStreamWriteValue32(stream, flag, {word % 2**32}, 0); cuda.cuCtxSynchronize()
        cuda.cuStreamWaitValue32(stream, flag, {value}, {condition})
        cuda.launch("mix", a, b, 1024, 1, stream=stream)
        cuda.launch("mix", a, b, 1024, 2, stream=other)
        cuda.cuStreamWriteValue32(other, flag, {value}, 0); cuda.cuCtxSynchronize()
    """)
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "submit the write before the wait" in program.wait_for("refused")["reason"]


@pytest.mark.parametrize("seed", range(3))
def test_a_program_that_polls_a_pinned_word_sees_each_write_once(start_pair, seed):
    pair, generator = start_pair(FAKE_SEED=str(seed)), random.Random(seed)
    faults = {step: generator.randrange(4) for step in generator.sample(range(1, 40, 2), 5)}
    pair.assert_same_result(f"""
        word = ctypes.c_uint64.from_address(allocate_host("pinned")); word.value = 0
        for step in range(1, 41):
            calls = [
                lambda: cuda.launch("mix", a, b, 1024, step, stream=stream),
                lambda: cuda.cuMemcpyDtoHAsync(host, a, SIZE, stream),
                lambda: cuda.cuStreamWriteValue64(stream, ctypes.addressof(word), step << 30, 0),
            ]
            if step in {faults}:
                calls.insert({faults}[step], lambda: fault(a, SIZE, stream))
            [call() for call in calls]
            while not word.value:
                time.sleep(0.0005)
            seen.append((word.value, read_host(host))); word.value = 0
        {HASH_BUFFERS}, word.value
    """)
    pair.assert_recovered(5)


@pytest.mark.parametrize("seed", range(2))
def test_a_wait_for_a_word_in_host_memory_opens_a_gap_that_closes(start_pair, seed):
    """The host releases each stream only after later work on another has finished."""
    pair, generator = start_pair(FAKE_SEED=str(seed)), random.Random(seed)
    program = pair.protected
    pair.assert_same_result("word = ctypes.c_uint32.from_address(allocate_host('pinned', 0))")
    for count in (1, 2, 3):
        pair.assert_same_result(f"""
            word.value = 0
            for value in range(1, {generator.randrange(2, 50)}):
                cuda.cuStreamWaitValue32(stream, ctypes.addressof(word), value, 0)
                cuda.cuMemcpyHtoDAsync(a, host, SIZE, stream)
            cuda.cuStreamWaitValue32(stream, ctypes.addressof(word), 100, 0)
        """)
        assert "cuLaunchHostFunc" in program.wait_for("gap", count)["reason"]
        pair.assert_same_result(f"""
            ctypes.memset(host, {count}, SIZE); word.value = 99; time.sleep(0.1)
            cuda.launch("mix", b, b, 1024, 1, stream=other); cuda.cuStreamSynchronize(other)
        """)
        assert program.status.state == "gap"
        pair.assert_same_result("word.value = 100")
        program.wait_until_protected()
        calls = ["cuda.launch('mix', a, b, 1024, 2, stream=stream)"] * 5
        calls.insert(generator.randrange(5), "fault(a, SIZE, stream)")
        pair.assert_same_result(f"{'; '.join(calls)}; {HASH_BUFFERS}")
        pair.assert_recovered(count)


def test_tracking_waits_for_a_host_word_does_not_fill_the_queue(start_pair):
    start_pair().assert_same_result(f"""
        word = ctypes.c_uint32.from_address(allocate_host("pinned", 0)); word.value = 0
        for value in range(1, 900):
            cuda.cuStreamWaitValue32(stream, ctypes.addressof(word), value, 0)
        word.value = 900; {HASH_BUFFERS}
    """)


def test_a_fault_behind_a_wait_for_a_word_in_host_memory_is_refused(start_pair):
    program = start_pair().protected
    program.execute("cuda.cuStreamWaitValue32(stream, host, 5, 1)")
    assert program("fault(a, SIZE, other); cuda.cuStreamSynchronize(other)") == ILLEGAL_ADDRESS
    assert "word in host memory" in program.wait_for("refused")["reason"]
