"""Isolation of requests that cause faults, against vLLM's scheduler."""

from itertools import pairwise
from random import Random

import pytest
from concordia_retry.errors import RetryRefusedError
from concordia_retry.isolation import (
    BATCH_LIMIT_SECONDS,
    EARLY_TRIAL_SECONDS,
    MAX_FAULTS_WITHOUT_STEP,
    STANDBY_TIMEOUT_SECONDS,
)
from concordia_retry.quarantine import QUARANTINE_SECONDS

from .engine import CLOCK, MAX_BATCH_REQUESTS, STEP_SECONDS, Engine, Settings
from .model import generate_tokens

TOKEN_COUNT = 30
REBUILD_SECONDS = 5.0
POISON_PROMPT = list(range(100, 140))
# Each gets the positions of the poison request that a step computes.
POISON_KINDS = {
    "first_chunk": lambda positions: 0 in positions,
    "last_chunk": lambda positions: 35 in positions,
    "one_token": lambda positions: 45 in positions,
    "from_a_token_on": lambda positions: positions.stop > 50,
    "decode_only": lambda positions: len(positions) == 1 and positions.start > 44,
}
VARIANTS = {
    "default": {},
    "no_prefix_caching": {"has_prefix_caching": False},
    "small_pool": {"block_count": 30},
    "priority": {"policy": "priority"},
    "slow_rebuild": {"rebuild_seconds": REBUILD_SECONDS},
    "no_standby": {"rebuild_seconds": REBUILD_SECONDS, "has_standby": False},
}

pytestmark = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


def create_engine(is_async, innocent_count, seed=0, **settings):
    engine = Engine(Settings(is_async, **settings), Random(seed))
    for index in range(innocent_count):
        engine.add_request(str(index), [index + 1] * 5, TOKEN_COUNT, is_structured=index == 1)
    return engine


def add_poison(engine, kind, request_ids=("poison",)):
    for index, request_id in enumerate(request_ids):
        engine.add_request(request_id, [index, *POISON_PROMPT[1:]], TOKEN_COUNT)
    engine.executor.is_faulting_batch = lambda batch: any(
        POISON_KINDS[kind](positions) for key, positions in batch.items() if "poison" in key
    )


def run_until(engine, is_done):
    for _ in range(2000):
        if is_done():
            return
        engine.run_step()
        if engine.gpu.is_fault_pending:
            engine.recover_from_fault()
    raise AssertionError("the condition is false after 2000 steps")


