"""The real shim, supervisor and engine, through faults on the fake driver."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import HealthCheck, Phase, given
from hypothesis import strategies as st

from concordia.liveness import is_running
from concordia.supervisor.process.inbox import Inbox
from interpose.protocol import Descriptor, DrainMode, Kind, Message, SharedPage
from tests.conftest import ROOT, stop_process, wait_until
from tests.fakes import fake_driver
from tests.support.console_sources import (
    HASH_BUFFERS,
    ILLEGAL_ADDRESS,
    MIX,
    NO_CHECKPOINTS,
    OPEN_GAP,
    SETUP,
)
from tests.support.scripts import generate_scripts, insert_faults
from tests.support.toolkit import seeded


@pytest.mark.parametrize(
    ("seed", "interval", "has_lock_delays"),
    [(0, "2ms", False), (1, "25ms", False), (2, "10ms", True)],
)
def test_any_calls_with_faults_anywhere_give_the_same_results(
    start_program, seed, interval, has_lock_delays
):
    baseline = start_program(protected=False)
    environment = {"FAKE_SEED": str(seed), "CONCORDIA_INTERVAL": interval}
    if seed == 0:
        environment["CONCORDIA_UNLOAD_DRIVERS"] = "0"
    if seed == 1:
        environment["FAKE_LEAKED_BYTES"] = "4096"
    if has_lock_delays:
        environment |= fake_driver.get_lock_delay_environment() | {"LOCK_DELAY_SEED": str(seed)}
    protected = start_program(**environment)
    for program in baseline, protected:
        program.execute("cuda.start(); keep = buffer(1)")
    protected.checkpoint()

    @seeded(
        max_examples=int(os.environ.get("EXAMPLES", 60)),
        phases=[Phase.generate],  # a failure kills the program, so it cannot be shrunk
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def compare_results(data):
        steps = data.draw(generate_scripts())
        faulty_steps = data.draw(insert_faults(steps, max_count=2))
        assert protected(f"script({faulty_steps})") == baseline(f"script({steps})"), (
            protected.stderr
        )

    compare_results()
    assert len(protected.events("recovered")) >= 60
    assert len(protected.events("checkpoint")) >= 10
    if has_lock_delays:
        assert protected("ctypes.c_uint.in_dll(ctypes.CDLL(None), 'lock_delay_count').value") >= 100


@pytest.mark.parametrize(
    "call",
    [
        "cuda.new('cuGraphAddKernelNode', graph, None, 0, node)",
        "cuda.cuMemHostRegister(host, 4096, 0)",
    ],
)
def test_a_successful_call_is_not_repeated_when_a_recovery_follows_it(program_pair, call):
    pair = program_pair(**fake_driver.get_lock_delay_environment(), **NO_CHECKPOINTS)
    pair.baseline.execute("set_unlock_delay = lambda _: None")
    pair.protected.execute("set_unlock_delay = ctypes.CDLL(None).set_unlock_delay")
    pair.assert_same_result(f"""
        {SETUP}; from struct import pack
        graph, host = cuda.new("cuGraphCreate", 0), ctypes.create_string_buffer(4096)
        values = (ctypes.c_uint64 * 4)(a, b, 1000, 3)
        pointers = (ctypes.c_void_p * 4)(*(ctypes.addressof(values) + 8 * i for i in range(4)))
        node = pack("Q7I4Q", cuda.function("mix"), *[1] * 6, 0, ctypes.addressof(pointers), 0, 0, 0)
        def cause_recovery():
            cuda.cuCtxSetCurrent(cuda.context); time.sleep(0.2); fault(); cuda.cuCtxSynchronize()
        thread = threading.Thread(target=cause_recovery); thread.start()
        set_unlock_delay(1_000_000); {call}; set_unlock_delay(0); thread.join()
        cuda.cuGraphLaunch(cuda.new("cuGraphInstantiateWithFlags", graph, 0), 0); {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)


