"""Step retry with vLLM's `mp` executor and two real worker processes, on the host."""

from . import host_platform  # noqa: F401  # isort: skip

import math
import os
from functools import partial
from random import Random
from unittest import mock

import numpy
import pytest
import torch
from concordia_retry import scrubber
from concordia_retry.errors import RetryRefusedError
from concordia_retry.wrapping import wrap_method
from concordia_vllm.tensor_parallel import worker as worker_module
from concordia_vllm.tensor_parallel.messages import Reply
from concordia_vllm.tensor_parallel.remote_workers import WorkerError

from .host_job import add_hook, call_ranks, get_retry, get_values, start_job
from .host_server import SEED_COUNT

RANK_COUNT = 2


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(scrubber, "PERIOD_SECONDS", 0.001)
        with start_job(tmp_path_factory, RANK_COUNT) as server:
            server.expected_tokens, server.expected_logprobs = server.serve_requests()
            yield server


def count_retries(server):
    return min(map(len, get_values(server, "retries")))


def inject_fault(gpu):
    gpu.inject_fault()


def test_the_ranks_use_only_nccl_and_see_no_false_mismatch(server):
    def get_switches(_, worker):
        is_custom = not worker.vllm_config.parallel_config.disable_custom_all_reduce
        return is_custom, os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"]

    assert call_ranks(server, get_switches) == [(False, "0")] * RANK_COUNT
    assert get_values(server, "retries") == get_values(server, "repairs") == [[]] * RANK_COUNT


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_faults_in_random_ranks_change_no_output(server, seed):
    random, retry_count = Random(seed), count_retries(server)
    for rank, point in enumerate(random.sample(["kernel", "collective", "kernel"], RANK_COUNT)):
        add_hook(server, rank, point, inject_fault, random.randrange(5, 30))
    # One more during a retry, which a rank that has already replied does not acknowledge.
    add_hook(server, random.randrange(RANK_COUNT), "acknowledged", inject_fault)
    server.assert_same_outputs()
    assert count_retries(server) >= retry_count + 2


def test_the_ranks_still_agree_on_unseeded_tokens_after_a_fault(server):
    def draw_and_fault(gpu):
        numpy.random.random()  # as in a step that only this rank had begun
        gpu.inject_fault()

    add_hook(server, 1, "collective", draw_and_fault)
    tokens, _ = server.serve_requests(is_seeded=False)
    assert {len(each) for each in tokens.values()} == {5}
    assert get_values(server, "repairs") == [[], []]


@pytest.mark.parametrize("is_silent", [False, True])
def test_logits_that_are_overwritten_in_one_rank_are_discarded(server, is_silent):
    def overwrite_logits(gpu):
        gpu.gathered.neg_()
        if not is_silent:  # by a peer's next step, whose fault shows later
            gpu.add_hook("synchronize", gpu.inject_fault)

    retry_count = count_retries(server)
    add_hook(server, 0, "gathered", overwrite_logits, 3)
    server.assert_same_outputs()
    assert count_retries(server) == retry_count + 1
    assert len(get_values(server, "repairs")[0]) == is_silent


def test_a_flipped_weight_bit_in_another_rank_is_repaired(server):
    def flip_bit(gpu, worker):
        if gpu.rank:
            list(worker.get_model().parameters())[-1].data.view(torch.int32)[7, 3] ^= 1 << 29

    call_ranks(server, flip_bit)
    server.assert_same_outputs()
    assert get_values(server, "repairs")[1] == ["the weights"]


def test_the_standby_is_pending_while_it_is_in_any_rank(server):
    def set_standby_time(gpu, seconds):
        gpu.standby_time = seconds if gpu.rank else 0

    workers = server.core.concordia_retry.workers
    for seconds, expected in (math.inf, True), (0, False):
        call_ranks(server, lambda gpu, _, seconds=seconds: set_standby_time(gpu, seconds))
        server.assert_same_outputs()
        assert workers.is_standby_pending() is expected


def test_one_ranks_new_tensor_brings_a_baseline_in_all(server):
    def allocate(gpu):
        gpu.workspace = torch.zeros(1000, device="cuda")

    def count_baselines():
        return call_ranks(server, lambda gpu, _: len(gpu.baselines))

    expected_counts = [each + 1 for each in count_baselines()]
    add_hook(server, 1, "collective", allocate, 7)
    server.assert_same_outputs()
    assert count_baselines() == expected_counts


def test_a_baseline_that_a_rank_must_postpone_is_requested_again(server):
    def allocate_and_postpone(gpu, worker):
        def hold_tensors_once(original):
            del retry.prepare_baseline
            with mock.patch.object(worker_module, "holds_step_tensors", return_value=True):
                return original()

        retry = get_retry(worker)
        wrap_method(retry, "prepare_baseline", hold_tensors_once)
        if gpu.rank:
            gpu.second_workspace = torch.zeros(3000, device="cuda")
            retry._is_inspection_due = True
        retry._is_check_due = lambda: False  # every summary of allocations has been seen before

    call_ranks(server, allocate_and_postpone)
    server.assert_same_outputs()
    call_ranks(server, lambda _, worker: delattr(get_retry(worker), "_is_check_due"))
    add_hook(server, 0, "collective", inject_fault)
    server.assert_same_outputs()


def test_a_call_that_fails_in_the_workers_leaves_the_engine_serving(server):
    def load_missing_file(failing_ranks, gpu, _):
        if gpu.rank in failing_ranks:
            raise FileNotFoundError("no such adapter")

    for failing_ranks in [1], [0], [0, 1]:
        with pytest.raises(RuntimeError, match="Worker failed with error 'no such adapter'"):
            call_ranks(server, partial(load_missing_file, failing_ranks))
    server.assert_same_outputs()


def test_no_rank_requests_a_baseline_while_one_ranks_log_is_full(server):
    def fill_log(gpu, _):
        gpu.has_journal, gpu.is_log_full = True, bool(gpu.rank)

    call_ranks(server, fill_log)
    server.assert_same_outputs()
    assert get_values(server, "rejected_baseline_count") == [0, 0]
    add_hook(server, 1, "collective", lambda gpu: setattr(gpu, "is_log_full", False), 3)
    server.assert_same_outputs()
    assert call_ranks(server, lambda gpu, _: gpu.get_step_status()) == [0, 0]


def test_one_ranks_refusal_is_every_ranks(server):
    def allocate_and_fault(gpu):
        gpu.table = torch.zeros(2000, device="cuda")
        gpu.inject_fault()

    add_hook(server, 1, "collective", allocate_and_fault, 7)
    with pytest.raises(RetryRefusedError, match=r"rank 1: .* after the last baseline"):
        server.serve_requests()
    assert all(get_values(server, "refusals"))


def test_one_ranks_exception_ends_the_step_without_the_other_replies(server):
    workers = server.core.concordia_retry.workers
    later_step = server.core.model_executor.collective_rpc(lambda _: None, non_block=True)
    workers._is_fault_reported = False  # the refusal has left it set
    with pytest.raises(WorkerError, match="rank 1: out of memory"):
        workers.aggregate([Reply(), Reply(error="out of memory")])
    assert isinstance(later_step.exception(0), WorkerError)
    assert not workers.is_fault_pending()  # a request would find the refused fault
