"""Faults while a job creates its communicators, and before its first checkpoint."""

import random
import time

import pytest

from tests.conftest import wait_until
from tests.fakes import fake_driver
from tests.support.console_sources import FREEZE_CLOCK, NO_CHECKPOINTS, UNFREEZE_CLOCK

CUDA_ERROR, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 1, 4, 5, 6


def create_join_source(job):
    return f"comm = nccl.join({job.run_on_rank(0, 'nccl.create_id()')!r}, size, rank)"


@pytest.mark.parametrize("seed", range(6))
def test_a_fault_at_a_random_moment_changes_nothing(start_job, seed):
    """The ranks arrive at different times. Odd seeds take checkpoints."""
    generator = random.Random(seed)
    rank_count = generator.choice([2, 3])
    options = {"FAKE_NCCL_CREATION_MS": "100"} | ({} if seed % 2 else NO_CHECKPOINTS)
    baseline, protected = start_job(rank_count, nodes=[]), start_job(rank_count, **options)
    source = create_join_source(protected)
    for rank in protected.ranks:
        delay = generator.uniform(0, 0.1)
        protected.send(rank, f"time.sleep({delay}); {source}; steps(20); state()")
    client, status = protected.find_status(generator.randrange(rank_count))
    time.sleep(generator.uniform(0, 0.3))
    client.inject(status.pid)
    results = [protected.result(rank) for rank in protected.ranks]
    assert results == baseline.join().execute_on_all_ranks("steps(20); state()")
    wait_until(lambda: protected.events("recovered"))
    source = "rank or fault(x, 99); steps(3); state()"
    assert protected.execute_on_all_ranks(source) == baseline.execute_on_all_ranks(source)
    assert not protected.events("refused", "unprotected")


@pytest.mark.parametrize("first_rank", [0, 1])
def test_a_creation_that_fails_in_a_faulted_context_is_recovered(start_job_pair, first_rank):
    """Rank 1's call in the dead instance never returns. The job has a communicator already."""
    protected, assert_same_result = start_job_pair(has_checkpoint=False, **NO_CHECKPOINTS)
    assert_same_result("steps(3); state()")
    source = create_join_source(protected)
    sources = [f"fault(x, 99); {source}", source]
    protected.send(first_rank, sources[first_rank])
    protected.send(1 - first_rank, f"time.sleep(0.2); {sources[1 - first_rank]}")
    assert [protected.result(rank) for rank in protected.ranks] == [None, None]
    assert_same_result("steps(3); state()")
    protected.assert_recovered(1)
    assert_same_result("nccl.ncclCommDestroy(comm); state()")
    assert protected.finish() == [0]


@pytest.mark.parametrize("is_peer_late", [False, True])
def test_a_refusal_ends_the_creation_in_every_rank(start_job, is_peer_late):
    protected = start_job(**NO_CHECKPOINTS)
    source = create_join_source(protected)
    if not is_peer_late:
        protected.send(1, source)
    protected.run_on_rank(
        0, "cuda.cuLinkCreate(0, None, None, ctypes.byref(link := ctypes.c_void_p()))"
    )
    protected.run_on_rank(0, "cuda.status('cuLinkAddFile', link, 0, b'/missing', 0, None, None)")
    assert protected.run_on_rank(0, f"fault(); {source}") == {"error": CUDA_ERROR}
    assert "linked" in wait_until(lambda: protected.events("refused", rank=0))[0]["reason"]
    if is_peer_late:
        protected.send(1, source)
    assert protected.result(1) == {"error": REMOTE_ERROR}
    assert "its job" in wait_until(lambda: protected.events("unprotected", rank=1))[0]["reason"]
    assert isinstance(protected.run_on_rank(1, "state()"), str)


def test_a_peer_under_another_supervisor_opens_a_gap(start_job):
    protected = start_job(nodes=[1, 1]).join()
    wait_until(lambda: "not known to be under" in (protected.find_status(0)[1].reason or ""))


def test_only_the_first_creation_waits_for_a_peer_under_another_supervisor(start_job):
    """A second wait would never time out while the clock is frozen."""
    job = start_job(nodes=[1, 1], **fake_driver.get_preload_environment("frozen_clock")).join()
    source = f"{FREEZE_CLOCK}; {create_join_source(job)}; {UNFREEZE_CLOCK}; bool(comm)"
    assert job.run_on_all_ranks(source) == [True, True]


def test_a_creation_does_not_invalidate_a_capture(start_job):
    """The caller is in relaxed mode, so NCCL may wait for a stream during a global capture."""
    protected = start_job(1, FAKE_NCCL_STREAM_SYNC="1")
    source = f"""
        stream, graph = cuda.new("cuStreamCreate", 1), ctypes.c_void_p()
        cuda.cuStreamBeginCapture(stream, 0); cuda.launch("mix", x, y, WORDS, 1, stream=stream)
        cuda.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(2)))
        {create_join_source(protected)}
        cuda.status("cuStreamEndCapture", stream, ctypes.byref(graph))
    """
    assert protected.run_on_rank(0, source) == 0
    assert not protected.events("gap", "unprotected")


def test_a_creation_error_is_returned_and_keeps_the_context(start_job):
    protected = start_job(1)
    expected = protected.run_on_rank(0, "state()")
    assert protected.run_on_rank(0, "nccl.join(nccl.create_id(), 9, 0)") == {
        "error": INVALID_ARGUMENT
    }
    assert protected.run_on_rank(0, "state()") == expected
    assert not protected.events("fault")


def test_a_creation_fits_the_stack_whatever_the_default_for_threads(start_job):
    """2 MiB is the default under `ulimit -s unlimited`."""
    protected = start_job(1, FAKE_NCCL_STACK_BYTES=str(3 << 20))
    source = f"""
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_attr_init(attributes), libc.pthread_attr_setstacksize(attributes, 2 << 20)
        libc.pthread_setattr_default_np(attributes)
        {create_join_source(protected)}; nccl.query_int("ncclCommCount", comm)
    """
    assert protected.run_on_rank(0, source) == 1


def test_a_creation_fails_with_no_crash_if_nccl_cannot_be_cloned(start_job):
    protected = start_job(1)
    source = create_join_source(protected)  # binds the program's NCCL to the first instance
    expected = protected.run_on_rank(0, "state()")
    protected.run_on_rank(0, "fault(); state()")
    set_limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    assert protected.run_on_rank(0, f"{set_limit}; {source}") == {"error": INVALID_USAGE}
    assert protected.run_on_rank(0, "state()") == expected
