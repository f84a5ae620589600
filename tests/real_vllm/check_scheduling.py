"""StepTracker against vLLM's scheduler. test_vllm_scheduling.py runs it per release."""

import os
from collections import Counter
from dataclasses import dataclass
from random import Random

import pytest
from concordia_retry.errors import RetryRefusedError

from .engine import Engine, Settings
from .gpu import DeviceError
from .model import BLOCK_SIZE, VOCABULARY_SIZE, compute_rows, generate_tokens

SEED_COUNT = int(os.environ.get("SCHEDULING_SEED_COUNT", "5"))
FAULT_MOMENTS = {"mid_step", "between_steps", "idle", "back_to_back"}
SMALL_POOL = 30
PROMPT = list(range(100, 140))
VARIANTS = {
    "chunked_prefill": {},
    "whole_prefill": {"token_budget": 256},
    "no_prefix_caching": {"has_prefix_caching": False},
    "small_pool": {"block_count": SMALL_POOL},
    "small_pool_no_prefix_caching": {"block_count": SMALL_POOL, "has_prefix_caching": False},
    "priority": {"policy": "priority"},
    "priority_small_pool": {"policy": "priority", "block_count": SMALL_POOL},
    "sliding_window": {"windows": (None, 8)},
    "sliding_window_small_pool": {"windows": (None, 8), "block_count": 37},
    "deferred_free": {"defers_block_free": True},
}

with_both_step_functions = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])


@dataclass
class Client:
    request_id: str
    arguments: dict
    expected_tokens: list[int]
    arrival_step: int
    abort_step: int | None


def create_clients(random, windows):
    """Prompts are prefixes of two documents, some with a unique suffix."""
    documents = [random.choices(range(VOCABULARY_SIZE), k=48) for _ in range(2)]
    clients = []
    for index in range(14):
        prompt = random.choice(documents)[: random.randint(1, 48)]
        prompt += random.choices(range(VOCABULARY_SIZE), k=random.choice([0, 0, 3, 14]))
        max_tokens, is_structured = random.randint(1, 24), random.random() < 0.3
        tokens = generate_tokens(prompt, max_tokens, windows, is_structured)
        stop_token = random.choice(tokens) if random.random() < 0.4 else None
        if stop_token is not None:
            tokens = tokens[: tokens.index(stop_token) + 1]
        arguments = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "stop_token": stop_token,
            "is_structured": is_structured,
            "priority": random.randrange(3),
        }
        arrival_step = random.choice([0, 90]) + random.randrange(12)
        abort_step = arrival_step + random.randint(1, 8) if random.random() < 0.25 else None
        clients.append(Client(str(index), arguments, tokens, arrival_step, abort_step))
    return clients


class Scenario:
    """Random clients and random faults, both determined by `seed`."""

    def __init__(self, settings, seed, has_faults):
        self.random, self.has_faults = Random(seed), has_faults
        self.clients = create_clients(self.random, settings.windows)
        self.engine = Engine(settings, self.random)
        self.engine.gpu.error_probability = self.random.choice([0, 0.5, 1])
        self.counts = Counter()

    def run_clients(self):
        engine, idle_step_count = self.engine, 0
        for step_index in range(2000):
            idle_step_count += not engine.has_work()
            if step_index > 110 and idle_step_count > 60 and not engine.has_work():
                return
            self.submit_requests(step_index)
            if self.has_faults:
                self.plan_fault()
            self.recover_from_faults("between_steps" if engine.has_work() else "idle")
            if engine.has_work():
                engine.run_step()
                self.recover_from_faults("mid_step")
        raise AssertionError("the engine is not idle after 2000 steps")

    def submit_requests(self, step_index):
        core = self.engine.core
        for client in self.clients:
            if client.arrival_step == step_index:
                self.engine.add_request(client.request_id, **client.arguments)
            # vLLM handles an abort both before a step's output is accepted, and between steps.
            if client.abort_step == step_index:
                core.aborts_queue.put([client.request_id])
            if client.abort_step == step_index - 1:
                core.abort_requests([client.request_id])

    def plan_fault(self):
        gpu, random = self.engine.gpu, self.random
        if not self.engine.is_retry_allowed():
            gpu.fault_countdown = None
        elif random.random() < (0.05 if self.engine.has_work() else 0.02):
            gpu.inject_fault()
        elif gpu.fault_countdown is None and random.random() < 0.25:
            gpu.fault_countdown = random.randrange(random.choice([6, 40]))

    def recover_from_faults(self, moment):
        gpu = self.engine.gpu
        while gpu.is_fault_pending:
            self.counts[moment] += 1
            self.damage_pool()
            self.recover_from_fault()
            if self.random.random() < 0.15:
                moment = "back_to_back"
                gpu.inject_fault()

    def recover_from_fault(self):
        self.engine.recover_from_fault()

    def damage_pool(self):
        probability = self.random.choice([0, 0, 0, 0.03, 0.2, 1])
        for block_id in range(self.engine.settings.block_count):
            if self.random.random() < probability:
                self.engine.gpu.corrupt_block(block_id)

    def assert_outputs(self):
        engine = self.engine
        for client in self.clients:
            tokens = engine.tokens[client.request_id]
            reason = engine.finish_reasons.get(client.request_id)
            if client.abort_step is not None and reason is None:
                assert tokens == client.expected_tokens[: len(tokens)]
                continue
            assert tokens == client.expected_tokens
            assert reason == ("length" if client.arguments["stop_token"] is None else "stop")
        engine.assert_no_leaks()


