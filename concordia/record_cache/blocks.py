"""Replicas of one rank's paged KV, by key, for an engine that loses all its ranks at once."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from concordia.record_cache.archive import NO_PARENT, Archive
from concordia.record_cache.record_transfer import RecordTransfer


class Chunk(NamedTuple):
    key: bytes
    blocks: list[int]
    first_block: int = 0  # for a partial load, the index in the chunk of `blocks[0]`
    parent: bytes = NO_PARENT  # for a save, the key of the previous chunk


class BlockStore:
    """Each of `layers` has blocks on its first axis. A chunk is `blocks_per_chunk` of each layer's.

    GPU work is ordered on the current stream.
    """

    def __init__(
        self,
        state_dir: str | os.PathLike[str] | None,
        identity: Mapping[str, Any],
        layers: Sequence[torch.Tensor],
        blocks_per_chunk: int,
        budget: int | str | None = None,
        rank_count: int = 1,
        on_loss: Callable[[bytes], object] = lambda key: None,
    ) -> None:
        self._layers = [layer.view(torch.uint8) for layer in layers]
        self._blocks_per_chunk = blocks_per_chunk
        self._layer_bytes = [blocks_per_chunk * layer[0].numel() for layer in self._layers]
        # Some attention kernels permute a block's axes, so the strides are part of the identity.
        layer_formats = [
            (str(layer.dtype), layer.shape[1:], _get_axis_order(layer[0])) for layer in layers
        ]
        identity = {**identity, "blocks": blocks_per_chunk, "forms": layer_formats}
        self.archive = Archive(
            state_dir, identity, sum(self._layer_bytes), budget, rank_count, on_loss
        )
        self._transfer = RecordTransfer(self.archive, layers[0].device)

    def save(self, chunk: Chunk) -> None:
        if len(chunk.blocks) != self._blocks_per_chunk:
            raise ValueError(
                f"a chunk has {self._blocks_per_chunk} blocks, not {len(chunk.blocks)}"
            )
        index = self._create_index(chunk)
        for layer, staged in self._iterate_staging():
            torch.index_select(layer, 0, index, out=staged)
        self._transfer.send(chunk.key, chunk.parent)

    def load(self, chunks: Sequence[Chunk]) -> int:
        """Stops at the first missing or damaged chunk, and returns how many were loaded."""
        read_results = self._transfer.prefetch((chunk.key, self.archive.size) for chunk in chunks)
        for position, (chunk, read_seconds) in enumerate(zip(chunks, read_results, strict=True)):
            if read_seconds is None:
                return position
            index = self._create_index(chunk)
            part = slice(chunk.first_block, chunk.first_block + len(chunk.blocks))
            for layer, staged in self._iterate_staging():
                layer.index_copy_(0, index, staged[part])
        return len(chunks)

    def _create_index(self, chunk: Chunk) -> torch.Tensor:
        return torch.tensor(chunk.blocks, device="cpu").to(self._transfer.device, non_blocking=True)

    def _iterate_staging(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        parts = self._transfer.get_buffer().split(self._layer_bytes)
        for layer, part in zip(self._layers, parts, strict=True):
            yield layer, part.view(self._blocks_per_chunk, *layer.shape[1:])


def _get_axis_order(block: torch.Tensor) -> list[int]:
    return sorted((axis for axis, size in enumerate(block.shape) if size > 1), key=block.stride)
