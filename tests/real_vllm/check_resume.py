"""Requests that are added with earlier output, and the ledger that chooses what to submit."""

from collections import Counter
from concurrent.futures import Future
from importlib.util import find_spec
from random import Random
from unittest.mock import Mock

import pytest
import torch
from concordia_vllm.restart import resume
from concordia_vllm.restart.errors import RestartRefusedError
from concordia_vllm.restart.ledger import PROBE_TOKEN_COUNT, RequestLedger
from concordia_vllm.restart.utility_calls import CallTracker
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.output import CachedRequestData, NewRequestData, SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason

from .engine import Engine, FakeGrammar, Settings
from .model import generate_tokens

PROMPT = list(range(100, 110))


def create_request(request_id, **parameters):
    sampling = SamplingParams(**{"max_tokens": 40} | parameters)
    return EngineCoreRequest(request_id, PROMPT, None, sampling, None, 0.0, None, None, None)


def compile_grammar(request):
    request.structured_output_request.grammar = future = Future()
    future.set_result(FakeGrammar())


def resume_request(engine, token_ids, is_structured):
    engine.core.structured_output_manager.grammar_init = compile_grammar
    structure = StructuredOutputsParams(regex=".*") if is_structured else None
    resume._resume_requests(engine.core, {"resumed": token_ids})
    request, _ = resume._preprocess_request(
        type(engine.core).preprocess_add_request,
        engine.core,
        create_request("resumed", structured_outputs=structure),
    )
    engine.core.add_request(request)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("is_structured", [False, True])
@pytest.mark.parametrize("token_count", [1, 17, 39])
def test_resumed_request_generates_the_remaining_tokens(is_async, is_structured, token_count):
    engine = Engine(Settings(is_async), Random(0))
    expected = generate_tokens(PROMPT, 40, (None,), is_structured)
    for _ in range(2):  # the second time, the prefix cache has its output too
        resume_request(engine, expected[:token_count], is_structured)
        engine.run_until_idle()
        assert engine.tokens.pop("resumed") == expected[token_count:]
        engine.finish_reasons.clear()
    engine.assert_no_leaks()


def test_output_that_the_grammar_rejects_is_an_error():
    with pytest.raises(ValueError, match="rejects its earlier output"):
        resume_request(Engine(Settings(False), Random(0)), [1], is_structured=True)


def create_ledger(request_ids, **parameters):
    ledger = RequestLedger()
    for request_id in request_ids:
        ledger.add_request(create_request(request_id, **parameters), is_submitted=True)
    return ledger


def test_requests_that_progress_between_deaths_are_never_suspects():
    ledger = create_ledger("ab", max_tokens=100, prompt_logprobs=1)
    for death_count in range(1, 6):
        ledger.record_outputs([EngineCoreOutput(each, [7] * PROBE_TOKEN_COUNT) for each in "ab"])
        assert ledger.record_death(is_external=False) is None
        (request, token_ids), _ = ledger.take_submissions()
        assert token_ids == [7] * PROBE_TOKEN_COUNT * death_count
        assert request.sampling_params.prompt_logprobs is None


def run_search(ledger, is_fatal, is_external=False):
    """Runs the ledger's requests to their end, on engines that die if `is_fatal(positions)`.

    Returns the isolated ids, and the counts of deaths and of clients' requests that ran as probes.
    """
    isolated_ids, death_count, probe_count, token_counts = [], 0, 0, Counter()
    expected = {key: entry.request.params.max_tokens for key, entry in ledger.entries.items()}
    positions, limits = dict.fromkeys(expected, 0), dict(expected)  # of requests in the engine
    while ledger.entries:
        for request, token_ids in ledger.take_submissions():
            key, limit = request.request_id, request.params.max_tokens
            assert key not in positions and request.params.min_tokens <= limit
            positions[key], limits[key] = len(token_ids), limit
            probe_count += limit < expected.get(key, 0)
        assert positions, "the engine is idle while requests are held"
        if is_fatal(positions):
            death_count, positions = death_count + 1, {}
            if request := ledger.record_death(is_external):
                isolated_ids.append(request.request_id)
                ledger.remove_request(request.request_id)
        for key in list(positions):
            positions[key] += 1
            output = EngineCoreOutput(key, [7])
            if positions[key] == limits[key]:
                del positions[key]
                output.finish_reason = FinishReason.LENGTH
            ledger.record_outputs([output])
            token_counts[key] += 1
            if key in expected:
                assert (output.finish_reason is not None) == (token_counts[key] == expected[key])
    assert all(token_counts[key] == expected[key] for key in expected.keys() - isolated_ids)
    return isolated_ids, death_count, probe_count


