"""The choice of chunks for parity, against vLLM's scheduler. An entry is a copy of its rows."""

from random import Random
from types import SimpleNamespace as Namespace

import pytest
from concordia_retry.kv_pool import NO_BLOCK
from concordia_retry.wrapping import wrap_method
from concordia_vllm.tensor_parallel.messages import ParityShape
from concordia_vllm.tensor_parallel.parity import index, remote_stores

from .engine import Engine, Settings
from .model import BLOCK_SIZE, generate_tokens

RANK_COUNT, CHUNK_BLOCK_COUNT = 4, 2
CHUNK_TOKENS = CHUNK_BLOCK_COUNT * BLOCK_SIZE


@pytest.fixture(autouse=True)
def use_short_contexts(monkeypatch):
    monkeypatch.setattr(index, "MIN_CONTEXT_TOKENS", 4 * CHUNK_TOKENS)
    monkeypatch.setattr(index, "MIN_SAVED_TOKENS", 2 * CHUNK_TOKENS)
    monkeypatch.setattr(index, "SCAN_INTERVAL_TOKENS", CHUNK_TOKENS)


class SealingEngine(Engine):
    def __init__(self, entry_count=64, seed=0, is_async=True, **settings):
        super().__init__(Settings(is_async, **settings), Random(seed))
        shape = ParityShape(RANK_COUNT, CHUNK_BLOCK_COUNT, entry_count, 1, 0)
        self.index = index.ParityIndex(self.core, lambda: self.tracker, shape, BLOCK_SIZE)
        self.entries, self.sealed_indices, self.rebuilt_count = {}, [], 0
        wrap_method(self.executor, "execute_model", self._execute_model)

    def _read_rows(self, block_ids):
        return [self.gpu.rows[each * BLOCK_SIZE :][:BLOCK_SIZE] for each in block_ids]

    def _store_entry(self, task):
        self.entries[task.entry_index] = self._read_rows(task.block_ids)

    def _execute_model(self, original, *arguments, **keywords):
        tasks = self.index.select_seal_tasks()
        assert len({each.entry_index % RANK_COUNT for each in tasks}) == len(tasks)
        for task in tasks:
            self.sealed_indices.append(task.entry_index)
            self.gpu.launch_kernel(self._store_entry, task)
        return original(*arguments, **keywords)

    def recover_from_fault(self):
        """Every entry that would be used must hold what its blocks hold now."""
        super().recover_from_fault()
        self.index.discard_steps()
        for task in self.index.select_rebuild_tasks([set(range(self.settings.block_count))]):
            assert self.entries[task.entry_index] == self._read_rows(task.block_ids)
            self.rebuilt_count += 1

    def start_request(self, name, chunk_count):
        """Returns the request's block ids once its prompt is sealed."""
        self.add_request(name, [ord(name)] * (chunk_count * CHUNK_TOKENS + 1), 20)
        while len(self.tokens[name]) < 4:
            self.run_step()
        return self.scheduler.kv_cache_manager.get_block_ids(name)[0]

    def list_rebuilt_ids(self, *unusable_ids_by_rank):
        tasks = self.index.select_rebuild_tasks([set(each) for each in unusable_ids_by_rank])
        pairs = [(task.lost_rank, each) for task in tasks for each in task.lost_block_ids]
        return [(rank, block_id) for rank, block_id in pairs if block_id != NO_BLOCK]


@pytest.mark.parametrize("seed", range(8))
def test_only_current_parity_is_used_after_random_faults(seed):
    random = Random(seed)
    engine = SealingEngine(random.choice([8, 64]), seed, seed % 4 > 0, block_count=64)
    prompts = {}
    for number in range(24):  # equal prompts share blocks, or get duplicates of them
        prompts[str(number)] = [random.randrange(3)] * random.randrange(30, 60)
        engine.add_request(str(number), prompts[str(number)], 20)
        engine.gpu.fault_countdown = random.randrange(80)
        for _ in range(random.randrange(20)):
            if not engine.is_retry_allowed():
                engine.gpu.fault_countdown = None
            engine.run_step()
            if engine.gpu.is_fault_pending:
                engine.gpu.corrupt_block(random.randrange(1, 64))
                engine.recover_from_fault()
    engine.run_until_idle()
    assert engine.rebuilt_count
    for name, prompt in prompts.items():
        assert engine.tokens[name] == generate_tokens(prompt, 20, (None,), False)


