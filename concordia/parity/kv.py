"""Protects tensor-parallel KV against the loss of ranks. See docs/kv.md.

Every rank has a store, and all ranks make the same calls in the same order. Only the caller's
thread and stream issue collectives, since NCCL can deadlock when two groups run concurrently.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

import torch
import torch.distributed as dist

from concordia.parity.codes.code import Code
from concordia.parity.codes.programs import Scheme
from concordia.parity.store.checksums import identify_weights
from concordia.parity.store.chunks import Cache, Layout, RankContext, RequestChunks
from concordia.parity.store.redundancy import TABLE_BYTES, ParityScheme, ReplicaScheme
from concordia.parity.store.repair import ChunkRepair, Recovery
from concordia.record_cache.archive import Archive, compute_digest
from concordia.record_cache.record_transfer import RecordTransfer

__all__ = ["Cache", "KVStore", "Layout", "Recovery", "Request", "identify_weights"]


class KVStore:
    """`group` must be used by this store only. None means that there is one rank."""

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None,
        layout: Layout,
        group: dist.ProcessGroup | None = None,
        *,
        parity: int = 2,
        scheme: Scheme = "rs",
        budget: int | str | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.layout = layout
        rank, rank_count = (0, 1) if group is None else (group.rank(), group.size())
        code = Code(rank_count, parity, scheme)
        uses_replicas = rank_count <= max(2, code.parity)
        self.survives = rank_count if uses_replicas else code.parity
        shard_bytes = math.prod(layout.shape) * layout.dtype.itemsize
        identity = asdict(layout) | {
            "dtype": str(layout.dtype),
            "rank": rank,
            "ranks": rank_count,
            "code": "copies" if uses_replicas else f"{scheme}:{code.parity}",
        }
        record_bytes = TABLE_BYTES + shard_bytes * (1 if uses_replicas else code.parity)
        self._archive = Archive(state_dir, identity, record_bytes, budget, rank_count)
        try:
            transfer = RecordTransfer(self._archive, torch.device(device))
            redundancy = (
                ReplicaScheme(transfer, rank)
                if uses_replicas
                else ParityScheme(transfer, group, code, shard_bytes)
            )
        except BaseException:  # such as running out of GPU memory
            self._archive.close()
            raise
        self._context = RankContext(
            layout, group, rank, rank_count, self.survives, self._archive, transfer, redundancy
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def request(self, name: str, cache: Cache, *, adapter: str = "", salt: str = "") -> "Request":
        """After a restart, the same `name`, `adapter` and `salt` find the sealed chunks."""
        return Request(RequestChunks(self._context, cache, compute_digest([name, adapter, salt])))

    def flush(self) -> None:
        """Waits until this rank's sealed chunks are committed to its log."""
        self._archive.flush()

    def close(self) -> None:
        """Flushes and unlocks the directory. It is not a collective."""
        self._archive.close()


class Request:
    """`tokens` is always all the request's tokens whose KV has been computed, from the first."""

    def __init__(self, chunks: RequestChunks) -> None:
        self._chunks = chunks
        self._previous_keys: set[bytes] = set()  # a recovery may have other tokens than were sealed

    def seal(self, tokens: Sequence[int]) -> None:
        """Protects each whole chunk that is new. Its KV must not change from now on."""
        chunks = self._chunks
        for key in chunks.generate_new_keys(tokens):
            chunks.save(len(chunks.keys), key)
            chunks.keys.append(key)

    def release(self) -> None:
        """Frees the request's records. It is not a collective."""
        self._chunks.context.archive.drop([*self._chunks.keys, *self._previous_keys])
        self._chunks.keys, self._previous_keys = [], set()

    def recover(self, tokens: Sequence[int], prefill_rate: float | None = None) -> Recovery:
        """Detects lost shards, and repairs the KV of `tokens` on all ranks.

        With `prefill_rate`, in tokens per second, leading chunks may be recomputed while the logs
        are read for the others. Without it, only chunks that cannot be rebuilt are recomputed.
        """
        if prefill_rate is not None and not 0 < prefill_rate < math.inf:
            raise ValueError(
                f"prefill_rate is {prefill_rate}, not a positive number of tokens per second"
            )
        chunks = self._chunks
        self._previous_keys.update(chunks.keys)
        chunks.keys = []
        chunks.keys = list(chunks.generate_new_keys(tokens))
        recovery = ChunkRepair(chunks).run(tokens, prefill_rate)
        if (sealed_token_count := len(chunks.keys) * chunks.context.layout.tokens) < len(tokens):
            chunks.cache.prefill(tokens, sealed_token_count, len(tokens))
        return recovery
