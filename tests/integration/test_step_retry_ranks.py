"""The shim's side of step retry in a job, on the fake driver and the fake NCCL."""

import random
import select

import pytest

from tests.conftest import wait_until

FAULT_PENDING, LOG_FULL = 1, 8
SETUP = """
    shim = ctypes.CDLL(None)
    begin_step, end_step = shim.concordia_begin_step, shim.concordia_end_step
    save_baseline = lambda: shim.concordia_save_baseline(None, ctypes.c_size_t(0)) & 1
    stream, graph = cuda.new("cuStreamCreate", 0), ctypes.c_void_p()
    cuda.cuStreamBeginCapture(stream, 1)
    steps(2, stream=stream)
    cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
    executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)

    def run_step(fault_index=None):
        begin_step()
        cuda.launch("fill", x, WORDS, rank)
        for index in range(6):
            if index == fault_index: fault(y, 4 * WORDS)
            cuda.cuGraphLaunch(executable, stream) if index % 2 else steps(2)
        return state(), end_step()
"""


@pytest.fixture
def start_server(start_job):
    def start_server(rank_count=2, **environment):
        job = start_job(rank_count, **environment)
        job.execute_on_all_ranks("ctypes.CDLL(None).concordia_enable_step_retry()")
        job.join().execute_on_all_ranks(SETUP)
        assert all(job.execute_on_all_ranks("save_baseline()"))
        return job

    return start_server


@pytest.mark.parametrize("rank_count", [2, 4])
def test_a_step_is_dropped_in_every_rank_and_can_be_repeated(start_server, rank_count):
    job, generator = start_server(rank_count), random.Random(rank_count)
    expected = job.execute_on_all_ranks("run_step()")
    for count in range(1, 5):
        indices = {generator.randrange(rank_count): generator.randrange(6) for _ in range(2)}
        results = job.execute_on_all_ranks(f"run_step({indices}.get(rank))")
        assert all(status & FAULT_PENDING for _, status in results)
        assert set(job.execute_on_all_ranks("shim.concordia_acknowledge_faults()")) == {count}
        assert job.execute_on_all_ranks("run_step()") == expected
        assert all(job.execute_on_all_ranks("save_baseline()"))  # the operation counts still match
    job.assert_recovered(4)


def recover_from_fault(job):
    job.execute_on_all_ranks("run_step(0 if rank else None); shim.concordia_acknowledge_faults()")


def test_a_peer_is_faulted_though_new_streams_share_its_blocked_queue(start_server):
    job = start_server(FAKE_SHARED_QUEUE_STREAMS="4")
    expected = job.execute_on_all_ranks("run_step()")
    recover_from_fault(job)
    assert job.execute_on_all_ranks("run_step()") == expected
    job.assert_recovered(1)


def test_a_dead_instance_destroys_its_graphs_with_collectives(start_server):
    job = start_server()
    expected = job.execute_on_all_ranks("run_step()")
    recover_from_fault(job)
    source = "ctypes.c_int.in_dll(cuda.library, 'fake_destroyed_executables').value"
    wait_until(lambda: job.execute_on_all_ranks(source) == [1, 1])
    assert job.execute_on_all_ranks("run_step()") == expected


def test_the_ranks_count_a_fault_that_interrupts_only_one_ranks_recovery(start_server):
    """Rank 0's replay waits for collectives that rank 1 issues only after its second fault."""
    job = start_server()
    job.execute_on_all_ranks("run_step()")
    job.run_on_rank(0, "steps(3)")
    for _ in range(2):
        job.run_on_rank(1, "fault(); cuda.cuCtxSynchronize()")
    job.run_on_rank(1, "steps(3)")
    assert job.execute_on_all_ranks("state(); shim.concordia_acknowledge_faults()") == [2, 2]
    assert len(job.events("recovered", rank=0)) <= 1
    assert not job.events("refused", "unprotected")


def test_a_fault_is_found_in_a_rank_that_makes_no_driver_call(start_server):
    job = start_server()
    job.send(0, "run_step()")
    job.run_on_rank(1, "begin_step(); fault(); end_step()")
    assert job.result(0)[1] & FAULT_PENDING


@pytest.mark.parametrize("full_rank", [0, 1])
def test_one_ranks_full_log_rejects_every_ranks_baseline_until_it_fits(start_server, full_rank):
    job = start_server(CONCORDIA_LOG_BUDGET="32MiB")
    expected = job.execute_on_all_ranks("run_step()")
    job.run_on_rank(full_rank, "large = buffer(12 << 20)")
    for _ in range(2):  # rank 1's request is late
        assert job.execute_on_all_ranks("time.sleep(rank / 5); save_baseline()") == [0, 0]
    assert job.execute_on_all_ranks("run_step()")[full_rank][1] & LOG_FULL
    job.run_on_rank(full_rank, "cuda.cuMemFree(large)")
    wait_until(lambda: not max(job.execute_on_all_ranks("end_step()")) & LOG_FULL)
    assert all(job.execute_on_all_ranks("save_baseline()"))
    job.execute_on_all_ranks("run_step(3 if rank else None); shim.concordia_acknowledge_faults()")
    assert job.execute_on_all_ranks("run_step()") == expected
    job.assert_recovered(1)


def test_a_rejected_baseline_does_not_hold_the_budget_that_a_peer_needs(start_server):
    job = start_server(CONCORDIA_LOG_BUDGET="64MiB")
    job.run_on_rank(0, "table = buffer(5 << 20, 1)")
    assert all(job.execute_on_all_ranks("save_baseline()"))
    job.run_on_rank(1, "table = buffer(20 << 20, 2)")
    for source in [
        "pass",
        "rank or cuda.launch('fill', table, 5 << 20, 77)",
        "rank and (cuda.cuMemFree(table), buffer(7 << 20, 3))",
    ]:
        assert job.execute_on_all_ranks(f"{source}; save_baseline()") == [0, 0]
    wait_until(lambda: not max(job.execute_on_all_ranks("end_step()")) & LOG_FULL)
    assert all(job.execute_on_all_ranks("save_baseline()"))


def test_no_rank_saves_a_baseline_without_its_peers(start_server):
    """Otherwise the peers would replay collectives that it does not."""
    job = start_server()
    expected = job.execute_on_all_ranks("steps(3); state()")
    job.send(0, "save_baseline()")
    assert not select.select([job.outputs[0]], [], [], 0.5)[0]
    job.run_on_rank(1, "fault(x, 4 * WORDS)")
    assert not job.result(0)
    wait_until(lambda: len(job.events("recovered", "refused")) == 2)
    assert job.execute_on_all_ranks("state()") == expected
