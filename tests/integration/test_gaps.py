"""Gaps that close early, and submissions that wait for a checkpoint."""

import pytest

from tests.conftest import stop_process, wait_until
from tests.fakes import fake_driver
from tests.support.budgets import (
    ADAPTIVE,
    LARGE_BUDGET,
    LONG_INTERVAL,
    SEEDS,
    SETUP,
    SMALL_BUDGET,
    assert_always_protected,
    schedule_faults,
)
from tests.support.console_sources import (
    FREEZE_CLOCK,
    ILLEGAL_ADDRESS,
    NO_CHECKPOINTS,
    UNFREEZE_CLOCK,
)

# Unloading a module that journaled work uses opens a gap.
DEFINE_OPEN_GAP = """
    from tests.programs.script import IMAGE
    def open_gap():
        module = cuda.new("cuModuleLoadData", IMAGE)
        function = cuda.new("cuModuleGetFunction", module, b"sleep")
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(duration := ctypes.c_uint64(1)))
        cuda.cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, 0, parameters, None)
        cuda.cuCtxSynchronize(); cuda.cuModuleUnload(module)
"""
# A kernel occupies one stream until `release`. A barrier cannot arrive meanwhile, so it times out
# if it delays the other stream. `run_on_other_stream` returns whether it was delayed that long.
DEFINE_BLOCKED_STREAM = """
    blocked, other = (cuda.new("cuStreamCreate", 1) for _ in range(2))
    host, counter = cuda.new("cuMemHostAlloc", 64, 0), (ctypes.c_uint32 * 2)()
    cuda.cuCtxSynchronize()
    def block():
        counter[1] = 1 << 31
        cuda.launch("count_up", ctypes.addressof(counter), stream=blocked)
    def release():
        counter[1] = 0; cuda.cuStreamSynchronize(blocked)
    def prolong_gap():
        cuda.cuMemsetD8Async(host, 1, 64, other)
    def run_on_other_stream():
        start_time = time.monotonic()
        cuda.launch("mix", a, a, 1000, 1, stream=other); cuda.cuStreamSynchronize(other)
        return time.monotonic() - start_time >= 0.5
    def time_out_barrier():
        block()
        while not run_on_other_stream(): pass
"""


def test_a_gap_closes_without_waiting_for_the_interval(program_pair):
    pair = program_pair(**LONG_INTERVAL)
    pair.assert_same_result(DEFINE_OPEN_GAP)
    pair.assert_same_result(f"{SETUP}; open_gap()")
    pair.protected.wait_for("gap")
    pair.protected.wait_until_protected()
    pair.assert_same_result("fault(a, 4000); contents(a, 1000)")
    pair.assert_recovered(1)
    seconds = pair.protected.status.state_seconds
    assert seconds["gap"]["an object that journaled work uses was destroyed"] > 0
    assert list(seconds["protected"]) == [""]


@pytest.mark.parametrize("seed", SEEDS)
def test_faults_between_the_gaps_of_a_starting_program(program_pair, seed):
    pair = program_pair(FAKE_SEED=str(seed), **ADAPTIVE)
    schedule_faults(pair, seed, call_count=12, fault_count=6)
    pair.assert_same_result(DEFINE_OPEN_GAP)
    pair.assert_same_result(f"""
        {SETUP}; observed = []
        for step in range(6):
            open_gap(); maybe_fault(a, 4000)
            cuda.launch("mix", a, a, 1000, step); maybe_fault(a, 4000)
            observed.append(contents(a, 1000))
        observed
    """)
    pair.protected.wait_for("recovered")
    assert pair.protected.events("gap")
    assert pair.protected.status.overhead_seconds["waits"] > 0


def test_a_fault_right_after_much_memory_was_freed(program_pair):
    pair = program_pair(**LONG_INTERVAL)
    pair.assert_same_result(f"""
        {SETUP}; large = cuda.new("cuMemAlloc", 300 << 20); cuda.launch("mix", a, a, 1000, 1)
        cuda.cuMemFree(large); fault(a, 4000); contents(a, 1000)
    """)
    pair.assert_recovered(1)


def test_loading_weights_opens_no_gap(program_pair):
    pair = program_pair(**ADAPTIVE, **LARGE_BUDGET)
    pair.assert_same_result(f"""
        {SETUP}; size = 100 << 20
        weights = cuda.new("cuMemAlloc", size); cuda.cuMemcpyHtoD(weights, b"x" * size, size)
    """)
    pair.protected.checkpoint()
    pair.assert_same_result("fault(weights, size); contents(weights, size // 4)")
    assert_always_protected(pair)


def has_waited(program, source):
    wait_seconds = program.status.overhead_seconds["waits"]
    program.execute(source)
    return program.status.overhead_seconds["waits"] > wait_seconds


def test_a_gap_that_always_reopens_stops_causing_checkpoints(start_program):
    program = start_program(**LONG_INTERVAL)
    program.execute(f"{SETUP}; host = cuda.new('cuMemHostAlloc', 64, 0)")
    work = "for _ in range(50): cuda.cuMemsetD8Async(host, 1, 64, 0); cuda.cuCtxSynchronize()"
    wait_until(lambda: not has_waited(program, work))
    assert program.status.overhead_seconds["waits"] > 0
    program.wait_until_protected()  # after the quiet period


def test_a_wait_ends_if_the_engine_makes_no_progress(program_pair):
    pair = program_pair(**LONG_INTERVAL)
    pair.assert_same_result(DEFINE_OPEN_GAP)
    pair.assert_same_result(SETUP)
    pair.protected.checkpoint()
    with stop_process(pair.protected.status.engine_pid):
        pair.assert_same_result("open_gap(); cuda.launch('mix', a, a, 1000, 1); contents(a, 1000)")
    pair.protected.wait_until_protected()


