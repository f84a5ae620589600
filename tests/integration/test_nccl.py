"""The real shim and supervisor, with ranks on the fake NCCL."""

import os
import random
import resource
import signal
import socket
import subprocess
import time

import psutil
import pytest

from concordia.errors import RequestRejectedError
from tests.conftest import ROOT, find_supervisor, stop_process, wait_until
from tests.support.console_sources import ILLEGAL_ADDRESS, NO_CHECKPOINTS

SYSTEM_ERROR, INVALID_ARGUMENT, REMOTE_ERROR = 2, 4, 6


@pytest.fixture
def rendezvous(endpoint):
    return {"CONCORDIA_RENDEZVOUS": f"127.0.0.1:{endpoint.port}"}


@pytest.mark.parametrize(
    ("ranks", "options"), [(2, {}), (4, {"linked": True}), (2, {"blocking": False})]
)
def test_faults_in_random_ranks_change_nothing(start_job_pair, ranks, options):
    protected, assert_same_result = start_job_pair(ranks, **options)
    generator = random.Random(ranks)
    for count in range(1, 5):
        faulting_rank, before = generator.randrange(ranks), generator.randrange(20)
        assert_same_result(
            f"steps({before}); rank == {faulting_rank} and fault(x, 4 * WORDS); steps(20); state()"
        )
        protected.assert_recovered(count)
    assert_same_result(
        "nccl.query_int('ncclCommCount', comm), nccl.query_int('ncclCommUserRank', comm)"
    )
    assert_same_result("nccl.ncclCommDestroy(comm); state()")
    assert protected.finish() == [0]


def test_only_the_programs_nccl_reserves_a_memory_pools_default_addresses(start_job):
    protected = start_job(FAKE_NCCL_POOL="1").join()
    for count in 1, 2:
        protected.execute_on_all_ranks("steps(2); rank == 0 and fault(x, 99); steps(2); state()")
        protected.assert_recovered(count)
    mappings = psutil.Process(protected.pids[0]).memory_maps(grouped=False)
    *standby_sizes, size = sorted(each.size for each in mappings if "fake-pool" in each.path)
    assert size == 160 << 30
    assert set(standby_sizes) == {1 << 30}


def test_two_ranks_fault_at_once(start_job_pair):
    protected, assert_same_result = start_job_pair(3)
    assert_same_result("steps(5); rank != 1 and fault(x, 4 * WORDS); steps(5); state()")
    wait_until(lambda: len(protected.events("recovered")) >= 3)
    assert_same_result("steps(5); state()")


def test_a_graph_with_collectives_faults(start_job_pair):
    protected, assert_same_result = start_job_pair()
    assert_same_result("""
        stream, graph = cuda.new("cuStreamCreate", 0), ctypes.c_void_p()
        flags.append(armed := ctypes.c_uint32(1))
        cuda.cuStreamBeginCapture(stream, 1)
        steps(2, stream=stream)
        cuda.launch("fault_once", ctypes.addressof(armed), x, 4 * WORDS, stream=stream)
        steps(1, stream=stream)
        cuda.cuStreamEndCapture(stream, ctypes.byref(graph))
        executable = cuda.new("cuGraphInstantiateWithFlags", graph, 0)
        launch = lambda times: [cuda.cuGraphLaunch(executable, stream) for _ in range(times)]
        launch(3); state()
    """)
    for count in (1, 2):
        protected.checkpoint()
        protected.run_on_rank(count - 1, "armed.value = 0")
        assert_same_result("launch(4); state()")
        protected.assert_recovered(count)


def test_a_pipeline_and_a_ring_of_grouped_sends(start_job_pair):
    protected, assert_same_result = start_job_pair(3)
    assert_same_result("""
        def run_pipeline(count):
            for step in range(count):
                if rank: nccl.receive(comm, y, WORDS, rank - 1)
                cuda.launch("mix", x, y, WORDS, step)
                if rank < size - 1: nccl.send(comm, x, WORDS, rank + 1)
        def run_ring():
            nccl.ncclGroupStart()
            nccl.send(comm, x, WORDS, (rank + 1) % size)
            nccl.receive(comm, y, WORDS, (rank - 1) % size)
            nccl.ncclGroupEnd()
    """)
    for faulting_rank in range(3):
        assert_same_result(
            f"run_pipeline(40); run_ring(); rank == {faulting_rank} and fault(x, 99);"
            "run_pipeline(9); run_ring(); state()"
        )
        protected.assert_recovered(faulting_rank + 1)


