"""What the KV store seals, and what it recovers after each kind of loss."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from concordia.log import PAGE, LogInUse, StateDirectory
from concordia.parity.kv import KVStore
from tests.support import stores
from tests.support.stores import (
    ALL_CHUNKS,
    CHUNK_TOKENS,
    LAYOUT,
    TOKENS,
    FakeCache,
    create_recovery_task,
    flip_bit_in_logs,
    seal_tokens,
)


def get_live_bytes(directory):
    sizes = []
    for path in directory.iterdir():
        with StateDirectory(path, write=False) as state:
            state.log.verify()
            sizes.append(state.log.live)
    return sizes


@pytest.mark.parametrize(("scheme", "parity"), [("rs", 2), ("rdp", 2), ("xor", 1), ("rs", 3)])
def test_every_pattern_of_losses_is_rebuilt_or_recomputed(run_on_ranks, scheme, parity):
    def task(rank, store, cache, request):
        request.seal(TOKENS)
        for count in range(5):
            for lost in itertools.combinations(range(4), count):
                recovery = create_recovery_task(*lost)(rank, store, cache, request)
                outcome = "intact" if not count else "rebuilt" if count <= parity else "recomputed"
                assert getattr(recovery, outcome) == ALL_CHUNKS

    run_on_ranks(4, task, scheme=scheme, parity=parity)


def test_encoder_rotates_and_only_parity_is_kept(run_on_ranks, tmp_path):
    run_on_ranks(4, seal_tokens)
    assert get_live_bytes(tmp_path) == [5 * PAGE] * 4  # a header, then a table and two shards
    assert run_on_ranks(4, create_recovery_task(0, 3)).rebuilt == ALL_CHUNKS


@pytest.mark.parametrize("rank_count", [1, 2])
def test_replicas_survive_the_loss_of_all_ranks(run_on_ranks, rank_count):
    run_on_ranks(rank_count, seal_tokens, parity=1)
    assert run_on_ranks(rank_count, create_recovery_task(0, 1), parity=1).rebuilt == ALL_CHUNKS


def test_one_rank_may_open_its_store_again_on_the_same_group(run_on_ranks, tmp_path):
    def task(rank, store, cache, request):
        request.seal(TOKENS)
        if rank != 1:
            return cache.recover_and_verify(request)
        store.close()
        with KVStore(tmp_path, LAYOUT, store._context.group) as store:
            return create_recovery_task(1)(rank, store, cache, store.request("a", cache))

    assert run_on_ranks(4, task).rebuilt == ALL_CHUNKS


def test_corrupted_survivor_counts_as_lost(run_on_ranks):
    def task(rank, store, cache, request):
        for chunk in {1: [1, 2], 2: [2]}.get(rank, []):
            cache.bits[chunk * CHUNK_TOKENS, 7] ^= 1
        return create_recovery_task(0)(rank, store, cache, request)

    run_on_ranks(4, seal_tokens)
    assert run_on_ranks(4, task) == ([], [0, 1, 3], [2])


def test_damaged_parity_is_recomputed_and_sealed_again(run_on_ranks, tmp_path):
    run_on_ranks(4, seal_tokens)
    first_parity = np.bitwise_xor.reduce(
        [FakeCache(rank).expected_bits[5, -16:].numpy() for rank in range(4)]
    )
    flip_bit_in_logs(tmp_path, first_parity.tobytes())
    with pytest.warns(RuntimeWarning, match="damaged"):
        assert run_on_ranks(4, create_recovery_task(2)) == ([], [0, 2, 3], [1])
    assert run_on_ranks(4, create_recovery_task(1)).rebuilt == ALL_CHUNKS


def test_prefill_that_gives_other_bits_is_sealed_again(run_on_ranks):
    def task(rank, store, cache, request):
        request.seal(TOKENS)
        cache.expected_bits ^= 1
        assert create_recovery_task(0, 1, 2)(rank, store, cache, request).recomputed == ALL_CHUNKS
        return create_recovery_task(3)(rank, store, cache, request)

    assert run_on_ranks(4, task).rebuilt == ALL_CHUNKS


def test_aborted_gather_does_not_seal_wrong_parity(run_on_ranks, monkeypatch):
    """An aborted NCCL kernel ends without an error, and without the dead rank's shard."""
    gather = dist.gather

    def gather_without_rank_1(shard, rows, **options):
        if rows:
            rows[1] = torch.empty_like(shard)
        return gather(shard, rows, **options)

    with monkeypatch.context() as patch:
        patch.setattr(dist, "gather", gather_without_rank_1)
        run_on_ranks(4, seal_tokens)
    assert run_on_ranks(4, create_recovery_task(1)).recomputed == ALL_CHUNKS


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, np.float64, torch.Tensor])
def test_tokens_of_any_sequence_type_give_the_same_keys(run_on_ranks, monkeypatch, kind):
    run_on_ranks(1, seal_tokens)
    monkeypatch.setattr(stores, "TOKENS", kind(TOKENS))
    assert run_on_ranks(1, create_recovery_task(0)).rebuilt == ALL_CHUNKS


