"""One rank's access to a request's chunks, in the caller's cache and in the archive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.distributed as dist

from concordia.parity.store.redundancy import (
    TABLE_BYTES,
    ParityScheme,
    ReplicaScheme,
    wait_for_collective,
)
from concordia.record_cache.archive import Archive, compute_digest
from concordia.record_cache.record_transfer import RecordTransfer


@dataclass(frozen=True)
class Layout:
    """One rank's shard of a chunk. KV that was saved under another layout is never used."""

    model: str  # from `identify_weights`, or a name that changes when the weights do
    dtype: torch.dtype
    shape: tuple[int, ...]
    tokens: int  # in a chunk
    axes: str = ""  # distinguishes two axis orders with the same shape

    def __post_init__(self) -> None:
        if min((self.tokens, *self.shape)) < 1:
            raise ValueError(f"a chunk of {self.tokens} tokens and shape {self.shape} is empty")


class Cache(Protocol):
    """A request's KV on this rank. `start` and `stop` are positions of tokens."""

    def read(self, start: int, stop: int) -> torch.Tensor:
        """Returns a chunk with the layout's dtype and shape. Lost KV may hold any values."""

    def write(self, start: int, stop: int, shard: torch.Tensor) -> None:
        """Copies a rebuilt chunk into the cache."""

    def prefill(self, tokens: Sequence[int], start: int, stop: int) -> object:
        """Computes the KV of `tokens[start:stop]` on all ranks. The KV before `start` is valid."""


@dataclass(frozen=True)
class RankContext:
    """The objects that one rank's store shares among its requests."""

    layout: Layout
    group: dist.ProcessGroup | None
    rank: int
    rank_count: int
    max_lost_ranks: int
    archive: Archive
    transfer: RecordTransfer
    redundancy: ReplicaScheme | ParityScheme

    def reduce_sum(self, values: torch.Tensor) -> torch.Tensor:
        return self._reduce(values, dist.ReduceOp.SUM)

    def reduce_max(self, *values: float) -> list[float]:
        """Returns each value's maximum over all ranks. The result is identical on every rank."""
        local_values = torch.tensor(values, dtype=torch.float64, device="cpu")
        return list(self._reduce(local_values, dist.ReduceOp.MAX).tolist())

    def _reduce(self, values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        if self.group is not None:
            values = values.to(self.transfer.device)
            wait_for_collective(dist.all_reduce(values, operation, group=self.group, async_op=True))
        return values.cpu()


class RequestChunks:
    def __init__(self, context: RankContext, cache: Cache, seed: bytes) -> None:
        self.context, self.cache, self._seed = context, cache, seed
        self.keys: list[bytes] = []  # of the sealed chunks

    def generate_new_keys(self, tokens: Sequence[int]) -> Iterator[bytes]:
        """Yields keys lazily, so that the device seals a chunk while the next key is hashed."""
        key = self.keys[-1] if self.keys else self._seed
        for index in range(len(self.keys), len(tokens) // self.context.layout.tokens):
            start, stop = self.get_token_range(index)
            yield (key := compute_digest([key.hex(), list(map(int, tokens[start:stop]))]))

    def get_token_range(self, index: int) -> tuple[int, int]:
        return index * self.context.layout.tokens, (index + 1) * self.context.layout.tokens

    def get_encoder_rank(self, index: int) -> int:
        """The rotation starts at a rank that depends on the request, to balance short requests."""
        return (self._seed[0] + index) % self.context.rank_count

    def read_shard(self, index: int) -> torch.Tensor:
        """Copies this rank's shard from the cache to the redundancy scheme's buffer."""
        cached = self.cache.read(*self.get_token_range(index))
        shard = self.context.redundancy.get_shard_buffer()
        typed_shard = self._view_as_layout(shard)
        if (cached.dtype, cached.shape) != (typed_shard.dtype, typed_shard.shape):
            raise ValueError(
                f"chunk {index} is {cached.dtype} of shape {tuple(cached.shape)}, "
                f"and the layout says {typed_shard.dtype} of shape {tuple(typed_shard.shape)}"
            )
        typed_shard.copy_(cached.detach())
        return shard

    def write_shard(self, index: int, shard: torch.Tensor) -> None:
        self.cache.write(*self.get_token_range(index), self._view_as_layout(shard))

    def save(self, index: int, key: bytes) -> None:
        self.read_shard(index)
        self.context.redundancy.save(key, self.get_encoder_rank(index))

    def get_sealed_fingerprints(self) -> torch.Tensor:
        """Returns, by chunk and rank, the fingerprint's two words and whether it was found."""
        context = self.context
        fingerprints = torch.zeros(
            len(self.keys), context.rank_count, 3, dtype=torch.int64, device="cpu"
        )
        for index, key in enumerate(self.keys):
            ranks = list(context.redundancy.get_covered_ranks(self.get_encoder_rank(index)))
            if ranks and (table := context.archive.get(key, TABLE_BYTES)) is not None:
                fingerprints[index, ranks, :2] = torch.from_numpy(
                    table.view("<i8").reshape(-1, 2)[ranks]
                )
                fingerprints[index, ranks, 2] = 1
        return context.reduce_sum(fingerprints) if self.keys else fingerprints

    def _view_as_layout(self, shard: torch.Tensor) -> torch.Tensor:
        return shard.view(self.context.layout.dtype).view(self.context.layout.shape)
