"""Hybrid recovery: the closed-form split, and the timings that real stores pass to it."""

import threading
import time
from itertools import chain, product

import pytest
import torch.distributed as dist

from concordia.parity import Code
from concordia.parity.store import repair
from concordia.parity.store.hybrid import compute_recompute_count
from concordia.record_cache.archive import MAX_PENDING, Archive
from tests.support import stores
from tests.support.stores import CHUNK_TOKENS, FakeCache, create_recovery_task, seal_tokens


def add_delay(function, seconds):
    return lambda *arguments: (time.sleep(seconds), function(*arguments))[1]


def share_start_times(monkeypatch, rank_count):
    """Gives all ranks one start time for each rebuild. A late start would shorten a rank's time."""
    rebuild, local, start_times = repair.ChunkRepair._rebuild_last_chunk, threading.local(), []
    barrier = threading.Barrier(rank_count, lambda: start_times.append(time.perf_counter()), 60)

    def rebuild_after_barrier(chunk_repair):
        barrier.wait()
        local.clock = chain(start_times[-1:], iter(time.perf_counter, None))
        return rebuild(chunk_repair)

    monkeypatch.setattr(repair.ChunkRepair, "_rebuild_last_chunk", rebuild_after_barrier)
    monkeypatch.setattr(repair, "perf_counter", lambda: next(local.clock))


@pytest.fixture
def recover_chunks(run_on_ranks, monkeypatch):
    """Seals `chunk_count` chunks and returns the recovery by `task` in new stores."""

    def recover(rank_count, chunk_count, task):
        monkeypatch.setattr(stores, "TOKENS", list(range(CHUNK_TOKENS * chunk_count)))
        run_on_ranks(rank_count, seal_tokens)
        return run_on_ranks(rank_count, task)

    return recover


@pytest.fixture
def split_arguments(monkeypatch):
    """The distinct arguments of `compute_recompute_count`, over all ranks."""
    calls = set()
    monkeypatch.setattr(repair, "compute_recompute_count", lambda *args: calls.add(args) or 0)
    return calls


@pytest.mark.parametrize(
    ("recompute_seconds", "read_seconds", "log_count", "expected"),
    [
        (0.5, 40, 8, 100),  # recomputing is faster than rebuilding
        (2, 0, 8, 0),
        (2, 8, 8, 0),  # the reads are as fast as the device
        (10, 88, 8, 50),
        (3, 2, 1, 25),
        (9, 2, 1, 11),  # the read-ahead overlaps only 8 s of each recomputation
        (10, 2, 1, 0),
    ],
)
def test_split_of_100_chunks(recompute_seconds, read_seconds, log_count, expected):
    assert compute_recompute_count(100, recompute_seconds, 1, read_seconds, log_count) == expected


def test_split_is_within_one_chunk_of_the_optimum():
    for count, recompute, read in product([1, 7, 256], [0.5, 1.1, 3, 30, 1e4], [0.1, 2, 9, 80]):
        stall = max(0, recompute - MAX_PENDING * read)  # of the reads, during one recomputation
        seconds = [
            max(k * recompute + count - k, (count - k) * read / 4 + k * stall)
            for k in range(count + 1)
        ]
        chosen_seconds = seconds[compute_recompute_count(count, recompute, 1, read, 4)]
        assert chosen_seconds <= min(seconds[0], min(seconds) + read / 4)


@pytest.mark.parametrize(("rank_count", "chunk_count"), list(product([2, 4], [0, 4])))
@pytest.mark.parametrize("rate", [None, 1e-300])
def test_lowest_prefill_rate_of_all_ranks_counts(recover_chunks, rank_count, chunk_count, rate):
    def task(rank, *arguments):
        return create_recovery_task(1, rate=rate if rank == 1 else 1e9)(rank, *arguments)

    assert recover_chunks(rank_count, chunk_count, task) == ([], list(range(chunk_count)), [])


def test_fast_prefill_reads_only_the_two_timed_records(recover_chunks, monkeypatch):
    read_into, checks = Archive.read_into, []
    monkeypatch.setattr(
        Archive, "read_into", lambda *args: checks.extend(args[3:]) or read_into(*args)
    )
    assert recover_chunks(4, 24, create_recovery_task(1, rate=1e9)).rebuilt == [22, 23]
    assert checks.count(False) == 2


