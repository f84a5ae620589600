"""Step retry with SGLang's scheduler, radix cache, model runner and sampler, on the host."""

from .host_platform import GPU  # isort: skip

import gc
import os
from itertools import count
from operator import attrgetter
from random import Random

import numpy
import pytest
import torch
from concordia_retry import kv_pool, scrubber, supervisor
from concordia_retry.errors import RetryRefusedError, UnsupportedError
from concordia_sglang import retry, support
from sglang.srt.managers import io_struct
from torch.utils._pytree import tree_leaves

from .server import VOCABULARY_SIZE, Grammar, Server, create_request, parse_options, write_model

SEED_COUNT = int(os.environ.get("SCHEDULER_SEED_COUNT", "6"))
SHARED_PREFIX = list(range(20, 29))
# Without `top_k`, the token that a seed gives depends on the other requests in the batch.
SEEDED = {"sampling_seed": 5, "top_k": 50}
LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [3, 4]}
REQUESTS = {  # prompt length, sampling parameters and other fields
    "greedy": (3, {"temperature": 0}, {}),
    "seeded": (6, {"top_p": 0.9}, {}),
    "penalties": (2, {"frequency_penalty": 2, "logit_bias": {"7": 6}}, {}),
    "structured": (4, {}, {}),
    "chunked": (50, {"temperature": 0}, LOGPROBS),
    "prompt_logprobs": (30, {"temperature": 0}, LOGPROBS | {"logprob_start_len": 0}),
    "salted": (3, {"temperature": 0}, {"cache_salt": "salt"}),
}


def create_requests(*names):
    requests = []
    for index, (name, (length, sampling, fields)) in enumerate(REQUESTS.items()):
        prompt = SHARED_PREFIX + Random(index).choices(range(VOCABULARY_SIZE), k=length)
        if name in names or not names:
            requests.append(create_request(name, prompt, SEEDED | sampling, **fields))
    return requests


def flatten(responses):
    return {
        (request_id, name): tree_leaves(values)
        for request_id, response in responses.items()
        for name, values in response.items()
    }


