"""Damage to weights, KV and outputs that no fault has shown yet."""

import random
import sys
from functools import partial
from itertools import pairwise
from types import SimpleNamespace as Namespace

import pytest
import torch
from concordia_retry import outputs, scrubber, shim
from concordia_retry.errors import OutputDamagedError, RetryRefusedError

from tests.fakes.vllm.runner import RUNNER_MODULE


def flip_weight_bit(server, index=36):
    server.runner.get_model().parameters()[0][index] ^= 4


def flip_kv_bit(server):
    server.runner.kv_rows[1, 1, 2] ^= 1


@pytest.mark.parametrize(
    ("flip_bit", "description"),
    [
        (flip_weight_bit, "the weights"),  # after the last whole vector
        (partial(flip_weight_bit, index=9), "the weights"),
        (flip_kv_bit, "the KV pool"),
    ],
)
def test_corruption_while_idle_is_repaired_before_it_changes_an_output(
    start_server, gpu, expected, is_async, flip_bit, description
):
    server = start_server({"is_async": is_async})
    server.run_steps(3)
    flip_bit(server)
    server.run_steps(1, step_seconds=scrubber.PERIOD_SECONDS)
    assert server.finish_requests() == expected
    assert gpu.repairs == [description]


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("flip_bit", [flip_weight_bit, flip_kv_bit])
def test_corruption_is_found_within_one_period_and_empties_the_prefix_cache(
    start_server, gpu, monkeypatch, flip_bit, seed
):
    monkeypatch.setattr(scrubber, "_CHUNK_BYTES", 16)
    generator, server = random.Random(seed), start_server({"is_async": False})
    server.run_steps(2, step_seconds=generator.uniform(0, 8))
    flip_bit(server)
    cuts = [0, *sorted(generator.uniform(0, 8) for _ in range(3)), scrubber.PERIOD_SECONDS + 0.01]
    for start, end in pairwise(cuts):
        if not gpu.repairs:
            server.run_steps(1, step_seconds=end - start)
    assert len(gpu.repairs) == len(gpu.retries) == 1
    blocks = server.core.scheduler.kv_cache_manager.block_pool.blocks
    assert not any(each.block_hash for each in blocks)


def test_a_baseline_that_holds_corrupted_weights_is_refused(start_server, gpu):
    server = start_server({"is_async": False})
    server.run_steps(1)
    flip_weight_bit(server)
    server.runner.constant = gpu.allocate(4096)
    with pytest.raises(RetryRefusedError, match="corrupted before the last baseline"):
        server.run_steps(1, step_seconds=scrubber.PERIOD_SECONDS)


def test_corruption_that_cannot_be_repaired_gives_no_output(start_server, gpu, monkeypatch):
    server = start_server({"is_async": False})
    monkeypatch.setattr(shim, "start_repair", gpu.repairs.append)
    flip_weight_bit(server)
    with pytest.raises(OutputDamagedError, match="could not be repaired"):
        server.run_steps(1, step_seconds=scrubber.PERIOD_SECONDS)


@pytest.mark.parametrize("change", ["call", "other_thread", "sleep"])
def test_intended_changes_are_not_corruption(start_server, gpu, change):
    server = start_server({"is_async": False})
    server.run_steps(2)

    def update_weights():
        flip_weight_bit(server)
        gpu.has_journal = True

    if change == "call":
        server.core.collective_rpc(update_weights)
    elif change == "other_thread":
        update_weights()
    else:
        server.executor.sleep()
        server.runner.kv_rows.zero_()
        server.executor.wake_up()
    server.run_steps(3, step_seconds=scrubber.PERIOD_SECONDS)
    assert not gpu.repairs


OUTPUT_GETTERS = {
    "tokens": lambda output: output.sampled_token_ids,
    "token_scores": lambda output: output.prompt_token_id_logprobs_dict["second"],
    "token_counts": lambda output: output.num_sampled_tokens_np,
    **{
        f"logprobs{index}": lambda output, index=index: output.logprobs_tensors[index]
        for index in range(3)
    },
    **{
        f"prompt_logprobs{index}": (
            lambda output, index=index: output.prompt_logprobs_dict["second"][index]
        )
        for index in range(3)
    },
}


@pytest.mark.parametrize("has_fault", [False, True])
@pytest.mark.parametrize("name", OUTPUT_GETTERS)
def test_a_damaged_output_is_never_returned(start_server, gpu, expected, name, has_fault):
    server = start_server()
    server.run_steps(1)
    OUTPUT_GETTERS[name](server.core.batch_queue[0][0].async_output)[-1] -= 1
    gpu.has_latent_fault = has_fault
    if has_fault:
        server.run_steps(1, step_seconds=0)  # no inspection, which would show the fault too
        assert server.finish_requests() == expected
        assert len(gpu.retries) == 1
    else:
        with pytest.raises(OutputDamagedError):
            server.run_steps(1)
        assert not any(server.outputs.values())


@pytest.mark.parametrize("name", OUTPUT_GETTERS)
def test_a_write_to_pinned_memory_after_the_check_has_no_effect(start_server, gpu, expected, name):
    server = start_server()
    server.run_steps(1)
    pinned = OUTPUT_GETTERS[name](server.core.batch_queue[0][0].async_output)

    def overwrite_output():
        pinned[:] = 0

    gpu.add_hook("wait", overwrite_output, 1)  # in the base class's get_output
    assert server.finish_requests() == expected
    assert not pinned.any()


def test_an_output_that_is_damaged_before_its_copy_is_never_returned(start_server, gpu):
    start_server()
    token_ids = torch.tensor([[5]])
    gpu.add_hook("copy", token_ids.zero_)
    output = sys.modules[RUNNER_MODULE].AsyncOutput(
        model_runner_output=Namespace(
            prompt_logprobs_dict={"first": None}, prompt_token_id_logprobs_dict={}
        ),
        sampler_output=Namespace(sampled_token_ids=token_ids, logprobs_tensors=None),
        num_sampled_tokens=torch.ones(1, dtype=torch.int32),
        gpu=gpu,
    )
    with pytest.raises(OutputDamagedError):
        output.get_output()
    output.sampled_token_ids[:] = 5
    assert output.get_output().token_ids == [[5]]


def test_the_ring_of_checksums_wraps_around(start_server, expected, monkeypatch):
    monkeypatch.setattr(outputs, "_RING_LENGTH", 18)  # the steps have 13, then 5 each
    assert start_server().finish_requests() == expected