def test_other_collectives_and_split_communicators(start_job_pair):
    protected, assert_same_result = start_job_pair(4)
    assert_same_result(
        "split_comm = nccl.split(comm, rank % 2); no_comm = nccl.split(comm, 2**64 - 1); no_comm"
    )
    protected.checkpoint()
    assert_same_result("""
        steps(3, split_comm)
        nccl.ncclAllGather(x, y, WORDS, UINT32, comm, 0)
        rank == 2 and fault(y, 999)
        nccl.ncclBcast(x, WORDS, UINT32, 1, split_comm, 0)
        steps(3); state()
    """)
    protected.assert_recovered(1)
    assert_same_result(
        "nccl.ncclCommDestroy(split_comm);"
        "second_split = nccl.split(comm, rank // 2); steps(2, second_split)"
    )
    protected.checkpoint()
    assert_same_result("rank == 0 and fault(x, 99); steps(2, second_split); steps(1); state()")
    protected.assert_recovered(2)


@pytest.mark.parametrize("fault_count", [1, 4])
def test_a_rank_that_is_ahead_does_not_block_the_others(start_job, fault_count):
    """Each further fault of rank 1 interrupts the replay of rank 0, which waits for it."""
    baseline, protected = start_job(nodes=[]).join(), start_job(**NO_CHECKPOINTS).join()
    for each in (baseline, protected):
        each.execute_on_all_ranks("steps(1); state()")
    protected.checkpoint()
    protected.run_on_rank(0, "steps(3)")
    protected.send(0, "state()")
    for _ in range(fault_count):
        protected.run_on_rank(1, "fault(x, 99); cuda.cuCtxSynchronize()")
    assert not protected.events("recovered", rank=0)
    results = [protected.run_on_rank(1, "steps(3); state()"), protected.result(0)]
    assert results[::-1] == baseline.execute_on_all_ranks("steps(3); state()")


def test_an_interrupted_replay_is_not_repeated_with_few_descriptors_left(start_job):
    protected = start_job(**NO_CHECKPOINTS).join()
    protected.execute_on_all_ranks("steps(1); state()")
    protected.run_on_rank(0, "steps(3)")
    protected.send(0, "state()")
    protected.run_on_rank(1, "fault(x, 99); cuda.cuCtxSynchronize()")
    limit = psutil.Process(protected.pids[0]).num_fds() + 64
    resource.prlimit(protected.pids[0], resource.RLIMIT_NOFILE, (limit, limit))
    assert protected.run_on_rank(1, "fault(x, 99); cuda.cuCtxSynchronize()") == ILLEGAL_ADDRESS
    assert protected.result(0) == ILLEGAL_ADDRESS
    assert "ulimit -n" in wait_until(lambda: protected.events("refused", rank=0))[0]["reason"]


def test_a_peer_faults_while_a_rank_is_blocked_on_a_full_queue(start_job, tmp_path):
    baseline, protected = start_job(nodes=[]).join(), start_job(**NO_CHECKPOINTS).join()
    marker = tmp_path / "marker"
    fill_queue = f"""
        steps(1)
        for index in range(3000):
            cuda.launch("mix", y, x, 8, index)
            if index == 1000: os.close(os.open("{marker}", os.O_CREAT))  # the queue holds 1021
        state()
    """
    for each in (baseline, protected):
        each.execute_on_all_ranks("steps(1); state()")
    protected.checkpoint()
    protected.send(0, fill_queue)
    wait_until(marker.exists)
    protected.run_on_rank(1, "time.sleep(0.2); fault(x, 99); cuda.cuCtxSynchronize()")
    results = [protected.run_on_rank(1, fill_queue), protected.result(0)]
    assert results[::-1] == baseline.execute_on_all_ranks(fill_queue)
    assert wait_until(lambda: protected.events("recovered", rank=0))[0]["replayed"] > 1000