def test_requests_are_independent_and_released(tmp_path):
    caches = [FakeCache(seed) for seed in range(20)]
    with KVStore(tmp_path, LAYOUT) as store:
        requests = [store.request(str(index), cache) for index, cache in enumerate(caches)]
        for length, request in itertools.product((4, 9, 13), requests):
            request.seal(TOKENS[:length])
        for cache, request in zip(caches, requests, strict=True):
            cache.bits.zero_()
            assert cache.recover_and_verify(request).rebuilt == ALL_CHUNKS
            request.release()
    assert get_live_bytes(tmp_path) == [0]


@pytest.mark.parametrize("tokens", [TOKENS[:CHUNK_TOKENS], TOKENS[::-1]])
def test_release_frees_chunks_that_a_recovery_did_not_include(tmp_path, tokens):
    with KVStore(tmp_path, LAYOUT) as store:
        request = store.request("a", FakeCache(0))
        request.seal(TOKENS)
        request.recover(tokens)
        request.release()
    assert get_live_bytes(tmp_path) == [0]


@pytest.mark.parametrize(
    ("layout", "names"),
    [
        ({"model": "other"}, {}),
        ({"axes": "other"}, {}),
        ({}, {"adapter": "x"}),
        ({}, {"salt": "x"}),
    ],
)
def test_records_are_keyed_by_layout_adapter_and_salt(tmp_path, layout, names):
    with KVStore(tmp_path, LAYOUT) as store:
        store.request("a", FakeCache(0)).seal(TOKENS)
    with KVStore(tmp_path, replace(LAYOUT, **layout)) as store:
        cache = FakeCache(1)
        assert cache.recover_and_verify(store.request("a", cache, **names)).recomputed == ALL_CHUNKS


def test_chunk_key_depends_on_all_earlier_tokens(tmp_path):
    with KVStore(tmp_path, LAYOUT) as store:
        request = store.request("a", FakeCache(0))
        request.seal(TOKENS)
        assert request.recover([*TOKENS[:4], 99, *TOKENS[5:]]) == ([0], [], [1, 2, 3])
        assert request.recover(TOKENS[:2]) == ([], [], [])


def test_invalid_input_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="is empty"):
        replace(LAYOUT, tokens=0)
    with pytest.raises(ValueError, match="budget leaves"):
        KVStore(tmp_path, LAYOUT, budget=1 << 20)
    with KVStore(tmp_path, replace(LAYOUT, dtype=torch.float16)) as store:
        request = store.request("a", FakeCache(0))
        for _ in range(2):
            with pytest.raises(ValueError, match=r"the layout says torch\.float16"):
                request.seal(TOKENS)
        with pytest.raises(ValueError, match="prefill_rate"):
            request.recover(TOKENS, 0)
        with pytest.raises(LogInUse):
            KVStore(tmp_path, store.layout)