def run_scenarios(settings, has_faults, scenario_class=Scenario):
    """Runs more than SEED_COUNT seeds if those miss one of FAULT_MOMENTS."""
    counts = Counter()
    for seed in range(4 * SEED_COUNT):
        if seed >= SEED_COUNT and (not has_faults or counts.keys() >= FAULT_MOMENTS):
            break
        scenario = scenario_class(settings, seed, has_faults)
        try:
            scenario.run_clients()
            scenario.assert_outputs()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        counts += scenario.counts
        admissions = scenario.engine.executor.admissions
        counts["readmissions"] += len(admissions) - len(dict(admissions))
    return counts


@with_both_step_functions
@pytest.mark.parametrize("variant", VARIANTS)
def test_fault_free_run_matches_reference(variant, is_async):
    counts = run_scenarios(Settings(is_async, **VARIANTS[variant]), has_faults=False)
    assert bool(counts["readmissions"]) == ("small_pool" in variant)


@with_both_step_functions
@pytest.mark.parametrize("variant", VARIANTS)
def test_random_faults_do_not_change_outputs(variant, is_async):
    counts = run_scenarios(Settings(is_async, **VARIANTS[variant]), has_faults=True)
    assert all(counts[each] for each in FAULT_MOMENTS)


@with_both_step_functions
def test_no_new_prompt_delays_the_first_tokens_after_a_fault(is_async):
    engine = Engine(Settings(is_async, token_budget=256), Random(0))
    for request_id in "ab":
        engine.add_request(request_id, PROMPT[:9], 20)
    for _ in range(4):
        engine.run_step()
    engine.gpu.inject_fault()
    engine.run_step()
    engine.add_request("new", PROMPT[::-1], 1)
    engine.recover_from_fault()
    for expected_ids in ["a", "b"], ["a", "b", "new"]:
        engine.scheduler.schedule()
        assert [each.request_id for each in engine.scheduler.running] == expected_ids


def test_an_urgent_prompt_displaces_no_stream_after_a_fault():
    engine = Engine(Settings(False, token_budget=256, policy="priority"), Random(0))
    for request_id in "ab":
        engine.add_request(request_id, PROMPT[:9], 20, priority=1)
    engine.run_step()
    engine.gpu.inject_fault()
    engine.run_step()
    engine.add_request("new", PROMPT[::-1], 1)
    engine.recover_from_fault()
    assert engine.scheduler.schedule().num_scheduled_tokens.keys() == {"a", "b", "new"}