@pytest.mark.parametrize("rank_count", [2, 4])
def test_recomputations_are_spread_among_the_rebuilds(recover_chunks, monkeypatch, rank_count):
    def task(rank, store, cache, request):
        steps = []
        cache.write = lambda *args: (
            steps.append(args[0] // CHUNK_TOKENS),
            FakeCache.write(cache, *args),
        )
        cache.prefill = lambda *args: (
            steps.append(args[1] // CHUNK_TOKENS),
            FakeCache.prefill(cache, *args),
        )
        recovery = create_recovery_task(1, rate=1)(rank, store, cache, request)
        assert steps == ([7, 6, 0, 5, 4, 1, 3, 2] if rank == 1 else [0, 1])
        return recovery

    monkeypatch.setattr(repair, "compute_recompute_count", lambda *_: 2)
    assert recover_chunks(rank_count, 8, task) == ([], [2, 3, 4, 5, 6, 7], [0, 1])


@pytest.mark.parametrize(("rank_count", "log_count"), [(2, 1), (4, 2)])
def test_rebuild_time_excludes_the_read_and_is_the_slowest_ranks(
    recover_chunks, monkeypatch, split_arguments, rank_count, log_count
):
    read_pages = Archive._read

    def read_slowly(archive, first_page, pages, check=True):
        time.sleep(0 if check else 0.8)
        return read_pages(archive, first_page, pages, check)

    share_start_times(monkeypatch, rank_count)
    monkeypatch.setattr(Archive, "_read", read_slowly)
    monkeypatch.setattr(FakeCache, "write", add_delay(FakeCache.write, 0.1))
    recover_chunks(rank_count, 4, create_recovery_task(1, rate=CHUNK_TOKENS / 5))
    ((count, recompute_seconds, rebuild_seconds, read_seconds, logs),) = split_arguments
    assert (count, recompute_seconds, logs) == (2, 5, log_count)
    assert 0.09 <= rebuild_seconds < 0.6 and read_seconds >= 0.8


def test_rebuild_time_excludes_compiling_and_connecting(
    recover_chunks, monkeypatch, split_arguments
):
    """NCCL connects two ranks when one first sends to the other."""
    completed = set()

    def delay_first_use(function, kind):
        def delayed(*arguments, **options):
            peers = [options["group_dst"]] if "group_dst" in options else range(4)
            if pending := {(kind, threading.get_ident(), peer) for peer in peers} - completed:
                completed.update(pending)
                time.sleep(1)
            return function(*arguments, **options)

        return delayed

    def task(rank, *arguments):
        if rank == 0:  # the other ranks wait in the recovery's first collective
            monkeypatch.setattr(Code, "reconstruct", delay_first_use(Code.reconstruct, "compile"))
            for name in ("gather", "all_to_all_single"):
                monkeypatch.setattr(dist, name, delay_first_use(getattr(dist, name), "connect"))
        return create_recovery_task(1, 2, rate=1)(rank, *arguments)

    recover_chunks(4, 4, task)
    ((_, _, rebuild_seconds, _, _),) = split_arguments
    assert rebuild_seconds < 0.5 and len(completed) == 2 * 4 * 4


@pytest.mark.parametrize(
    ("rank_count", "stride", "log_count", "max_prefetch_count"),
    [(1, 5, 1, 4), (4, 5, 3, 6), (4, 4, 1, 4)],
)
def test_sparse_damage_is_read_ahead_up_to_each_logs_limit(
    recover_chunks, monkeypatch, split_arguments, rank_count, stride, log_count, max_prefetch_count
):
    def task(rank, store, cache, request):
        cache.bits[: 8 * stride * CHUNK_TOKENS : stride * CHUNK_TOKENS] ^= rank == 0
        return cache.recover_and_verify(request, 1)

    rebuild, prefetch_counts = repair.ChunkRepair._rebuild_last_chunk, []
    monkeypatch.setattr(
        repair.ChunkRepair,
        "_rebuild_last_chunk",
        lambda self: prefetch_counts.append(len(self._prefetches)) or rebuild(self),
    )
    assert len(recover_chunks(rank_count, 40, task).rebuilt) == 8
    assert max(prefetch_counts) == max_prefetch_count
    assert [arguments[-1] for arguments in split_arguments] == [log_count]
