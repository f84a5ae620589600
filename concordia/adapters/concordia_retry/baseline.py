"""The baseline: a checkpoint of all GPU memory that is allocated between steps, except the KV pool.

A step overwrites or frees what it allocates, with one exception: a constant or a workspace that is
created on first use. The baseline has no copy of that. So allocations are compared with the
baseline's, often enough to take a new one, and exactly before any retry.
"""

import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from . import shim
from .errors import RetryRefusedError

AddressRange = tuple[int, int]  # an address and a size


class _Allocations(NamedTuple):
    live_blocks: set[AddressRange]
    free_blocks: list[AddressRange]
    external_bytes: int  # that libraries allocated without PyTorch

    @property
    def total_bytes(self) -> int:
        return sum(size for _, size in self.live_blocks) + self.external_bytes


def _list_blocks(segments: Iterable[Any], state: str) -> list[AddressRange]:
    blocks = (block for segment in segments for block in segment["blocks"])
    return [(each["address"], each["size"]) for each in blocks if each["state"] == state]


class Volatile(NamedTuple):
    """Tensors that never count as saved, and never call for a new baseline. The adapter must free
    them all before `require_coverage`.
    """

    stream: int | None = None  # all that are allocated on it after the Baseline is created
    list_tensors: Callable[[], Iterable[Any]] = tuple  # any others


class Baseline:
    def __init__(
        self, device: Any, kv_ranges: Sequence[AddressRange], volatile: Volatile | None = None
    ) -> None:
        self._volatile = volatile or Volatile()
        # PyTorch reuses streams, so that one can have the tensors of an earlier user.
        self._initial_blocks = self._get_stream_blocks(torch.cuda.memory_snapshot())
        self._device_index, self._kv_ranges = device.index, kv_ranges
        self._allocations = _Allocations(set(), [], 0)
        self._requested_bytes = 0  # `total_bytes` at the last `save`, even if that failed
        self._checked_summaries: set[tuple[int, ...]] = set()

    def save(self) -> None:
        """No step may hold a tensor. It fails after a fault or a timeout, or if a log is full."""
        gc.collect()  # else a new tensor could take a dead one's block, and pass as saved
        allocations = self._get_allocations(ignores_volatile=True)
        self._requested_bytes = allocations.total_bytes
        kv_addresses = {address for address, _ in self._kv_ranges}
        # The allocator's block can be longer than the storage in it.
        kv_blocks = [block for block in allocations.live_blocks if block[0] in kv_addresses]
        if shim.save_baseline([*self._kv_ranges, *kv_blocks, *allocations.free_blocks]):
            self._allocations = allocations
            self._checked_summaries.clear()

    def is_check_due(self, in_flight_count: int) -> bool:
        """True once for each new summary of allocations. Cheap, and steps may be in flight."""
        statistics = torch._C._cuda_memoryStats(self._device_index)
        summary = (
            in_flight_count,  # each such step holds a few tensors
            statistics["allocation"]["all"]["current"],
            statistics["requested_bytes"]["large_pool"]["current"],
            shim.get_allocated_bytes() - statistics["reserved_bytes"]["all"]["current"],
        )
        is_new = summary not in self._checked_summaries
        self._checked_summaries.add(summary)
        return is_new

    def find_new_allocation(self) -> str | None:
        """Describes memory that was allocated after the baseline. No step may hold a tensor."""
        return self._find_new_allocation(ignores_volatile=True)

    def has_shrunk(self) -> bool:
        """Whether less memory is allocated than at the last `save`. No step may hold a tensor."""
        return self._get_allocations(ignores_volatile=True).total_bytes < self._requested_bytes

    def require_coverage(self) -> None:
        if description := self._find_new_allocation(ignores_volatile=False):
            raise RetryRefusedError(f"{description} after the last baseline, so there is no copy")

    def _get_stream_blocks(self, segments: Iterable[Any]) -> set[AddressRange]:
        segments = (each for each in segments if each["stream"] == self._volatile.stream)
        return set(_list_blocks(segments, "active_allocated"))

    def _get_allocations(self, ignores_volatile: bool) -> _Allocations:
        segments = torch.cuda.memory_snapshot()
        live_blocks = set(_list_blocks(segments, "active_allocated"))
        self._initial_blocks &= live_blocks
        if ignores_volatile:
            live_blocks -= self._get_stream_blocks(segments) - self._initial_blocks
            addresses = {each.data_ptr() for each in self._volatile.list_tensors()}
            live_blocks = {block for block in live_blocks if block[0] not in addresses}
        return _Allocations(
            live_blocks,
            _list_blocks(segments, "inactive"),
            shim.get_allocated_bytes() - sum(segment["total_size"] for segment in segments),
        )

    def _find_new_allocation(self, ignores_volatile: bool) -> str | None:
        if not self._compare_allocations(ignores_volatile):
            return None
        # A reference cycle may hold it, or may have been collected since the snapshot.
        gc.collect()
        description = self._compare_allocations(ignores_volatile)
        if description and not ignores_volatile and gc.get_freeze_count():
            gc.unfreeze()  # engines freeze their start-up objects, such as a radix tree's root
            gc.collect()
            gc.freeze()
            description = self._compare_allocations(ignores_volatile)
        return description

    def _compare_allocations(self, ignores_volatile: bool) -> str | None:
        allocations = self._get_allocations(ignores_volatile)
        # A block that has been freed has no valid copy, whatever takes it next.
        self._allocations.live_blocks.intersection_update(allocations.live_blocks)
        if new_blocks := allocations.live_blocks - self._allocations.live_blocks:
            byte_count = sum(size for _, size in new_blocks)
            return f"{len(new_blocks)} tensors of {byte_count} bytes in all were allocated"
        if byte_count := allocations.external_bytes - self._allocations.external_bytes:
            return f"{byte_count:+} bytes were allocated outside PyTorch"
        return None