def test_a_standby_communicator_is_not_requested_before_its_rank_has_joined(
    start_job_pair, tmp_path
):
    library, source = tmp_path / "slow_join.so", ROOT / "tests/programs/slow_join.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{ROOT}", source, "-o", library], check=True)
    protected, assert_same_result = start_job_pair(
        blocking=False, LD_PRELOAD=f"{os.environ.get('LD_PRELOAD', '')} {library}"
    )
    assert_same_result("rank and fault(x, 99); steps(2); state()")
    protected.assert_recovered(1)


def test_a_peer_faults_while_a_rank_waits_to_connect(start_job):
    baseline, protected = start_job(nodes=[]).join(), start_job(**NO_CHECKPOINTS).join()
    protected.checkpoint()
    protected.send(0, "nccl.send(comm, x, WORDS, 1); state()")
    protected.run_on_rank(1, "time.sleep(0.2); fault(x, 99); cuda.cuCtxSynchronize()")
    results = [
        protected.run_on_rank(1, "nccl.receive(comm, y, WORDS, 0); state()"),
        protected.result(0),
    ]
    exchange = "(nccl.receive(comm, y, WORDS, 0) if rank else nccl.send(comm, x, WORDS, 1))"
    assert results[::-1] == baseline.execute_on_all_ranks(f"{exchange}; state()")


def test_no_checkpoint_is_taken_between_a_send_and_its_receive(start_job):
    protected = start_job().join()
    protected.execute_on_all_ranks(
        "nccl.receive(comm, y, WORDS, 0) if rank else nccl.send(comm, x, WORDS, 1); state()"
    )
    protected.checkpoint()
    protected.run_on_rank(0, "nccl.send(comm, x, WORDS, 1); state(); time.sleep(0.1)")
    before = protected.events("checkpoint")
    protected.run_on_rank(0, "cuda.launch('fill', x, WORDS, 5); time.sleep(0.5)")
    assert protected.events("checkpoint") == before
    protected.run_on_rank(1, "nccl.receive(comm, y, WORDS, 0)")
    wait_until(lambda: protected.events("checkpoint") != before)


def test_an_empty_collective_needs_no_match(start_job):
    protected = start_job(**NO_CHECKPOINTS).join()
    protected.run_on_rank(0, "nccl.all_reduce(comm, x, 0)")
    protected.checkpoint()


def test_a_standby_communicator_is_built_even_by_a_rank_that_has_just_left(start_job):
    """Otherwise its peer's builder would block, and later communicators get no standby."""
    protected = start_job().join()
    supervisor_pid = find_supervisor(protected.children[0].pid)
    for _ in range(10):
        # Waits for the standby communicators.
        protected.execute_on_all_ranks("cuda.cuMemGetInfo(*[ctypes.byref(ctypes.c_size_t())] * 2)")
        os.kill(supervisor_pid, signal.SIGSTOP)
        protected.execute_on_all_ranks("short_lived = nccl.split(comm, 0); time.sleep(0.05)")
        protected.run_on_rank(1, "nccl.ncclCommDestroy(short_lived)")
        os.kill(supervisor_pid, signal.SIGCONT)
        protected.run_on_rank(0, "time.sleep(0.05); nccl.ncclCommDestroy(short_lived)")
    protected.join().checkpoint()
    protected.execute_on_all_ranks("rank and fault(); steps(1); state()")
    protected.assert_recovered(1)


def test_a_network_error_in_a_gap_is_returned_and_keeps_the_context(start_job):
    protected = start_job(**NO_CHECKPOINTS).join(blocking=False)  # its gap is still open
    before = protected.execute_on_all_ranks("steps(1); state()")
    protected.run_on_rank(1, "nccl.library.fake_break_network(); time.sleep(0.5)")
    assert protected.run_on_rank(1, "nccl.query_int('ncclCommGetAsyncError', comm)") == SYSTEM_ERROR
    assert protected.execute_on_all_ranks("nccl.ncclCommAbort(comm); state()") == before


def test_a_network_error_is_recovered_transparently(start_job_pair):
    protected, assert_same_result = start_job_pair()
    assert_same_result("steps(2); state()")
    assert (
        protected.run_on_rank(
            1, "nccl.library.fake_break_network(); nccl.query_int('ncclCommGetAsyncError', comm)"
        )
        == 0
    )
    assert_same_result("steps(5); state()")
    protected.assert_recovered(1)