def is_expected(responses, expected):
    """Compares the requests that `responses` has."""
    assert responses
    return flatten(responses) == {
        key: each for key, each in expected.items() if key[0] in responses
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_model(directory := tmp_path_factory.mktemp("model"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        GPU.install(monkeypatch)
        GPU.install_clock(monkeypatch, retry)
        server = Server(directory, os.environ.get("SCHEDULER_OPTIONS", "").replace("~", "="), GPU)
        gc.freeze()  # so that the adapter's collections are quick
        yield server


@pytest.fixture(scope="module")
def expected(server):
    responses = flatten(server.serve(create_requests()))
    assert all(len(responses[name, "output_ids"]) == 8 for name in REQUESTS)
    server.expected_call_count = server.mode.call_count
    return {key: pytest.approx(values, abs=1e-3) for key, values in responses.items()}


def test_steps_leave_no_new_tensor_and_no_false_mismatch(server, expected, monkeypatch):
    monkeypatch.setattr(scrubber, "PERIOD_SECONDS", 0.001)
    monkeypatch.setattr(retry, "_MAX_INSPECTION_INTERVAL_SECONDS", 0)
    assert flatten(server.serve(create_requests())) == expected
    assert (GPU.gap_reasons, GPU.repairs, GPU.retries) == ([], [], [])


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_faults_that_overwrite_all_memory_change_no_output(server, expected, seed):
    random = Random(seed)
    GPU.random.seed(seed)
    for _ in range(3):
        GPU.add_hook(
            "operator", GPU.inject_fault, random.randrange(server.expected_call_count // 3)
        )
    assert flatten(server.serve(create_requests())) == expected
    assert GPU.retries


def run_at_step(step_index, action):
    """Returns a callback that runs `action` at its call with that index."""
    indices = count()
    return lambda _: next(indices) == step_index and action()


def test_a_fault_is_survived_once_a_full_log_has_space(server, expected, monkeypatch):
    def before_forward(_):
        index = next(indices)
        GPU.is_log_full = index < 4
        if index == 7:
            assert not GPU.is_gap_open
            GPU.inject_fault()

    indices = count()
    monkeypatch.setattr(GPU, "is_log_full", True)
    assert flatten(server.serve(create_requests(), before_forward=before_forward)) == expected
    assert (GPU.rejected_baseline_count, len(GPU.retries)) == (1, 1)


def test_intact_kv_is_not_computed_again(server, expected, monkeypatch):
    monkeypatch.setattr(GPU, "kv_damage_bytes", 0)
    responses = server.serve(
        create_requests("chunked"), before_forward=run_at_step(6, GPU.inject_fault)
    )
    assert is_expected(responses, expected)
    assert len(GPU.retries) == 1
    discarded_token_count = 2 + server.scheduler.page_size
    assert server.computed_token_count <= len(SHARED_PREFIX) + 50 + 7 + discarded_token_count


@pytest.mark.parametrize("is_verified", [True, False])
def test_overwritten_kv_changes_outputs_only_without_verification(
    server, expected, monkeypatch, is_verified
):
    def overwrite_kv():
        server.runner.token_to_kv_pool.v_buffer[0][8:16] *= -20
        GPU.inject_fault()

    monkeypatch.setattr(GPU, "kv_damage_bytes", 0)
    if not is_verified:
        monkeypatch.setattr(scrubber, "PERIOD_SECONDS", float("inf"))
        states = lambda pool, _: numpy.full(pool.slot_count, kv_pool.WRITTEN)  # noqa: E731
        monkeypatch.setattr(kv_pool.KVPool, "verify_slots", states)
    responses = server.serve(create_requests("greedy"), before_forward=run_at_step(4, overwrite_kv))
    assert (is_expected(responses, expected)) == is_verified


@pytest.mark.parametrize("name", ["next_token_ids", "logits_output.next_token_top_logprobs_idx"])
def test_an_output_that_the_next_step_overwrites_is_not_returned(server, expected, name):
    def overwrite_output():
        tree_leaves(attrgetter(name)(server.scheduler.inflight_steps.oldest().result))[0].add_(1)
        GPU.has_latent_fault = True

    responses = server.serve(
        create_requests("chunked"), before_forward=run_at_step(4, overwrite_output)
    )
    assert is_expected(responses, expected)
    assert len(GPU.retries) == 1


def test_a_fault_after_the_sampling_barrier_repeats_no_grammar_token(server, expected, monkeypatch):
    monkeypatch.setattr(Grammar, "on_token", staticmethod(run_at_step(3, GPU.inject_fault)))
    assert is_expected(server.serve(create_requests("structured")), expected)
    assert len(GPU.retries) == 1


def test_a_flipped_weight_bit_is_repaired(server, expected, monkeypatch):
    def flip_bit():
        server.runner.model.lm_head.weight.data.view(torch.int32)[7, 3] ^= 1 << 30

    monkeypatch.setattr(scrubber, "PERIOD_SECONDS", 0.001)
    responses = server.serve(create_requests("greedy"), before_forward=run_at_step(3, flip_bit))
    assert is_expected(responses, expected)
    assert GPU.repairs == ["the weights"]


@pytest.mark.parametrize("is_decoding", [False, True])
def test_a_poison_request_fails_alone_and_is_quarantined(
    server, expected, monkeypatch, is_decoding
):
    def inject_fault(batch):
        has_poison = any(each.rid == "salted" for each in batch.reqs)
        if has_poison and batch.forward_mode.is_decode() == is_decoding:
            GPU.inject_fault()

    events = []
    monkeypatch.setattr(supervisor, "report_event", lambda event, **_: events.append(event))
    rounds = create_requests("salted", "greedy", "seeded"), create_requests("salted")
    responses = server.serve(*rounds, before_forward=inject_fault)
    assert responses.pop("salted")["error"] == [500, 500]
    assert responses.keys() == {"greedy", "seeded"}
    assert is_expected(responses, expected)
    assert events[-2:] == ["isolated", "quarantined"]


def test_a_constant_that_a_step_creates_is_saved_or_else_refused(server, monkeypatch):
    constants = []

    def create_constant():
        constants.append(torch.ones(1000, device="cuda"))

    server.serve(create_requests("greedy"), before_forward=run_at_step(1, create_constant))
    assert GPU.gap_reasons == [
        "1 tensors of 4000 bytes in all were allocated after the last baseline"
    ]
    action = run_at_step(1, lambda: (create_constant(), GPU.inject_fault()))
    with pytest.raises(RetryRefusedError, match="1 tensors of 4000 bytes"):
        server.serve(create_requests("greedy"), before_forward=action)


def test_an_unsupported_request_changes_to_exact_replay(server, expected):
    def send_message():
        server.pending_messages.append(io_struct.SlowDownReqInput(forward_sleep_time=None))
        GPU.add_hook("disable", GPU.inject_fault)

    responses = server.serve(create_requests("greedy"), before_forward=run_at_step(3, send_message))
    assert is_expected(responses, expected)
    assert GPU.disabled_reason.endswith("does not support the request SlowDownReqInput")
    assert len(GPU.retries) == 1


def test_only_listed_features_are_supported(server, monkeypatch):
    for option in "--tp-size=2", "--enable-lora", "--disable-overlap-schedule", "--kv-canary=log":
        with pytest.raises(UnsupportedError, match=option.partition("=")[0]):
            support.check_arguments(parse_options("model", option))
    support.check_arguments(parse_options("model", "--port=1 --enable-metrics --api-key=key"))
    beam_request = create_request("beam", [1], {"beam_width": 2})
    assert support.find_unsupported_feature(beam_request) == "a request with beam_width"
    monkeypatch.setattr(server.runner, "attn_backend", object())
    with pytest.raises(UnsupportedError, match="try --attention-backend"):
        support.check_scheduler(server.scheduler)
    monkeypatch.setattr("sglang.version.__version__", "1.1.0")
    with pytest.raises(UnsupportedError, match=r"not 1\.1\.0"):
        support.check_version()
