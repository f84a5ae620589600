"""Graphs with copies of pinned memory, external events and user objects, across faults."""

import random

import pytest

from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

SETUP = """
    from tests.programs.graphs import *
    from tests.programs.recent_calls import SIZE, allocate_host
    cuda.start(); a, b = buffer(1024), buffer(1024, 5)
    stream, other = cuda.new("cuStreamCreate", 1), cuda.new("cuStreamCreate", 1)
    source, result, seen = allocate_host("pinned", 1), allocate_host("pinned", 2), []
    event = cuda.new("cuEventCreate", 0)
    upload = lambda host=source: cuda.cuMemcpyHtoDAsync(b, host, SIZE, stream)
    download = lambda host=result: cuda.cuMemcpyDtoHAsync(host, a, SIZE, stream)
    mix = lambda: cuda.launch("mix", a, b, 1024, 1, stream=stream)
    record = lambda: cuda.cuEventRecordWithFlags(event, stream, 1)
    read_result = lambda: digest(ctypes.string_at(result, SIZE))
    cuda.cuCtxSynchronize()
"""
HASH_BUFFERS = "cuda.cuCtxSynchronize() or (seen, read_result(), contents(a, 1024))"


@pytest.mark.parametrize("interval", ["1h", "3ms"])
@pytest.mark.parametrize("seed", range(2))
def test_a_decoding_graph_that_uploads_and_downloads(start_pair, interval, seed):
    pair, generator = (
        start_pair(FAKE_SEED=str(seed), CONCORDIA_INTERVAL=interval),
        random.Random(seed),
    )
    faults = {
        step: generator.choice(["stream", "other"]) for step in generator.sample(range(60), 8)
    }
    pair.assert_same_result(f"""
        executable = instantiate_graph(capture_graph(stream, upload, mix, download, mix))
        for step in range(60):
            ctypes.memmove(source, result, 100); ctypes.memset(result, step, SIZE)
            cuda.cuGraphLaunch(executable, stream)
            if step in {faults}:  # on the other stream, this interrupts the graph anywhere
                fault(0, 0, globals()[{faults}[step]])
            cuda.cuCtxSynchronize(); seen.append(read_result())
            if step % 25 == 0:
                graph = capture_graph(stream, upload, mix, download, mix)
                cuda.cuGraphExecUpdate(executable, graph, ctypes.create_string_buffer(64))
        {HASH_BUFFERS}
    """)
    pair.assert_recovered(8)


def test_launches_on_two_streams_pass_state_through_pinned_memory(start_pair):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        stall = lambda: cuda.launch("sleep", 5000, stream=stream)
        graph = capture_graph(stream, lambda: upload(result), stall, mix, download)
        executable = instantiate_graph(graph)
        for step in range(6):
            cuda.cuGraphLaunch(executable, [stream, other][step % 2])
        cuda.cuCtxSynchronize(); fault(a, SIZE); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


def test_a_fault_during_the_capture_of_copies_and_external_events(start_pair):
    pair = start_pair()
    pair.assert_same_result(f"""
        def fault_and_recover():
            fault(0, 0, other)
            def synchronize():
                cuda.cuCtxSetCurrent(cuda.context)
                cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(2)))
                cuda.cuStreamSynchronize(other)
            thread = threading.Thread(target=synchronize); thread.start(); thread.join()
        for calls in [upload, mix, download], [mix, record]:
            graph = capture_graph(stream, *calls, fault_and_recover, mix)
            cuda.cuGraphLaunch(instantiate_graph(graph), stream)
            cuda.cuCtxSynchronize()
        {HASH_BUFFERS}
    """)
    pair.assert_recovered(2)


def test_a_graphs_download_that_differs_on_replay_is_refused(start_pair):
    program = start_pair(**NO_CHECKPOINTS).protected
    program.execute("""
        randomize = lambda: cuda.launch("nondeterministic", a, 16, stream=stream)
        cuda.cuGraphLaunch(instantiate_graph(capture_graph(stream, randomize, download)), stream)
        cuda.cuCtxSynchronize()
    """)
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "already seen" in program.wait_for("refused")["reason"]


