"""One recovery of a request's KV. Every decision uses all-reduced values, so all ranks agree."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from time import perf_counter
from typing import NamedTuple

import torch

from concordia.parity.store.chunks import RequestChunks
from concordia.parity.store.fingerprint import compute_fingerprint
from concordia.parity.store.hybrid import compute_recompute_count
from concordia.record_cache.archive import MAX_PENDING
from concordia.record_cache.record_transfer import ReadResults

_TIMED_REBUILD_COUNT = 2  # the faster one counts, since the first may include warm-up


class Recovery(NamedTuple):
    """Chunk indices, by outcome."""

    intact: list[int]
    rebuilt: list[int]
    recomputed: list[int]


class _DamagedChunk(NamedTuple):
    chunk_index: int
    lost_ranks: list[int]
    is_sealed: bool  # all ranks' fingerprints were found in the logs
    expected_fingerprint: torch.Tensor  # of this rank's shard

    def matches_shard(self, shard: torch.Tensor) -> bool:
        return bool(torch.equal(compute_fingerprint(shard).cpu(), self.expected_fingerprint))


class _RebuildTiming(NamedTuple):
    rebuild_seconds: float  # excludes the wait for the read
    read_seconds: float


class ChunkRepair:
    """Rebuilds chunks from the last and recomputes them from the first, until all are repaired."""

    def __init__(self, chunks: RequestChunks) -> None:
        self._chunks, self._context = chunks, chunks.context
        self._damaged = list(self._find_damaged_chunks())
        self._rebuildable = {  # by chunk index, until the chunk is repaired
            chunk.chunk_index: chunk
            for chunk in self._damaged
            if chunk.is_sealed and len(chunk.lost_ranks) <= self._context.max_lost_ranks
        }
        self._reseal_indices = {chunk.chunk_index for chunk in self._damaged if not chunk.is_sealed}
        self._rebuilt_indices: set[int] = set()
        self._prefetches: dict[int, ReadResults] = {}

    def run(self, tokens: Sequence[int], prefill_rate: float | None) -> Recovery:
        recompute_count = self._choose_recompute_count(prefill_rate)
        chunk_count = len(self._rebuildable)
        rebuild_count, recomputed_indices = chunk_count - recompute_count, []
        # Recomputations are spread evenly among the rebuilds, since the read-ahead is bounded.
        schedule = (
            step * recompute_count % chunk_count < recompute_count for step in range(chunk_count)
        )
        for chunk in self._damaged:
            self._prefetch_records(rebuild_count)
            while chunk.chunk_index in self._rebuildable and not next(schedule):
                self._rebuild_last_chunk()
                self._prefetch_records(rebuild_count := rebuild_count - 1)
            if chunk.chunk_index not in self._rebuilt_indices:
                self._recompute_chunk(tokens, chunk)
                recomputed_indices.append(chunk.chunk_index)
        for index in sorted(self._reseal_indices):
            self._chunks.save(index, self._chunks.keys[index])
        repaired_indices = self._rebuilt_indices.union(recomputed_indices)
        intact_indices = [i for i in range(len(self._chunks.keys)) if i not in repaired_indices]
        return Recovery(intact_indices, sorted(self._rebuilt_indices), recomputed_indices)

    def _find_damaged_chunks(self) -> Iterator[_DamagedChunk]:
        """Compares every shard with the fingerprint that it was sealed with."""
        if not (indices := range(len(self._chunks.keys))):
            return
        rank, sealed = self._context.rank, self._chunks.get_sealed_fingerprints()
        expected, is_sealed = sealed[:, rank, :2], sealed[:, :, 2].all(1).tolist()
        actual = torch.stack([compute_fingerprint(self._chunks.read_shard(i)) for i in indices])
        mismatches = torch.zeros_like(sealed[:, :, 2])
        mismatches[:, rank] = (actual.cpu() != expected).any(1)
        for index, flags in enumerate(self._context.reduce_sum(mismatches).tolist()):
            lost_ranks = [lost_rank for lost_rank, flag in enumerate(flags) if flag]
            if lost_ranks or not is_sealed[index]:
                yield _DamagedChunk(index, lost_ranks, is_sealed[index], expected[index])

    def _choose_recompute_count(self, prefill_rate: float | None) -> int:
        """Times two rebuilds, and returns how many other rebuildable chunks to recompute.

        The lowest `prefill_rate` of all ranks counts. If any rank has none, the result is 0.
        """
        if not self._rebuildable:
            return 0
        context = self._context
        self._warm_up()
        local_seconds = context.layout.tokens / prefill_rate if prefill_rate else math.inf
        (recompute_seconds,) = context.reduce_max(local_seconds)  # also starts all clocks together
        if recompute_seconds == math.inf:
            return 0
        timings: list[_RebuildTiming] = []
        while self._rebuildable and len(timings) < _TIMED_REBUILD_COUNT:
            self._prefetch_records(_TIMED_REBUILD_COUNT - len(timings))
            if timing := self._rebuild_last_chunk():
                timings.append(timing)
        if not (chunk_count := len(self._rebuildable)):
            return 0
        # Sparse damage may have all its records in a few logs.
        max_log_share = max(Counter(map(self._get_log_index, self._rebuildable)).values())
        return compute_recompute_count(
            chunk_count,
            recompute_seconds,
            min(timing.rebuild_seconds for timing in timings),
            min(timing.read_seconds for timing in timings),
            chunk_count / max_log_share,
        )

    def _warm_up(self) -> None:
        """Connects and compiles on all ranks at once, not in each encoder's first rebuild."""
        self._context.redundancy.connect()
        for lost_ranks in {tuple(chunk.lost_ranks) for chunk in self._rebuildable.values()}:
            self._context.redundancy.warm_up(lost_ranks)

    def _get_log_index(self, chunk_index: int) -> int:
        return chunk_index % self._context.redundancy.log_count

    def _prefetch_records(self, chunk_count: int) -> None:
        """Starts the reads for the last `chunk_count` rebuildable chunks, MAX_PENDING per log."""
        context, pending_counts = self._context, Counter[int]()
        for index, chunk in islice(reversed(self._rebuildable.items()), chunk_count):
            pending_counts[log_index := self._get_log_index(index)] += 1
            if pending_counts[log_index] > MAX_PENDING:
                break
            if index not in self._prefetches:
                size = self._get_required_bytes(chunk)
                requests = [(self._chunks.keys[index], size)] if size else []
                # The rebuilt shard is verified on the device, so the host skips its own check.
                self._prefetches[index] = context.transfer.prefetch(requests, check=False)

    def _get_required_bytes(self, chunk: _DamagedChunk) -> int:
        encoder_rank = self._chunks.get_encoder_rank(chunk.chunk_index)
        return self._context.redundancy.get_required_bytes(encoder_rank, chunk.lost_ranks)

    def _rebuild_last_chunk(self) -> _RebuildTiming | None:
        """Writes only a shard that matches its fingerprint. Returns None if any rank's does not."""
        context, (index, chunk) = self._context, self._rebuildable.popitem()
        is_lost, start_time = context.rank in chunk.lost_ranks, perf_counter()
        local_read_seconds = next(self._prefetches.pop(index), 0)
        local_wait_seconds = perf_counter() - start_time
        if not is_lost:
            self._chunks.read_shard(index)
        shard = context.redundancy.rebuild(self._chunks.get_encoder_rank(index), chunk.lost_ranks)
        is_valid = not is_lost or chunk.matches_shard(shard)
        if is_lost and is_valid:
            self._chunks.write_shard(index, shard)
        context.transfer.wait_for_device()
        has_failed, total_seconds, wait_seconds, read_seconds = context.reduce_max(
            not is_valid or local_read_seconds is None,
            perf_counter() - start_time,
            local_wait_seconds,
            local_read_seconds or 0,
        )
        if has_failed:
            self._reseal_indices.add(index)
            if self._get_required_bytes(chunk):
                context.archive.get(self._chunks.keys[index])  # warns if the record is damaged
            return None
        self._rebuilt_indices.add(index)
        return _RebuildTiming(total_seconds - wait_seconds, read_seconds)

    def _recompute_chunk(self, tokens: Sequence[int], chunk: _DamagedChunk) -> None:
        """A prefill may give other bits than were sealed. The chunk is then sealed again."""
        index = chunk.chunk_index
        self._rebuildable.pop(index, None)
        self._chunks.cache.prefill(tokens, *self._chunks.get_token_range(index))
        (has_changed,) = self._context.reduce_max(
            not chunk.matches_shard(self._chunks.read_shard(index))
        )
        if has_changed:
            self._reseal_indices.add(index)