@pytest.mark.parametrize("standby", ["true", "false"])
def test_overwritten_memory_is_restored_from_the_log(program_pair, standby):
    pair = program_pair(CONCORDIA_STANDBY=standby)
    pair.assert_same_result(SETUP)
    for count in range(1, 4):
        pair.protected.checkpoint()
        pair.assert_same_result(f"{MIX}; fault(b, 4 << 20); {MIX}; {HASH_BUFFERS}")
        pair.assert_recovered(count)
    event = pair.protected.events("recovered")[-1]
    assert event["restored_bytes"] >= 4 << 20
    assert list(event["phases"]) == ["fence", "driver", "memory", "replay"]
    assert pair.protected.status.recoveries == 3
    assert pair.protected.finish() == 0


def test_a_fault_before_the_first_checkpoint_replays_from_the_start(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"{SETUP}; fault(a, 4000); {HASH_BUFFERS}")
    pair.assert_recovered(1)
    assert pair.protected.events("recovered")[0]["checkpoint"] == 0


def test_dirty_pages_that_overflow_the_staging_buffer(program_pair):
    words = 40 << 20
    pair = program_pair()
    pair.assert_same_result(f"cuda.start(); large = buffer({words})")
    pair.protected.checkpoint()
    pair.assert_same_result(f"fault(large, {4 * words}); cuda.cuCtxSynchronize()")
    pair.assert_same_result(f"contents(large, {words})")
    pair.assert_recovered(1)
    assert pair.protected.events("recovered")[0]["restored_bytes"] == 4 * words


def test_each_drain_mode_controls_the_concurrent_drain():
    command = [sys.executable, "-m", "tests.programs.drain_modes"]
    environment = os.environ | {"LD_LIBRARY_PATH": str(fake_driver.build())}
    assert json.loads(subprocess.check_output(command, env=environment, cwd=ROOT)) == {
        "THROTTLED": {"mib": 16, "is_throttled": True},
        "URGENT": {"mib": 16, "is_throttled": False},
        "CANCEL": {"mib": 4, "is_throttled": False},
    }