def test_a_wait_ends_if_queued_work_needs_the_waiting_thread(program_pair):
    pair = program_pair(**LONG_INTERVAL)
    pair.assert_same_result(f"""
        {SETUP}; host, stream = cuda.new("cuMemHostAlloc", 64, 0), cuda.new("cuStreamCreate", 1)
        unblocked, results = threading.Event(), []
        Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        block = Callback(lambda _: results.append(unblocked.wait(60)))
        cuda.cuLaunchHostFunc(stream, block, None); cuda.cuMemsetD8Async(host, 1, 64, stream)
        cuda.launch("mix", a, a, 1000, 1); observed = contents(a, 1000)
        unblocked.set(); cuda.cuCtxSynchronize(); observed, results
    """)


@pytest.fixture
def two_stream_program(start_program):
    program = start_program(**SMALL_BUDGET, **fake_driver.get_preload_environment("frozen_clock"))
    program.execute(SETUP)
    program.execute(DEFINE_BLOCKED_STREAM)
    program.checkpoint()
    return program


def test_a_barriers_timeout_does_not_let_the_journal_overflow(two_stream_program):
    program = two_stream_program
    program.execute("""
        size = 16 << 20; device = cuda.new("cuMemAlloc", size)
        def upload():
            cuda.cuCtxSetCurrent(cuda.context)
            for step in range(20):
                cuda.cuMemcpyHtoDAsync(device, bytes([step]) * size, size, other)
        time_out_barrier()
    """)
    wait_seconds = program.status.overhead_seconds["waits"]
    program.execute("uploader = threading.Thread(target=upload); uploader.start()")
    wait_until(
        lambda: program.status.overhead_seconds["waits"] > wait_seconds or program.events("gap")
    )
    program.execute("release(); uploader.join(); fault(device, size, other)")
    assert program("cuda.cuCtxSynchronize(); set(cuda.read(device, size)) == {19}") is True
    program.wait_for("recovered")
    assert not program.events("gap", "refused", "unprotected")


WAIT_FOR_OVERDUE_BARRIER = "time_out_barrier(); prolong_gap(); run_on_other_stream(); release()"


def test_a_commit_ends_the_backoff_after_a_wait_for_an_overdue_barrier(two_stream_program):
    program = two_stream_program
    assert has_waited(program, WAIT_FOR_OVERDUE_BARRIER)
    program.wait_until_protected()
    assert has_waited(program, "prolong_gap(); run_on_other_stream()")


def test_a_commit_does_not_end_the_second_backoff_within_a_minute(two_stream_program):
    program = two_stream_program
    for _ in range(2):
        assert has_waited(program, WAIT_FOR_OVERDUE_BARRIER)
        program.wait_until_protected()
    assert not has_waited(program, "prolong_gap(); run_on_other_stream()")


def test_a_gap_closes_during_the_backoff_after_a_barriers_timeout(two_stream_program):
    """The backoff cannot end while the clock is frozen. The first wait times out, so that nothing
    waits for the second gap.
    """
    program = two_stream_program
    with stop_process(program.status.engine_pid):
        program.execute("prolong_gap(); run_on_other_stream()")
    program.checkpoint()
    program.execute(f"time_out_barrier(); {FREEZE_CLOCK}; prolong_gap(); release()")
    program.wait_for("gap", 2)
    program.wait_until_protected()
    program.execute(UNFREEZE_CLOCK)


def test_a_gap_does_not_keep_stalling_streams_that_depend_on_later_work(two_stream_program):
    """A barrier that is inserted during a step's sleep cannot arrive."""
    stall_count = two_stream_program("""
        stall_count = 0
        for step in range(40):
            block(); prolong_gap(); time.sleep(0.1)
            stall_count += run_on_other_stream(); release()
            if stall_count > 6: break
        stall_count
    """)
    assert 1 <= stall_count <= 6


def test_with_strict_overhead_a_gap_stays_open_until_the_interval_ends(start_program):
    program = start_program(**NO_CHECKPOINTS)
    program.execute(DEFINE_OPEN_GAP)
    program.execute(f"{SETUP}; open_gap(); contents(a, 1000)")
    assert program.status.overhead_seconds["waits"] == 0
    assert program("fault(); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert "destroyed" in program.wait_for("refused")["reason"]


def test_a_jobs_first_gap_closes_without_waiting_for_the_interval(start_job_pair):
    """Only a non-blocking creation opens one."""
    job, assert_same_result = start_job_pair(blocking=False, has_checkpoint=False, **LONG_INTERVAL)
    wait_until(lambda: len(job.events("gap")) == 2)
    job.wait_until_protected()
    assert_same_result("steps(3); rank and fault(x, 4 * WORDS); steps(3); state()")
    job.assert_recovered(1)


def test_metrics_give_the_seconds_in_each_state_and_the_costs(start_monitored, endpoint):
    program = start_monitored(**LONG_INTERVAL)
    program.execute(DEFINE_OPEN_GAP)
    program.execute(f"{SETUP}; open_gap(); contents(a, 1000)")
    program.wait_for("checkpoint")
    pid, samples = str(program.status.pid), endpoint.get_metrics()
    reason = "an object that journaled work uses was destroyed"
    assert samples["state_seconds_total", pid, reason, "gap"] > 0
    assert samples["state_seconds_total", pid, "", "protected"] > 0
    assert samples["overhead_seconds_total", "waits", pid] > 0
    assert samples["journal_bytes", pid] > 0