class RecomputationScenario(Scenario):
    """Asserts that a request resumes after the last of its leading intact blocks."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.intact_block_ids = {}  # by request id, until the request resumes
        self.checked_admission_count = 0

    def recover_from_fault(self):
        self.assert_resumed_positions()
        engine = self.engine
        for request in engine.scheduler.running:
            (table,) = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)
            # The last token is always computed again, for its logits.
            rows = compute_rows(request.all_token_ids[:-1])
            self.intact_block_ids[request.request_id] = block_ids = []
            for index, block_id in enumerate(table[: len(rows) // BLOCK_SIZE]):
                actual = engine.gpu.rows[block_id * BLOCK_SIZE :][:BLOCK_SIZE]
                if actual != rows[index * BLOCK_SIZE :][:BLOCK_SIZE]:
                    break
                block_ids.append(block_id)
        failed_ids = engine.recover_from_fault()
        for block_ids in self.intact_block_ids.values():
            while not failed_ids.isdisjoint(block_ids):
                block_ids.pop()

    def assert_resumed_positions(self):
        admissions = self.engine.executor.admissions
        # Async scheduling hashes a decoded block one step after the step that fills it.
        tolerance = BLOCK_SIZE if self.engine.settings.is_async else 0
        for request_id, cached_count in admissions[self.checked_admission_count :]:
            intact_count = len(self.intact_block_ids.pop(request_id, [])) * BLOCK_SIZE
            assert cached_count >= intact_count - tolerance
            self.counts["intact_tokens"] += intact_count
        self.checked_admission_count = len(admissions)

    def assert_outputs(self):
        self.assert_resumed_positions()
        super().assert_outputs()


@with_both_step_functions
def test_only_missing_kv_is_recomputed(is_async):
    counts = run_scenarios(Settings(is_async, block_count=768), True, RecomputationScenario)
    assert counts["intact_tokens"] > 1000


def create_engine(is_async, **settings):
    return Engine(Settings(is_async, **settings), Random(0))


def assert_finished(engine, request_id, prompt, token_count, is_structured=False):
    assert engine.tokens[request_id] == generate_tokens(prompt, token_count, (None,), is_structured)
    assert engine.finish_reasons[request_id] == "length"
    engine.assert_no_leaks()


@with_both_step_functions
def test_unwritten_blocks_of_aborted_request_are_evicted(is_async):
    engine = create_engine(is_async, token_budget=64)
    engine.add_request("aborted", PROMPT, 4)
    engine.gpu.fault_countdown = 0
    engine.run_step()
    engine.core.abort_requests(["aborted"])
    assert engine.recover_from_fault() == set()  # the old contents verify
    engine.add_request("later", PROMPT, 4)
    engine.run_until_idle()
    assert engine.executor.admissions[-1] == ("later", 0)
    assert_finished(engine, "later", PROMPT, 4)


@with_both_step_functions
@pytest.mark.parametrize("error_probability", [0, 1])
def test_fault_at_every_event_of_structured_request(is_async, error_probability):
    """With deferred sampling, the step function calls the worker after it accepts an output."""
    for countdown in range(100):
        engine = create_engine(is_async)
        engine.gpu.fault_countdown, engine.gpu.error_probability = countdown, error_probability
        # Makes 0.26 read draft tokens before deferred sampling.
        engine.core.check_for_draft_tokens = True
        engine.add_request("structured", PROMPT[:6], 4, is_structured=True)
        engine.run_until_idle()
        assert_finished(engine, "structured", PROMPT[:6], 4, is_structured=True)
        if engine.gpu.fault_countdown is not None:
            break
    assert 20 < countdown < 99


@with_both_step_functions
def test_faults_during_advancing_prefill_do_not_fail_the_request(is_async):
    engine = create_engine(is_async, token_budget=8)
    prompt = list(range(88))
    engine.add_request("long", prompt, 2)
    for _ in range(8):
        accepted_step_number = engine.tracker.accepted_step_number
        while engine.tracker.accepted_step_number == accepted_step_number:
            assert engine.has_work()
            engine.run_step()
        engine.gpu.fault_countdown = 0
        engine.run_step()
        engine.recover_from_fault()
    assert not engine.tokens["long"]
    engine.run_until_idle()
    assert_finished(engine, "long", prompt, 2)


def test_counters_and_return_values():
    engine = create_engine(is_async=True)
    tracker = engine.tracker
    engine.add_request("only", PROMPT, 4)
    for _ in range(3):
        engine.run_step()
    assert (tracker.scheduled_step_number, tracker.accepted_step_number) == (3, 2)
    assert tracker.scheduled_token_count == 8
    (table,) = engine.scheduler.kv_cache_manager.get_block_ids("only")
    assert tracker.discard_steps() == 1
    assert tracker.discard_steps() == 0
    assert (tracker.scheduled_step_number, tracker.accepted_step_number) == (3, 2)
    assert tracker.evict_blocks([0, *table, *table]) == 32 // BLOCK_SIZE
    assert tracker.evict_blocks(table) == 0


def test_worker_error_without_fault_propagates():
    engine = create_engine(is_async=True)
    engine.add_request("only", PROMPT, 4)

    def raise_error():
        raise DeviceError

    engine.gpu.enter_host_call = raise_error
    with pytest.raises(DeviceError):
        engine.core.model_executor.sample_tokens(None, non_block=True)
    with pytest.raises(DeviceError):
        engine.core.model_executor.take_draft_token_ids()


def test_draft_tokens_are_dropped_while_fault_is_pending():
    engine = create_engine(is_async=False)
    engine.executor.draft_token_ids = drafts = object()
    assert engine.core.model_executor.take_draft_token_ids() is drafts
    engine.gpu.inject_fault()
    assert engine.core.model_executor.take_draft_token_ids() is None


@pytest.mark.parametrize("method", ["_update_after_schedule", "_update_request_with_output"])
def test_retry_is_refused_after_scheduler_error(method):
    engine = create_engine(is_async=False, token_budget=64)
    engine.add_request("only", PROMPT, 4)

    def raise_error(*arguments, **keywords):
        engine.gpu.inject_fault()
        raise KeyError(method)

    setattr(engine.scheduler, method, raise_error)
    with pytest.raises(KeyError):
        engine.run_step()
    with pytest.raises(RetryRefusedError, match=method):
        engine.recover_from_fault()


def test_retry_is_refused_when_waiting_request_holds_kv():
    engine = create_engine(is_async=False)
    engine.add_request("loading", PROMPT, 4)
    engine.scheduler.requests["loading"].num_computed_tokens = BLOCK_SIZE
    with pytest.raises(RetryRefusedError, match="request loading holds KV"):
        engine.recover_from_fault()