@pytest.mark.parametrize(("is_external", "expected_death_count"), [(False, 3), (True, 5)])
def test_a_poison_request_is_found_with_few_probes(is_external, expected_death_count):
    for random in map(Random, range(20)):
        poison_id, position = str(random.randrange(100)), random.randrange(30)
        isolated_ids, death_count, probe_count = run_search(
            create_ledger(map(str, range(100)), min_tokens=20),
            lambda positions, key=poison_id, position=position: positions.get(key) == position,
            is_external,
        )
        assert (isolated_ids, death_count) == ([poison_id], expected_death_count)
        assert probe_count <= 10 + is_external


@pytest.mark.parametrize("request_count", [1, 5, 100])
def test_engines_that_die_with_any_request_get_none_isolated(request_count):
    """From a random step, several engines in a row die within the length of a probe."""
    for random in map(Random, range(20)):
        steps = [False] * random.randrange(20) + [True]
        for _ in range(random.randrange(1, 6)):
            steps += [False] * random.randrange(3) + [True]
        outcomes, ledger = iter(steps), create_ledger(map(str, range(request_count)))
        isolated_ids, death_count, probe_count = run_search(
            ledger, lambda _, outcomes=outcomes: next(outcomes, False)
        )
        assert (isolated_ids, death_count) == ([], sum(steps))
        assert probe_count <= 10


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        (["sleep"], "asleep"),
        (["sleep", "wake_up"], "asleep"),
        (["sleep", "wake_up", "is_sleeping"], None),
        (["pause_scheduler"], "paused"),
        (["pause_scheduler", "resume_scheduler", "is_sleeping", "reset_prefix_cache"], None),
        (["a_future_method", "wake_up", "is_sleeping"], "a_future_method"),
    ],
)
def test_restart_is_refused_unless_the_engine_state_is_reproducible(calls, reason):
    """Each `is_sleeping` call returns False."""
    state = CallTracker()
    for method in calls:
        state.record_call(method)
        if method == "is_sleeping":
            state.record_awake(state.pause_count)
    if reason:
        with pytest.raises(RestartRefusedError, match=reason):
            state.check_restart()
    else:
        state.check_restart()


@pytest.mark.parametrize("method", ["sleep", "pause_scheduler"])
def test_an_is_sleeping_reply_does_not_cancel_a_later_pause(method):
    state = CallTracker()
    pause_count = state.pause_count
    state.record_call(method)
    state.record_awake(pause_count)
    assert state.is_paused


@pytest.mark.skipif(not find_spec("vllm.v1.worker.gpu_model_runner"), reason="no V1 runner")
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("resumed_count", [0, 3])
def test_partial_prefills_consume_no_noise_of_a_cpu_generator(monkeypatch, is_async, resumed_count):
    """The V1 runner's own `_update_states`, with random preemptions. Under asynchronous scheduling
    it replaces a request's list of output tokens after each.
    """
    from vllm.v1.worker import gpu_model_runner as module

    monkeypatch.setattr(module, "get_pp_group", Mock)
    monkeypatch.setattr(module, "CachedRequestState", module.CachedRequestState)  # undoes the hook
    runner = type("Runner", (Mock,), {"_update_states": module.GPUModelRunner._update_states})(
        requests={},
        device="cpu",
        use_async_scheduling=is_async,
        input_batch=Mock(req_id_to_index={}, generators={}),
        **dict.fromkeys(("speculative_config", "use_async_spec_decode", "is_pooling_model")),
        uses_xdrope_dim=0,
    )
    resume._wrap_v1_runner(runner, 7)

    def draw_noise(generator):
        return torch.empty(7).exponential_(generator=generator).tolist()

    reference, random, token_ids = torch.Generator().manual_seed(5), Random(0), [1] * resumed_count
    expected = [draw_noise(reference) for _ in range(40)]
    step = SchedulerOutput.make_empty()
    data = NewRequestData("a", PROMPT, [], SamplingParams(seed=5), None, ([],), 0, None)
    data.prefill_token_ids, step.scheduled_new_reqs = PROMPT + token_ids, [data]
    runner.input_batch.add_request = lambda state: runner.input_batch.generators.update(
        {0: state.generator}
    )
    while len(token_ids) < len(expected):
        runner._update_states(step)
        state = runner.requests["a"]
        noise = draw_noise(state.generator)
        if random.random() < 0.5:  # a partial prefill, as in `_bookkeeping_sync`
            state.generator.set_offset(state.generator.get_offset() - 4)
        else:
            assert noise == expected[len(token_ids)]
            token_ids.append(1)
            state.output_token_ids.append(1)
        step = SchedulerOutput.make_empty()
        if random.random() < 0.3:
            step.scheduled_cached_reqs = CachedRequestData(
                ["a"], {"a"}, [], {"a": PROMPT + token_ids}, [([],)], [0], [len(token_ids)]
            )
