"""Which chunks have parity, and which to seal or rebuild next. Nothing here touches the GPU."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from concordia_retry.kv_pool import NO_BLOCK

from ...scheduling import StepTracker
from ..messages import ParityShape, RebuildTask, SealTask

MIN_CONTEXT_TOKENS = 8192  # a shorter context is quickly prefilled again
# For each token, a rebuild moves fewer bytes between the ranks than prefill's all-reduces do. But
# it verifies the pool once more, so it must save this many tokens of a request's prefill.
MIN_SAVED_TOKENS = 2048
SCAN_INTERVAL_TOKENS = 2048  # scheduled between two searches for long contexts


class _Chunk(NamedTuple):
    entry_index: int
    step_number: int  # that sealed it
    blocks: list[Any]
    block_hashes: list[bytes]

    def is_cached(self) -> bool:
        """Compares identities: a block that is computed again gets a new, equal hash object."""
        pairs = zip(self.blocks, self.block_hashes, strict=True)
        return all(block.block_hash is block_hash for block, block_hash in pairs)


@dataclass
class _Cursor:
    preemption_count: int = 0  # of its request, which has other blocks after each
    chunk_index: int = 0  # the first that may lack parity


class ParityIndex:
    """A chunk's key is the request's hash at its end, which covers the whole prefix."""

    def __init__(
        self, core: Any, get_tracker: Callable[[], StepTracker], shape: ParityShape, block_size: int
    ) -> None:
        self._core, self._get_tracker, self._shape = core, get_tracker, shape
        self._chunk_token_count = shape.chunk_block_count * block_size
        self._chunks: dict[bytes, _Chunk] = {}
        self._keys: dict[int, bytes] = {}  # by entry index
        self._free_entry_indices: deque[int] = deque()
        self._cursors: dict[str, _Cursor] = {}  # by the ids of requests with long contexts
        self._unscanned_token_count = 0

    def get_host_bytes(self) -> int:
        shape = self._shape
        return len(self._chunks) * shape.chunk_bytes + shape.rank_count * shape.pinned_bytes

    def select_seal_tasks(self) -> list[SealTask]:
        """Call once for each scheduled step. Each rank encodes at most one chunk in it."""
        tracker = self._get_tracker()
        self._unscanned_token_count += tracker.scheduled_token_count
        if self._unscanned_token_count >= SCAN_INTERVAL_TOKENS:
            self._scan_requests()
        if not self._cursors:
            return []
        tasks: dict[int, SealTask] = {}  # by encoder
        for key, blocks in self._iterate_unsealed_chunks():
            if key in self._chunks:
                entry_index = self._chunks[key].entry_index
            elif self._free_entry_indices:
                entry_index = self._free_entry_indices[0]
            else:
                break
            if (encoder := self._shape.get_encoder(entry_index)) in tasks:
                break
            if key not in self._chunks:
                self._free_entry_indices.popleft()
            self._remove_chunk(entry_index)
            hashes = [each.block_hash for each in blocks]
            self._chunks[key] = _Chunk(entry_index, tracker.scheduled_step_number, blocks, hashes)
            self._keys[entry_index] = key
            tasks[encoder] = SealTask(entry_index, [each.block_id for each in blocks])
        return list(tasks.values())

    def discard_steps(self) -> None:
        """A step's parity leaves pinned memory in the next step, so that one must be accepted."""
        accepted_step_number = self._get_tracker().accepted_step_number
        for chunk in list(self._chunks.values()):
            if chunk.step_number >= accepted_step_number:
                self._remove_chunk(chunk.entry_index)
        self._unscanned_token_count = SCAN_INTERVAL_TOKENS

    def select_rebuild_tasks(self, unusable_ids_by_rank: Sequence[Set[int]]) -> list[RebuildTask]:
        """Only for unfinished requests: other blocks may never be used, and all clients wait."""
        tasks: dict[int, list[RebuildTask]] = {}  # by entry index; requests can share a prefix
        for request in self._list_long_requests():
            saved_chunks: dict[int, list[RebuildTask]] = {}  # from the first with a lost block on
            for key in self._list_keys(request):
                chunk = self._chunks.get(key)
                chunk_tasks = chunk and _create_rebuild_tasks(chunk, unusable_ids_by_rank)
                if chunk is None or chunk_tasks is None:
                    break  # a prefix cache hit ends at its first missing block
                if chunk_tasks or saved_chunks:
                    saved_chunks[chunk.entry_index] = chunk_tasks
            if len(saved_chunks) * self._chunk_token_count >= MIN_SAVED_TOKENS:
                tasks |= saved_chunks
        return [task for chunk_tasks in tasks.values() for task in chunk_tasks]

    def _list_long_requests(self) -> list[Any]:
        return [
            each
            for each in self._core.scheduler.requests.values()
            if each.num_tokens >= MIN_CONTEXT_TOKENS
            and not each.sampling_params.skip_reading_prefix_cache
        ]

    def _list_keys(self, request: Any) -> Sequence[bytes]:
        block_pool = self._core.scheduler.kv_cache_manager.block_pool
        stride = self._chunk_token_count // block_pool.hash_block_size
        return list(request.block_hashes[stride - 1 :: stride])

    def _scan_requests(self) -> None:
        """Also frees the entries that no unfinished request uses. The oldest is reused first."""
        self._unscanned_token_count, requests = 0, self._list_long_requests()
        self._cursors = {
            each.request_id: self._cursors.get(each.request_id, _Cursor()) for each in requests
        }
        if not requests:
            return
        used_keys = {key for request in requests for key in self._list_keys(request)}
        unused_chunks = [chunk for key, chunk in self._chunks.items() if key not in used_keys]
        self._free_entry_indices = deque(
            [index for index in range(self._shape.entry_count) if index not in self._keys]
            + [chunk.entry_index for chunk in unused_chunks]
        )

    def _iterate_unsealed_chunks(self) -> Iterator[tuple[bytes, list[Any]]]:
        """Yields keys and blocks. Resuming it means that the last chunk has been sealed."""
        scheduler, block_count = self._core.scheduler, self._shape.chunk_block_count
        for request_id, cursor in list(self._cursors.items()):
            if (request := scheduler.requests.get(request_id)) is None:
                del self._cursors[request_id]
                continue
            if cursor.preemption_count != request.num_preemptions:
                cursor.preemption_count, cursor.chunk_index = request.num_preemptions, 0
            if request.num_computed_tokens < (cursor.chunk_index + 1) * self._chunk_token_count:
                continue
            (all_blocks,) = scheduler.kv_cache_manager.get_blocks(request_id).blocks
            in_flight_ids = self._get_tracker().get_in_flight_block_ids()
            keys = self._list_keys(request)[
                : request.num_computed_tokens // self._chunk_token_count
            ]
            for key in keys[cursor.chunk_index :]:
                start = cursor.chunk_index * block_count
                blocks = list(all_blocks[start : start + block_count])
                if any(not each.block_hash or each.block_id in in_flight_ids for each in blocks):
                    break
                # The chunk can have duplicates of these blocks, which only count while in use.
                chunk = self._chunks.get(key)
                if not (chunk and chunk.is_cached() and chunk.blocks[-1].ref_cnt):
                    yield key, blocks
                cursor.chunk_index += 1

    def _remove_chunk(self, entry_index: int) -> None:
        if entry_index in self._keys:
            del self._chunks[self._keys.pop(entry_index)]


def _create_rebuild_tasks(
    chunk: _Chunk, unusable_ids_by_rank: Sequence[Set[int]]
) -> list[RebuildTask] | None:
    """Returns None if a block of `chunk` is evicted, or is lost in several ranks."""
    block_ids = [each.block_id for each in chunk.blocks]
    lost_ids_by_rank = [each & set(block_ids) for each in unusable_ids_by_rank]
    lost_count = len(set[int]().union(*lost_ids_by_rank))
    if not chunk.is_cached() or sum(map(len, lost_ids_by_rank)) > lost_count:
        return None
    return [
        RebuildTask(
            chunk.entry_index,
            block_ids,
            rank,
            [each if each in lost_ids else NO_BLOCK for each in block_ids],
        )
        for rank, lost_ids in enumerate(lost_ids_by_rank)
        if lost_ids
    ]