def test_a_fault_cancels_the_concurrent_drain(program_pair):
    words = 100 << 20
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"cuda.start(); large = buffer({words})")
    engine_pid = pair.protected.status.engine_pid
    files = Path(f"/proc/{engine_pid}/fd")  # it may still be starting, and opening and closing them
    page, *_ = wait_until(lambda: [fd for fd in files.iterdir() if "barriers" in fd.resolve().name])
    shared = SharedPage(Descriptor(os.open(page, os.O_RDWR)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(pair.protected.checkpoint)
        wait_until(lambda: shared.get_slot(1).progress)
        os.kill(engine_pid, signal.SIGSTOP)
        try:
            pair.protected.send("fault(); cuda.cuCtxSynchronize()")
            wait_until(lambda: shared.drain_mode == DrainMode.CANCEL)
        finally:
            os.kill(engine_pid, signal.SIGCONT)
        assert pair.protected.result() is None
    pair.assert_same_result(f"contents(large, {words})")
    pair.assert_recovered(1)


@pytest.mark.parametrize(
    ("kind", "drain_mode"),
    [("BARRIER_INSERTED", DrainMode.THROTTLED), ("JOURNAL_HIGH_WATER", DrainMode.URGENT)],
)
def test_a_barrier_does_not_unthrottle_its_own_drain(kind, drain_mode):
    inbox = Inbox()
    inbox.shared_page = Mock(drain_mode=DrainMode.THROTTLED)
    inbox.post(Message(kind=Kind[kind]))
    assert inbox.shared_page.drain_mode == drain_mode


def test_pages_of_zeros_take_no_space_in_the_log(program_pair):
    pair = program_pair()
    pair.assert_same_result(
        "cuda.start(); large = cuda.new('cuMemAlloc', 64 << 20); small = buffer(8)"
    )
    pair.assert_same_result("cuda.cuMemsetD8(large, 0, 64 << 20); cuda.cuMemsetD8(small, 0, 32)")
    pair.protected.checkpoint()
    assert pair.protected.status.log_bytes < 16 << 20
    pair.assert_same_result("fault(large, 64 << 20); contents(large + (63 << 20), 1000)")
    pair.assert_recovered(1)


def test_a_checkpoint_is_reported_although_the_gpu_resumes_other_streams_first(start_program):
    program = start_program(**NO_CHECKPOINTS)
    program.execute("""
        cuda.start(); streams = [cuda.new("cuStreamCreate", 1) for _ in range(4)]
        stopped = threading.Event()
        def keep_gpu_busy():
            cuda.cuCtxSetCurrent(cuda.context)
            while not stopped.is_set():
                [cuda.launch("sleep", 20_000, stream=stream) for stream in streams]
                [cuda.cuStreamSynchronize(stream) for stream in streams]
        thread = threading.Thread(target=keep_gpu_busy); thread.start()
    """)
    for _ in range(3):
        program.execute("buffer(1)")  # so that the last checkpoint is not current
        program.checkpoint()
    program.execute("stopped.set(); thread.join()")
    program.wait_for("checkpoint", 3)


def test_an_idle_program_is_not_scanned(start_program):
    protected = start_program()
    protected.execute(SETUP)
    protected.checkpoint()
    protected.checkpoint()
    before = len(protected.events("checkpoint"))
    protected.checkpoint()
    assert len(protected.events("checkpoint")) == before


def test_injection_recovers_an_idle_program(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    pair.protected.client.inject(pair.protected.status.pid)
    pair.assert_recovered(1)
    pair.assert_same_result(f"{MIX}; {HASH_BUFFERS}")


@pytest.mark.parametrize("in_graph", [False, True])
def test_a_fault_that_repeats_is_refused_with_its_kernel_name(start_program, in_graph):
    protected = start_program()
    protected.execute(SETUP + "; stream = cuda.new('cuStreamCreate', 0)")
    work = f"cuda.launch('always_fault', stream=stream); {MIX}"
    if in_graph:
        work = """
            cuda.cuStreamBeginCapture(stream, 0); cuda.launch('always_fault', stream=stream)
            graph = ctypes.c_void_p(); cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
            cuda.cuGraphLaunch(cuda.new("cuGraphInstantiateWithFlags", graph, 0), stream)"""
    assert protected(work + "; cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "in kernel always_fault: the fault repeats" in protected.stderr
    assert protected("cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert len(protected.events("refused")) == 1
    assert protected.finish() == 0


@pytest.mark.parametrize(
    "download",
    ["contents(a, 1000)", "cuda.cuMemcpyDtoHAsync(cuda.new('cuMemHostAlloc', 64, 0), a, 64, 0)"],
)
def test_a_replay_that_differs_from_what_was_seen_is_refused(start_program, download):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(f"{SETUP}; cuda.launch('nondeterministic', a, 1000); {download}")
    protected.execute("cuda.cuCtxSynchronize()")
    assert protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "already seen" in protected.wait_for("refused")["reason"]


def test_an_unobserved_difference_does_not_refuse_a_recovery(start_program):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(
        f"{SETUP}; cuda.launch('nondeterministic', a, 1000); fault(); cuda.cuCtxSynchronize()"
    )
    protected.wait_for("recovered")


# The GPU fills host memory, which is not journaled.


def test_a_fault_in_a_gap_is_refused(start_program):
    protected = start_program(**NO_CHECKPOINTS)
    protected.execute(f"{SETUP}; {OPEN_GAP}")
    protected.wait_for("gap")
    reason = "the GPU fills host memory"
    assert (protected.status.state, protected.status.reason) == ("gap", reason)
    assert protected("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert reason in protected.stderr


def test_the_next_checkpoint_closes_a_gap(program_pair):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"{SETUP}; {OPEN_GAP}")
    pair.protected.wait_for("gap")
    pair.protected.checkpoint()
    pair.assert_same_result(f"fault(b, 1 << 20); {HASH_BUFFERS}")
    pair.assert_recovered(1)


LONG_LOOP = f"""
    for step in range(300):
        {MIX}; cuda.launch('mix', b, a, 1000, step); time.sleep(0.001)
    {HASH_BUFFERS}
"""


def test_a_killed_engine_is_replaced_and_the_log_stays_valid(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    for count in (1, 2):
        pair.protected.checkpoint()
        engine_pid = pair.protected.status.engine_pid
        pair.protected.send(LONG_LOOP)
        os.kill(engine_pid, signal.SIGKILL)
        assert pair.protected.result() == pair.baseline(LONG_LOOP)
        pair.assert_same_result(f"fault(b, 4 << 20); {HASH_BUFFERS}")
        pair.assert_recovered(count)
        assert len(pair.protected.events("engine_restarted")) == count


@pytest.mark.parametrize("is_engine_stopped", [False, True])
def test_the_program_outlives_its_supervisor(program_pair, tmp_path, is_engine_stopped):
    pair, stop_file = program_pair(), tmp_path / "stop"
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    engine_pid = pair.protected.status.engine_pid
    run_step = f"{MIX}; cuda.launch('mix', b, a, 1000, step)"
    pair.protected.send(f"""
        import os; step = 0
        while step < 300 or not os.path.exists("{stop_file}"):
            {run_step}; step += 1; time.sleep(0.001)
        step
    """)
    try:
        pair.protected.wait_for("checkpoint", len(pair.protected.events("checkpoint")) + 2)
        if is_engine_stopped:  # so that a barrier may be holding the streams
            os.kill(engine_pid, signal.SIGSTOP)
        os.kill(pair.protected.status.supervisor_pid, signal.SIGKILL)
    finally:
        stop_file.touch()
    pair.baseline.execute(f"for step in range({pair.protected.result()}): {run_step}")
    pair.assert_same_result(HASH_BUFFERS)
    pair.assert_same_result("c = buffer(1 << 20); cuda.cuMemFree(b); contents(c, 1000)")
    if is_engine_stopped:
        os.kill(engine_pid, signal.SIGCONT)
    wait_until(lambda: not is_running(engine_pid))


def test_a_stopped_engine_does_not_block_the_program(program_pair):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    engine_pid = pair.protected.status.engine_pid
    pair.protected.send(LONG_LOOP)
    with stop_process(engine_pid):
        assert pair.protected.result() == pair.baseline(LONG_LOOP)
    pair.protected.checkpoint()
    pair.assert_same_result(f"fault(b, 4 << 20); {HASH_BUFFERS}")
    pair.assert_recovered(1)


def test_the_engine_exits_with_the_program(start_program):
    protected = start_program()
    protected.execute(SETUP)
    engine_pid = protected.status.engine_pid
    assert is_running(engine_pid)
    assert protected.finish() == 0
    assert not is_running(engine_pid)
    assert protected.stderr == ""


@pytest.mark.parametrize(
    ("first", "write"),
    [
        ("None", "cuda.cuGraphLaunch(executable, stream)"),
        ("None", "cuda.cuMemsetD8Async(host, 7, 4000, stream)"),
        (OPEN_GAP, "cuda.launch('fill', host, 1000, 9, stream=stream)"),
    ],
)
def test_an_upload_whose_source_unrecorded_work_will_write(program_pair, first, write):
    pair = program_pair(**NO_CHECKPOINTS)
    pair.assert_same_result(f"""
        {SETUP}; stream, host = cuda.new('cuStreamCreate', 0), cuda.new('cuMemHostAlloc', 4000, 0)
        cuda.cuStreamBeginCapture(stream, 0); cuda.launch('fill', host, 1000, 9, stream=stream)
        graph = ctypes.c_void_p(); cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)
    """)
    pair.protected.checkpoint()
    pair.assert_same_result(f"{first}; cuda.launch('sleep', 1_000_000, stream=stream); {write}")
    with ThreadPoolExecutor() as pool:
        checkpoint = pool.submit(pair.protected.checkpoint)
        time.sleep(0.3)
        pair.assert_same_result("cuda.cuMemcpyHtoDAsync(a, host, 4000, stream)")
        checkpoint.result()
    pair.assert_same_result("cuda.cuCtxSynchronize(); fault(); contents(a, 1000)")
    pair.assert_recovered(1)


@pytest.mark.parametrize(
    "concurrent_call",
    [
        "cuda.new('cuMemGetInfo', ctypes.create_string_buffer(8))",
        "[cuda.new('cuLibraryLoadData', IMAGE, None, None, 0, None, None, 0) for _ in range(400)]",
    ],
)
def test_a_fault_ahead_of_a_barrier_that_the_supervisor_waits_for(program_pair, concurrent_call):
    pair = program_pair()
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    pair.assert_same_result(f"""
        from tests.programs.script import IMAGE
        cuda.launch('sleep', 800_000); fault(); time.sleep(0.2); {concurrent_call}; {HASH_BUFFERS}
    """)
    pair.assert_recovered(1)