def run_under_load(engine, is_done):
    """Keeps 4 streams running, each with another length."""

    def add_streams():
        if sum("poison" not in each for each in engine.scheduler.requests) < 4:
            index = next(engine.arrival_times)
            engine.add_request(f"stream-{index}", [index % 90, index // 90], 70 + index % 23)
        return is_done()

    run_until(engine, add_streams)


def start_streams(engine):
    end_time = CLOCK.seconds + 20 * STEP_SECONDS
    run_under_load(engine, lambda: CLOCK.seconds >= end_time)


def isolate_poison(engine, kind, request_ids):
    """The client sends each request when it has the previous one's error."""
    add_poison(engine, kind, [])
    for request_id in request_ids:
        prompt = [next(engine.arrival_times) % 90, *POISON_PROMPT[1:]]
        engine.add_request(request_id, prompt, TOKEN_COUNT)
        run_under_load(engine, lambda key=request_id: key in engine.finish_reasons)
        assert engine.finish_reasons[request_id] == "error"


def get_longest_gap(engine):
    streams = (times for key, times in engine.token_times.items() if "poison" not in key)
    return max(later - earlier for times in streams for earlier, later in pairwise(times))


def assert_innocents_finished(engine, innocent_count):
    for index in range(innocent_count):
        expected = generate_tokens([index + 1] * 5, TOKEN_COUNT, (None,), index == 1)
        assert engine.tokens[str(index)] == expected
        assert engine.finish_reasons[str(index)] == "length"
    engine.assert_no_leaks()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", POISON_KINDS)
@pytest.mark.parametrize("innocent_count", [0, 4, 9])
def test_poison_request_fails_alone(is_async, variant, kind, innocent_count):
    engine = create_engine(is_async, innocent_count, **VARIANTS[variant])
    add_poison(engine, kind)
    engine.run_until_idle(2000)
    assert engine.finish_reasons["poison"] == "error"
    tokens = engine.tokens["poison"]
    assert tokens == generate_tokens([0, *POISON_PROMPT[1:]], len(tokens), (None,), False)
    assert engine.fault_count <= 6
    assert_innocents_finished(engine, innocent_count)


@pytest.mark.parametrize("kind", POISON_KINDS)
def test_simultaneous_poison_requests_each_fail(is_async, kind):
    engine = create_engine(is_async, 3, token_budget=256)
    add_poison(engine, kind, ["poison-a", "poison-b", "poison-c"])
    engine.run_until_idle(2000)
    assert list(engine.finish_reasons.values()).count("error") == 3
    assert_innocents_finished(engine, 3)


def test_resent_request_fails_without_a_fault_until_quarantine_ends(is_async):
    engine = create_engine(is_async, 0)
    add_poison(engine, "one_token")
    engine.run_until_idle()
    engine.fault_count = 0
    add_poison(engine, "one_token", ["poison-resent"])
    engine.add_request("other-parameters", [0, *POISON_PROMPT[1:]], 2)
    engine.run_until_idle()
    assert (engine.finish_reasons["poison-resent"], engine.fault_count) == ("error", 0)
    assert engine.finish_reasons["other-parameters"] == "length"

    CLOCK.seconds += QUARANTINE_SECONDS
    engine.add_request("later", [0, *POISON_PROMPT[1:]], TOKEN_COUNT)
    engine.run_until_idle()
    assert engine.finish_reasons["later"] == "length"


@pytest.mark.parametrize("is_resent", [False, True], ids=["isolated", "quarantined"])
def test_error_is_returned_if_a_fault_discards_its_step(is_async, is_resent):
    engine = create_engine(is_async, 0)
    add_poison(engine, "one_token")
    if is_resent:
        engine.run_until_idle()
        engine.finish_reasons.clear()
        add_poison(engine, "one_token")
    original_schedule, faults = engine.tracker._original_schedule, [engine.gpu.inject_fault]

    def schedule_and_fault(*arguments, **keywords):
        if not engine.scheduler.requests and faults:
            assert not engine.finish_reasons
            faults.pop()()
        return original_schedule(*arguments, **keywords)

    engine.tracker._original_schedule = schedule_and_fault
    engine.run_until_idle()
    assert not faults
    assert engine.finish_reasons == {"poison": "error"}
    engine.assert_no_leaks()


@pytest.mark.parametrize("innocent_count", [1, 5])
@pytest.mark.parametrize("seed", range(10))
def test_three_consecutive_transient_faults_fail_no_request(is_async, innocent_count, seed):
    engine = create_engine(is_async, innocent_count, seed, rebuild_seconds=seed % 2)
    for _ in range(seed):
        engine.run_step()
    engine.executor.is_faulting_batch = lambda _: engine.fault_count < 3
    engine.run_until_idle()
    assert engine.fault_count == 3
    assert not engine.isolation.get_batch_limit()
    assert_innocents_finished(engine, innocent_count)


@pytest.mark.parametrize("min_batch_size", [2, 4, MAX_BATCH_REQUESTS])
@pytest.mark.parametrize("rebuild_seconds", [0, 1])
def test_fault_that_needs_a_batch_limits_its_size_for_a_while(
    is_async, min_batch_size, rebuild_seconds
):
    engine = create_engine(is_async, 9, token_budget=64, rebuild_seconds=rebuild_seconds)
    engine.executor.is_faulting_batch = lambda batch: len(batch) >= min_batch_size
    engine.run_until_idle(2000)
    assert_innocents_finished(engine, 9)
    assert 0 < engine.isolation.get_batch_limit() < min_batch_size

    CLOCK.seconds += BATCH_LIMIT_SECONDS
    batch_sizes = []
    engine.executor.is_faulting_batch = lambda batch: batch_sizes.append(len(batch))
    for index in range(9):
        engine.add_request(f"later-{index}", [index], 4)
    engine.run_until_idle()
    assert max(batch_sizes) == MAX_BATCH_REQUESTS


def test_retry_is_refused_and_no_request_blamed_if_every_batch_faults(is_async):
    engine = create_engine(is_async, 5, token_budget=64)
    engine.executor.is_faulting_batch = lambda _: True
    with pytest.raises(RetryRefusedError, match="every batch faults"):
        engine.run_until_idle()
    assert (engine.fault_count, engine.finish_reasons) == (MAX_FAULTS_WITHOUT_STEP, {})


@pytest.mark.parametrize("reduce", [any, all], ids=["mixed_steps_too", "pure_decode_steps"])
def test_retry_is_refused_and_no_request_blamed_if_all_decoding_faults(is_async, reduce):
    engine = create_engine(is_async, 5, token_budget=64, has_prefix_caching=False)
    engine.executor.is_faulting_batch = lambda batch: reduce(
        len(positions) == 1 for positions in batch.values()
    )
    with pytest.raises(RetryRefusedError, match="every batch faults"):
        engine.run_until_idle(2000)
    assert not engine.finish_reasons


def test_decode_poison_is_isolated_while_every_step_could_have_a_prefill(is_async):
    engine = create_engine(is_async, 0)
    add_poison(engine, "decode_only")
    for index in range(2000):
        if len(engine.core.scheduler.waiting) < 3:
            engine.add_request(f"long-{index}", [index % 90, index // 90, *[7] * 50], 3)
        engine.run_step()
        if engine.gpu.is_fault_pending:
            engine.recover_from_fault()
        if "poison" in engine.finish_reasons:
            break
    assert [key for key, each in engine.finish_reasons.items() if each == "error"] == ["poison"]


@pytest.mark.parametrize("fault_count", [2, 3, 4, 5])
def test_suspect_can_be_aborted(is_async, fault_count):
    engine = create_engine(is_async, 4, rebuild_seconds=REBUILD_SECONDS)
    add_poison(engine, "one_token")
    run_until(engine, lambda: engine.fault_count == fault_count)
    engine.core.abort_requests(["poison"])
    engine.run_until_idle()
    assert "poison" not in engine.finish_reasons
    assert_innocents_finished(engine, 4)


@pytest.mark.parametrize(("fault_count", "prompt"), [(1, [7]), (2, [7] * 5)])
def test_suspect_session_that_waits_for_input_holds_no_request(is_async, fault_count, prompt):
    engine = create_engine(is_async, 0)
    engine.add_request("session", prompt, 1)
    engine.scheduler.requests["session"].resumable = True
    engine.executor.is_faulting_batch = lambda _: engine.fault_count < fault_count
    run_until(engine, lambda: engine.tokens["session"])
    engine.add_request("new", [1, 2, 3], 2)
    run_until(engine, lambda: "new" in engine.finish_reasons)
    assert (engine.finish_reasons["new"], engine.fault_count) == ("length", fault_count)


@pytest.mark.parametrize("kind", ["first_chunk", "last_chunk"])
def test_poison_prompts_stall_no_stream_for_a_rebuild(is_async, kind):
    engine = create_engine(is_async, 0, token_budget=64, rebuild_seconds=REBUILD_SECONDS)
    start_streams(engine)
    isolate_poison(engine, kind, ["poison-a", "poison-b", "poison-c"])
    assert get_longest_gap(engine) < REBUILD_SECONDS / 2


@pytest.mark.parametrize("kind", POISON_KINDS)
def test_after_an_isolation_no_stream_waits_for_two_rebuilds(is_async, kind):
    engine = create_engine(is_async, 0, token_budget=64, rebuild_seconds=REBUILD_SECONDS)
    isolate_poison(engine, kind, ["poison-a"])
    engine.token_times.clear()
    isolate_poison(engine, kind, ["poison-b", "poison-c", "poison-d"])
    assert get_longest_gap(engine) < 1.5 * REBUILD_SECONDS


def test_without_a_standby_streams_have_a_token_between_probes(is_async):
    settings = {"rebuild_seconds": REBUILD_SECONDS, "has_standby": False}
    engine = create_engine(is_async, 0, token_budget=64, **settings)
    start_streams(engine)
    isolate_poison(engine, "first_chunk", ["poison"])
    assert get_longest_gap(engine) < 1.5 * REBUILD_SECONDS


@pytest.mark.parametrize("has_isolated", [False, True])
def test_streams_resume_in_one_step_after_a_transient_fault(is_async, has_isolated):
    engine = create_engine(is_async, 0, token_budget=64, rebuild_seconds=REBUILD_SECONDS)
    if has_isolated:
        isolate_poison(engine, "first_chunk", ["poison"])
        engine.run_until_idle()
        CLOCK.seconds += EARLY_TRIAL_SECONDS
    start_streams(engine)
    stream_ids, batches = set(engine.scheduler.requests), []
    engine.add_request("new", [1, 2, 3], 2)
    fault_count = engine.fault_count + 1
    engine.executor.is_faulting_batch = lambda batch: "new" in batch
    run_until(engine, lambda: engine.fault_count == fault_count)
    engine.executor.is_faulting_batch = lambda batch: batches.append(set(batch))
    run_until(engine, lambda: "new" in engine.finish_reasons)
    assert batches[0] == stream_ids
    assert engine.token_times["new"][0] >= engine.standby_time
    assert engine.finish_reasons["new"] == "length"


def test_poison_is_isolated_if_the_standby_is_never_complete(is_async):
    engine = create_engine(is_async, 0)
    engine.isolation._is_standby_pending = lambda: True
    start_streams(engine)
    start_time = CLOCK.seconds
    isolate_poison(engine, "first_chunk", ["poison"])
    assert 4 <= (CLOCK.seconds - start_time) / STANDBY_TIMEOUT_SECONDS < 5


@pytest.mark.parametrize("kind", ["first_chunk", "one_token"])
def test_request_that_hangs_until_the_hang_timeout_is_isolated(is_async, kind):
    """The shim ends a hung step with a fault. Each takes longer than every timeout of isolation."""
    engine = create_engine(is_async, 4, rebuild_seconds=REBUILD_SECONDS)
    add_poison(engine, kind)
    is_hanging_batch = engine.executor.is_faulting_batch

    def wait_for_hang_timeout(batch):
        CLOCK.seconds += 2 * BATCH_LIMIT_SECONDS * is_hanging_batch(batch)
        return is_hanging_batch(batch)

    engine.executor.is_faulting_batch = wait_for_hang_timeout
    engine.run_until_idle(2000)
    assert engine.finish_reasons["poison"] == "error"
    assert_innocents_finished(engine, 4)


def test_fault_that_needs_a_batch_limits_its_size_under_load(is_async):
    engine = create_engine(is_async, 0, token_budget=64, rebuild_seconds=REBUILD_SECONDS)
    start_streams(engine)
    engine.executor.is_faulting_batch = lambda batch: len(batch) >= 3
    run_under_load(engine, engine.isolation.get_batch_limit)
    assert engine.fault_count < MAX_FAULTS_WITHOUT_STEP
    assert "error" not in engine.finish_reasons.values()