@pytest.mark.parametrize(
    ("calls", "advice"),
    [
        ("download, mix, lambda: upload(result)", "its own range"),
        ("download, mix, download", "its own range"),
        ("upload, record, mix", "move the copies out"),
        ("*[upload] * 65", "merge them"),
        ("lambda: upload(allocate_host('pageable'))", "pinned and device memory"),
        ("lambda: cuda.cuStreamWriteValue32(stream, result, 7, 0)", "after the graph's launch"),
    ],
)
def test_graphs_that_cannot_be_replayed_work_and_say_what_to_change(start_pair, calls, advice):
    pair = start_pair()
    pair.assert_same_result(f"""
        graph = capture_graph(stream, {calls})
        cuda.cuGraphLaunch(instantiate_graph(graph), stream); {HASH_BUFFERS}
    """)
    assert advice in pair.protected.wait_for("unprotected")["reason"]


@pytest.mark.parametrize("standby", ["true", "false"])
def test_a_rebuilt_graph_still_records_its_external_event(start_pair, standby):
    pair = start_pair(CONCORDIA_STANDBY=standby)
    pair.assert_same_result("""
        stall = lambda: cuda.launch("sleep", 20_000, stream=stream)
        executable = instantiate_graph(capture_graph(stream, stall, mix, record, stall))
    """)
    for count in (1, 2, 3):
        pair.assert_same_result(f"""
            cuda.cuGraphLaunch(executable, stream); fault(a, SIZE, stream); cuda.cuCtxSynchronize()
            cuda.cuGraphLaunch(executable, stream); cuda.cuStreamWaitEvent(other, event, 0)
            cuda.launch("mix", a, b, 1024, 2, stream=other); {HASH_BUFFERS}
        """)
        pair.assert_recovered(count)
    pair.assert_same_result(f"cuda.cuEventDestroy(event); fault(a, SIZE); {HASH_BUFFERS}")
    pair.assert_recovered(4)


def test_a_user_object_lives_as_long_as_its_graph_and_is_destroyed_once(start_pair):
    pair = start_pair()
    pair.assert_same_result("executables, held = [], create_user_object(50)")
    for count in (1, 2, 3):
        pair.assert_same_result(f"""
            graph = capture_graph(stream, mix, lambda: attach_to_capture(stream, {count}))
            cuda.cuGraphRetainUserObject(graph, held, 2, 0)
            cuda.cuGraphReleaseUserObject(graph, held, 1)
            executables.append(instantiate_graph(graph))
            [cuda.cuGraphLaunch(each, stream) for each in executables]
            fault(a, SIZE, stream); {HASH_BUFFERS}
        """)
        pair.assert_recovered(count)
    pair.protected.operate("suspend")  # this waits until the dead instances are shut down
    pair.protected.operate("resume")
    assert pair.protected("cuda.cuUserObjectRelease(held, 1); destroyed") == []
    for expected in [3], [2, 3], [1, 2, 3, 50]:
        source = (
            f"cuda.cuGraphExecDestroy(executables.pop()); wait_for_destructors({len(expected)})"
        )
        assert pair.protected(source) == expected
        pair.protected.execute("fault(); cuda.cuCtxSynchronize()")
    assert pair.protected("sorted(destroyed)") == [1, 2, 3, 50]


def test_a_user_object_of_an_interrupted_launch_is_destroyed_after_the_replay(start_pair):
    pair = start_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        graph = capture_graph(stream, mix, lambda: attach_to_capture(stream, 1))
        executable = instantiate_graph(graph)
        cuda.launch("sleep", 100_000, stream=stream); fault(a, SIZE, stream)
        cuda.cuGraphLaunch(executable, stream); cuda.cuGraphExecDestroy(executable)
        {HASH_BUFFERS}, wait_for_destructors(1)
    """)
    pair.assert_recovered(1)