def test_a_short_context_is_not_sealed_until_it_grows_long():
    engine = SealingEngine()
    engine.add_request("a", [1] * 10, 44)
    while len(engine.tokens["a"]) < 20:
        engine.run_step()
    assert not engine.sealed_indices
    engine.run_until_idle()
    assert engine.sealed_indices == list(range(6))


def test_the_encoder_rotates_and_a_shared_prefix_is_sealed_once():
    engine = SealingEngine()
    for name in "ab":
        engine.add_request(name, [1] * (8 * CHUNK_TOKENS + 1), 5)
    engine.run_until_idle()
    assert [each % RANK_COUNT for each in engine.sealed_indices] == [*range(RANK_COUNT)] * 2


def test_a_full_store_keeps_unfinished_requests_and_reuses_the_rest():
    engine = SealingEngine(entry_count=8)
    for name in "ac":
        first_ids, second_ids = engine.start_request(name, 6), engine.start_request(name.upper(), 6)
        assert engine.list_rebuilt_ids(first_ids) == [(0, each) for each in first_ids[:12]]
        assert len(engine.list_rebuilt_ids(second_ids)) <= 4
        engine.run_until_idle()
        assert not engine.list_rebuilt_ids(first_ids)
    assert set(engine.sealed_indices) == set(range(8))


def test_blocks_are_rebuilt_only_where_that_saves_prefill():
    engine = SealingEngine()
    ids = engine.start_request("a", 6)
    assert engine.list_rebuilt_ids([ids[1]], [], [ids[0]]) == [(0, ids[1]), (2, ids[0])]
    assert engine.list_rebuilt_ids([ids[9]]) == [(0, ids[9])]
    assert engine.list_rebuilt_ids([ids[10]]) == []  # too little follows it
    assert engine.list_rebuilt_ids(ids, [ids[5]]) == [(0, each) for each in ids[:4]]
    assert engine.list_rebuilt_ids(ids, ids) == []


def test_blocks_that_are_computed_again_are_sealed_again():
    engine = SealingEngine()
    old_ids = engine.start_request("a", 6)
    engine.gpu.corrupt_block(old_ids[0])  # the others stay cached, and get duplicates
    engine.gpu.inject_fault()
    engine.recover_from_fault()
    while len(engine.tokens["a"]) < 12:
        engine.run_step()
    (new_ids,) = engine.scheduler.kv_cache_manager.get_block_ids("a")
    assert engine.list_rebuilt_ids(range(256))[:12] == [(0, each) for each in new_ids[:12]]


def test_a_block_that_is_cached_again_with_an_equal_hash_has_no_parity():
    engine = SealingEngine()
    ids = engine.start_request("a", 6)
    block = engine.block_pool.blocks[ids[0]]
    equal_hash = bytes(bytearray(block.block_hash))
    engine.tracker.evict_blocks(ids[:1])
    engine.block_pool._insert_block_hash(equal_hash, block, num_tokens=BLOCK_SIZE)
    assert not engine.list_rebuilt_ids(ids)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"has_prefix_caching": False}, "it needs prefix caching"),
        ({"windows": (None, 8)}, "it needs full attention"),
        ({}, "out of memory"),
    ],
)
def test_without_parity_the_reason_is_logged(monkeypatch, settings, reason):
    def call_workers(*_):
        raise MemoryError("out of memory")

    messages, core = [], Engine(Settings(True, **settings), Random(0)).core
    logger = Namespace(warning=lambda _, text: messages.append(text))
    monkeypatch.setattr(remote_stores, "logging", Namespace(getLogger=lambda _: logger))
    arguments = core, core.scheduler.kv_cache_config, None, call_workers
    for budget in "0", "1000":  # 0 turns it off
        monkeypatch.setenv(remote_stores.BUDGET_VARIABLE, budget)
        assert remote_stores.create_remote_stores(*arguments) is None
    (message,) = messages
    assert reason in message