def test_a_hung_collective_is_aborted_and_recovered(start_job_pair):
    protected, assert_same_result = start_job_pair(CONCORDIA_HANG_TIMEOUT="2s")
    protected.run_on_rank(
        1, "flags.append(ctypes.c_uint32()); cuda.launch('hang_once', ctypes.addressof(flags[-1]))"
    )
    assert_same_result("steps(3); state()")
    protected.assert_recovered(1)


def test_user_buffers(start_job_pair):
    protected, assert_same_result = start_job_pair()
    protected.execute_on_all_ranks("""
        nccl.ncclMemAlloc(ctypes.byref(allocation := ctypes.c_uint64()), 4 * WORDS)
        handle = ctypes.c_uint64()
        nccl.ncclCommRegister(comm, allocation.value, 4 * WORDS, ctypes.byref(handle))
        cuda.cuMemcpyDtoD(allocation.value, x, 4 * WORDS)
        x = allocation.value
    """)
    assert_same_result("steps(2); rank and fault(x, 99); steps(2); state()")
    protected.assert_recovered(1)
    protected.execute_on_all_ranks(
        "nccl.ncclCommDeregister(comm, handle.value); nccl.ncclMemFree(x)"
    )


def test_a_fault_that_repeats_fails_every_rank(start_job):
    protected = start_job().join()
    protected.checkpoint()
    results = protected.run_on_all_ranks(
        "steps(2); rank and cuda.launch('always_fault'); steps(2); state()"
    )
    assert all(isinstance(each, dict) for each in results)
    assert wait_until(lambda: protected.events("refused", rank=1))[0]["kernel"] == "always_fault"


def test_a_rank_in_a_gap_fails_the_recovery_of_all(start_job):
    protected = start_job(**NO_CHECKPOINTS).join()
    protected.execute_on_all_ranks("steps(1); state()")
    protected.checkpoint()
    protected.run_on_rank(
        0, "cuda.cuLinkCreate(0, None, None, ctypes.byref(link := ctypes.c_void_p()))"
    )
    protected.run_on_rank(0, "cuda.status('cuLinkAddFile', link, 0, b'/missing', 0, None, None)")
    results = protected.run_on_all_ranks("rank and fault(); steps(2); state()")
    assert all(isinstance(each, dict) for each in results)
    assert not protected.events("recovered")


@pytest.mark.parametrize("nodes", [[2], [1, 1]])
def test_a_dead_peer_gives_an_error_instead_of_a_hang(start_job, nodes, rendezvous):
    protected = start_job(nodes=nodes, **(rendezvous if nodes[1:] else {})).join()
    protected.execute_on_all_ranks("steps(1); state()")
    protected.checkpoint()
    protected.run_on_rank(0, "steps(1)")
    os.kill(protected.pids[1], signal.SIGKILL)
    assert protected.run_on_rank(0, "state()") == ILLEGAL_ADDRESS
    assert protected.run_on_rank(0, "nccl.query_int('ncclCommGetAsyncError', comm)") == REMOTE_ERROR
    assert "has died" in protected.events("unprotected", rank=0)[0]["reason"]


def test_a_rank_with_nothing_outstanding_outlives_its_peer(start_job):
    protected = start_job().join()
    expected = protected.execute_on_all_ranks("steps(1); state()")[0]
    os.kill(protected.pids[1], signal.SIGKILL)
    wait_until(lambda: protected.events("unprotected", rank=0))
    assert protected.run_on_rank(0, "time.sleep(1); state()") == expected
    assert protected.run_on_rank(0, "steps(1)") == {"error": REMOTE_ERROR}


def test_the_survivors_of_a_dead_peer_can_still_send_to_each_other(start_job):
    protected = start_job(3).join()
    sent = protected.execute_on_all_ranks("steps(1); contents(x, WORDS)")[0]
    os.kill(protected.pids[2], signal.SIGKILL)
    wait_until(lambda: protected.events("unprotected", rank=0))
    assert protected.run_on_rank(0, "time.sleep(0.5); nccl.send(comm, x, WORDS, 2)") == {
        "error": REMOTE_ERROR
    }
    protected.send(0, "nccl.send(comm, x, WORDS, 1)")
    assert protected.run_on_rank(1, "nccl.receive(comm, y, WORDS, 0); contents(y, WORDS)") == sent
    assert protected.result(0) is None


