"""KV parity with four real worker processes, on the host. A chunk is one block."""

from . import host_platform  # noqa: F401  # isort: skip

from random import Random

import pytest
from concordia_retry import scrubber, supervisor
from concordia_retry.wrapping import wrap_method
from concordia_vllm.tensor_parallel import worker as worker_module
from concordia_vllm.tensor_parallel.parity import index, remote_stores, store
from vllm import SamplingParams
from vllm.v1.request import Request

from .engine import CLOCK
from .host_job import add_hook, call_ranks, get_retry, get_values, start_job
from .host_server import SEED_COUNT

RANK_COUNT, BLOCK_SIZE, CHUNK_COUNT = 4, 16, 5
SEALED_TOKEN_COUNT = CHUNK_COUNT * BLOCK_SIZE
MODEL = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 32}
PROMPT = Random(0).choices(range(1000), k=SEALED_TOKEN_COUNT + 2)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv(remote_stores.BUDGET_VARIABLE, str(1 << 20))
        monkeypatch.setattr(store, "CHUNK_BYTES", 1)
        monkeypatch.setattr(worker_module, "REBUILD_TASKS_PER_STEP", 3)
        for name in "MIN_CONTEXT_TOKENS", "MIN_SAVED_TOKENS", "SCAN_INTERVAL_TOKENS":
            monkeypatch.setattr(index, name, BLOCK_SIZE)
        monkeypatch.setattr(scrubber, "PERIOD_SECONDS", 1e9)
        events = []
        monkeypatch.setattr(supervisor, "report_event", lambda *name, **rest: events.append(rest))
        options = {"max_model_len": 96, "block_size": BLOCK_SIZE}
        with start_job(tmp_path_factory, RANK_COUNT, MODEL, **options) as server:
            call_ranks(server, lambda gpu, _: setattr(gpu, "kv_damage_bytes", 0))
            server.events, server.expected = events, None
            assert generate(server) == ([], True)
            yield server


def generate(server):
    """Checks the request's output, and leaves its prompt cached and sealed. Returns the counts in
    each `rebuilt` event, and whether the whole prompt was computed.
    """
    core, parameters = server.core, SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    core.add_request(Request("a", PROMPT, parameters, None, block_hasher=core.request_block_hasher))
    server.events.clear()
    tracker, values, token_counts = core.concordia_retry._tracker, [], {}
    while core.scheduler.has_requests() or core.batch_queue:
        CLOCK.seconds += 0.1
        outputs, _ = core.step_fn()
        token_counts[tracker.scheduled_step_number] = tracker.scheduled_token_count
        for client in (each for each in (outputs or {}).values() if each.outputs):
            (output,) = client.outputs
            logprobs = getattr(client, "packed_logprobs", None) or output.new_logprobs
            values += *output.new_token_ids, *logprobs.logprobs[:, 0].tolist()
    server.expected = server.expected or values
    assert values == pytest.approx(server.expected, abs=1e-4)
    rebuilds = (each for each in server.events if "token_count" in each)
    counts = [(each["token_count"], each["rejected_token_count"]) for each in rebuilds]
    return counts, sum(token_counts.values()) >= len(PROMPT)


def inject_fault(gpu):
    gpu.inject_fault()


def lose_memory(server, rank, point="collective", skip_count=0):
    add_hook(server, rank, "acknowledged", lambda gpu: gpu.overwrite_kv_pool())
    add_hook(server, rank, point, inject_fault, skip_count)


@pytest.mark.parametrize("seed", range(SEED_COUNT + 1))
def test_a_rank_that_loses_its_memory_gets_its_kv_back(server, seed):
    """Each rebuild reads the shards that the last one has written."""
    lose_memory(server, seed % RANK_COUNT, "kernel", Random(seed).randrange(20))
    assert generate(server) == ([(SEALED_TOKEN_COUNT, 0)], False)


def test_a_long_rebuild_restarts_the_hang_timer(server):
    def count_shards_by_step(gpu, worker):
        def begin_step(original):
            gpu.shard_counts.append(0)
            return original()

        def rebuild_shard(original, *arguments, **keywords):
            gpu.shard_counts[-1] += 1
            original(*arguments, **keywords)

        gpu.shard_counts = []
        wrap_method(get_retry(worker), "_begin_step", begin_step)
        wrap_method(get_retry(worker)._parity_store, "_rebuild_shard", rebuild_shard)

    call_ranks(server, count_shards_by_step)
    lose_memory(server, 1)
    assert generate(server) == ([(SEALED_TOKEN_COUNT, 0)], False)
    for counts in get_values(server, "shard_counts"):
        assert list(filter(None, counts)) == [3, 2]


def test_a_rebuild_that_faults_is_repeated(server):
    lose_memory(server, 3)
    add_hook(server, 2, "reduce", inject_fault, Random(0).randrange(CHUNK_COUNT - 1))
    ((_, rejected_count),), is_recomputed = generate(server)
    assert not (rejected_count or is_recomputed)


def test_kv_is_recomputed_if_two_rebuilds_fault(server):
    lose_memory(server, 1)
    for _ in range(2):
        add_hook(server, 2, "acknowledged", lambda gpu: gpu.add_hook("reduce", gpu.inject_fault))
    assert generate(server) == ([], True)


def test_damaged_parity_is_rejected(server):
    def damage_parity(gpu, worker):
        if gpu.rank == 1:
            get_retry(worker)._parity_store._entries[:, 1234] ^= 1

    call_ranks(server, damage_parity)
    lose_memory(server, 2)
    ((token_count, rejected_count),), _ = generate(server)
    assert token_count + rejected_count == SEALED_TOKEN_COUNT
    assert rejected_count in (BLOCK_SIZE, 2 * BLOCK_SIZE)  # that rank's share of the chunks


def test_kv_that_may_come_from_corrupted_memory_is_not_rebuilt(server):
    def report_mismatch(gpu, worker):
        if gpu.rank == 0:
            gpu.add_hook("acknowledged", lambda: get_retry(worker)._scrubber._flag_tensor.fill_(1))

    call_ranks(server, report_mismatch)
    lose_memory(server, 2)
    assert generate(server) == ([], True)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_parity_that_a_fault_interrupts_is_not_used(server, seed):
    random = Random(seed)
    assert server.core.reset_prefix_cache()
    lose_memory(server, random.randrange(RANK_COUNT), "reduce", random.randrange(CHUNK_COUNT))
    counts, _ = generate(server)
    assert not any(rejected_count for _, rejected_count in counts)
