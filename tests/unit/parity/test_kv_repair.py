"""Recoveries: the ranks' collectives under random damage, and the kernels that they need."""

import random
import threading
from collections import defaultdict
from itertools import accumulate, count

import pytest
import torch.distributed as dist

from concordia.parity.codes import code
from concordia.parity.store import repair
from tests.support import stores
from tests.support.stores import ALL_CHUNKS, CHUNK_TOKENS, create_recovery_task, seal_tokens

CHUNK_COUNT, ROUND_COUNT = 13, 25


@pytest.mark.parametrize(
    ("rank_count", "scheme", "parity"), [(2, "rs", 2), (3, "xor", 1), (4, "rs", 2)]
)
def test_ranks_with_different_clocks_issue_the_same_collectives(
    run_on_ranks, monkeypatch, rank_count, scheme, parity
):
    """Only the caller's thread has `local.rank`: NCCL can deadlock on two threads' collectives."""
    local, calls, matches = threading.local(), defaultdict(list), set()

    def trace_calls(name, function):
        def traced(tensor, *arguments, **options):
            root = options.get("group_dst", options.get("group_src"))
            calls[local.rank].append((name, tensor.shape, root))
            return function(tensor, *arguments, **options)

        return traced

    def task(rank, store, cache, request):
        local.rank, rank_rng, shared_rng = rank, random.Random(rank), random.Random(-1)
        local.clock = accumulate(rank_rng.choice([0, 1e-4, 0.01, 1, 3]) for _ in count())
        request.seal(stores.TOKENS)
        recoveries = []
        for _ in range(ROUND_COUNT):
            for index in range(CHUNK_COUNT):
                lost_count = min(rank_count, shared_rng.choice([0, 1, 1, 2, 4]))
                if rank in shared_rng.sample(range(rank_count), lost_count):
                    cache.bits[index * CHUNK_TOKENS] ^= 1
            recoveries.append(
                cache.recover_and_verify(request, shared_rng.choice([None, 1e-3, 1, 10, 1e9]))
            )
        return recoveries

    for name in ("gather", "broadcast", "all_reduce", "all_to_all_single"):
        monkeypatch.setattr(dist, name, trace_calls(name, getattr(dist, name)))
    monkeypatch.setattr(stores, "TOKENS", list(range(CHUNK_TOKENS * CHUNK_COUNT)))
    monkeypatch.setattr(repair, "perf_counter", lambda: next(local.clock))
    matches_shard = repair._DamagedChunk.matches_shard
    monkeypatch.setattr(
        repair._DamagedChunk,
        "matches_shard",
        lambda *args: matches.add(matches_shard(*args)) or True,
    )
    recoveries = run_on_ranks(rank_count, task, scheme=scheme, parity=parity)
    assert all(rank_calls == calls[0] for rank_calls in calls.values())
    assert matches == {True}, "a chunk was rebuilt from another chunk's record"
    assert any(recovery.rebuilt and recovery.recomputed for recovery in recoveries)


def test_loss_of_one_rank_compiles_nothing(run_on_ranks, monkeypatch):
    run, programs = code._run_program, set()
    monkeypatch.setattr(
        code, "_run_program", lambda part, *args: (programs.add(part.program), run(part, *args))
    )
    run_on_ranks(4, lambda *_: None)
    initial_programs = set(programs)
    run_on_ranks(4, seal_tokens)
    assert [run_on_ranks(4, create_recovery_task(rank)).rebuilt for rank in range(4)] == [
        ALL_CHUNKS
    ] * 4
    assert programs == initial_programs