def test_ranks_that_outlive_the_command_are_not_reported_as_failed(start_job_pair):
    protected, assert_same_result = start_job_pair(3)
    os.kill(protected.run_on_rank(0, "os.getppid()"), signal.SIGKILL)
    protected.children[0].wait()
    assert_same_result("time.sleep(0.2); steps(5); state()")


def test_jobs_that_share_no_communicator_recover_independently(start_job):
    protected = start_job(2)
    protected.execute_on_all_ranks("comm = nccl.join(nccl.create_id(), 1, 0)")
    protected.checkpoint()
    protected.execute_on_all_ranks("rank and fault(); steps(1); state()")
    wait_until(lambda: protected.events("recovered", rank=1))
    assert not protected.events("fault", rank=0)


def test_a_bad_argument_gets_its_error(start_job):
    assert start_job().join().run_on_rank(0, "nccl.send(comm, x, WORDS, 9)") == {
        "error": INVALID_ARGUMENT
    }


def test_dlsym_does_not_detect_the_shim_as_nccl(start_program):
    assert start_program()("hasattr(ctypes.CDLL(None), 'ncclAllReduce')") is False


def test_standby_communicators_are_freed_for_an_allocation_that_they_may_block(start_job):
    protected = start_job(FAKE_MEMORY=str(4 << 30)).join()
    protected.run_on_rank(0, "cuda.new('cuMemAlloc', 3 << 30)")
    protected.run_on_rank(0, "cuda.new('cuMemAlloc', 3500 << 20)")
    (event,) = wait_until(lambda: protected.events("unprotected", rank=0))
    assert "needs the GPU memory" in event["reason"]


def test_a_rank_cannot_be_suspended(start_job):
    protected = start_job().join()
    with pytest.raises(RequestRejectedError, match="NCCL"):
        protected.operate(0, "suspend")
    protected.execute_on_all_ranks("steps(1); state()")


def test_the_job_outlives_its_supervisor(start_job_pair):
    protected, assert_same_result = start_job_pair()
    os.kill(find_supervisor(protected.children[0].pid), signal.SIGKILL)
    assert_same_result("steps(20); state()")


def test_a_stopped_supervisor_does_not_block_a_ranks_fault(start_job):
    protected = start_job().join()
    protected.checkpoint()
    with stop_process(find_supervisor(protected.children[0].pid)):
        start_time = time.monotonic()
        assert protected.run_on_rank(0, "fault(); state()") == ILLEGAL_ADDRESS
        assert time.monotonic() - start_time < 60
    wait_until(lambda: len(protected.events("unprotected")) == 2)


def test_two_nodes_recover_together(start_job_pair, rendezvous):
    protected, assert_same_result = start_job_pair(3, nodes=[2, 1], **rendezvous)
    for faulting_rank in (2, 0):
        assert_same_result(f"steps(9); rank == {faulting_rank} and fault(x, 99); steps(9); state()")
    protected.assert_recovered(2)


@pytest.mark.parametrize("nodes", [[2], [1, 1]], ids=["one_node", "two_nodes"])
def test_a_daemon_that_outlives_the_job_does_not_keep_the_rendezvous_port(
    start_job, rendezvous, nodes
):
    protected = start_job(nodes=nodes, **rendezvous).join()
    protected.checkpoint()
    daemon_pids = protected.execute_on_all_ranks("os.posix_spawnp('sleep', ['sleep', '300'], {})")
    try:
        assert protected.finish() == [0] * len(nodes)
        host, port = rendezvous["CONCORDIA_RENDEZVOUS"].split(":")
        socket.create_server((host, int(port))).close()
        if len(nodes) == 1:  # c10d logs the loss of the store on any other node
            assert protected.stderr == ""
    finally:
        for pid in daemon_pids:
            os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("stopped_node", [0, 1])
def test_an_unresponsive_node_causes_a_refusal(start_job, rendezvous, stopped_node):
    protected = start_job(nodes=[1, 1], **rendezvous).join()
    protected.checkpoint()
    with stop_process(find_supervisor(protected.children[stopped_node].pid)):
        assert protected.run_on_rank(1 - stopped_node, "fault(); state()") == ILLEGAL_ADDRESS
        (refusal,) = wait_until(lambda: protected.events("refused"))
        assert "does not answer" in refusal["reason"]
    wait_until(lambda: protected.events("unprotected", "refused", rank=stopped_node))
    assert not protected.events("recovered")
