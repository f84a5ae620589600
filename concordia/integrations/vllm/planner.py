"""The scheduler's side: which chunks every rank holds, and what each step saves and loads."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from concordia.integrations.engines import compute_files_digest
from concordia.record_cache.archive import NO_PARENT, compute_digest
from concordia.record_cache.blocks import Chunk


@dataclass
class _TrackedRequest:
    request: Any
    adapter: str
    cached_token_count: int = 0  # tokens that vLLM's own cache had for it
    saved_chunk_count: int = 0  # chunks that need no saving


class Planner:
    """`manager` is vLLM's KVCacheManager."""

    def __init__(self, manager: Any, block_tokens: int, blocks_per_chunk: int) -> None:
        self._manager = manager
        self._block_tokens, self._blocks_per_chunk = block_tokens, blocks_per_chunk
        self._chunk_tokens = block_tokens * blocks_per_chunk
        self._stored_keys: set[bytes] = set()
        self._tracked: dict[str, _TrackedRequest] = {}
        self._adapters: dict[str, str | None] = {}
        self._loads: dict[str, list[Chunk]] = {}
        self._start_time = time.time()  # before vLLM loads any adapter
        self.is_stopped = False

    def set_stored_keys(self, stored_chunks: Iterable[Sequence[bytes]]) -> None:
        """A chunk is loadable only if every rank has it."""
        self._stored_keys = set.intersection(*map(set, stored_chunks))

    def remove_chunks(self, keys: Iterable[bytes]) -> None:
        self._stored_keys.difference_update(keys)

    def count_loadable_tokens(self, request: Any, cached_token_count: int) -> int:
        """Returns how many tokens after the first `cached_token_count` can be loaded."""
        adapter = self._identify_adapter(request.lora_request)
        # An image's name in a block's hash may be a counter, or the client's choice.
        if self.is_stopped or request.mm_features or adapter is None:
            self.remove_request(request)
            return 0
        tracked = _TrackedRequest(request, adapter, cached_token_count)
        self._tracked[request.request_id] = tracked
        if (request.sampling_params or request.pooling_params).skip_reading_prefix_cache:
            return 0
        index = cached_token_count // self._chunk_tokens
        # The last token must be computed, since it gives the logits.
        full_chunk_count = self._count_full_chunks(request, request.num_tokens - 1)
        while index < full_chunk_count and self._compute_key(tracked, index) in self._stored_keys:
            index += 1
        return max(0, index * self._chunk_tokens - cached_token_count)

    def schedule_loads(self, request: Any, token_count: int) -> None:
        """vLLM has allocated blocks for `token_count` tokens. Earlier blocks may be shared."""
        if not token_count:
            return
        tracked, blocks_per_chunk = self._tracked[request.request_id], self._blocks_per_chunk
        (blocks,) = self._manager.get_block_ids(request.request_id)
        start = tracked.cached_token_count // self._block_tokens
        stop = -(-(tracked.cached_token_count + token_count) // self._block_tokens)
        self._loads[request.request_id] = [
            Chunk(
                self._compute_key(tracked, first_block // blocks_per_chunk),
                blocks[max(first_block, start) : min(first_block + blocks_per_chunk, stop)],
                max(0, start - first_block),
            )
            for first_block in range(start - start % blocks_per_chunk, stop, blocks_per_chunk)
        ]

    def take_loads(self) -> dict[str, list[Chunk]]:
        loads, self._loads = self._loads, {}
        return loads

    def take_saves(self, scheduled_counts: Mapping[str, int]) -> list[Chunk]:
        """Returns the new chunks that are full once the scheduled tokens are computed."""
        saves, size = [], self._blocks_per_chunk
        for request_id, token_count in scheduled_counts.items():
            if self.is_stopped or (tracked := self._tracked.get(request_id)) is None:
                continue
            request = tracked.request
            full_chunk_count = self._count_full_chunks(
                request, request.num_computed_tokens + token_count
            )
            if full_chunk_count > tracked.saved_chunk_count:
                (blocks,) = self._manager.get_block_ids(request_id)
                for index in range(tracked.saved_chunk_count, full_chunk_count):
                    if (key := self._compute_key(tracked, index)) not in self._stored_keys:
                        self._stored_keys.add(key)  # a rank reports a failed write
                        parent = self._compute_key(tracked, index - 1) if index else NO_PARENT
                        saves.append(
                            Chunk(key, blocks[index * size : (index + 1) * size], parent=parent)
                        )
                tracked.saved_chunk_count = full_chunk_count
        return saves

    def remove_request(self, request: Any) -> None:
        self._tracked.pop(request.request_id, None)

    def _count_full_chunks(self, request: Any, token_count: int) -> int:
        """A step may be scheduled before its token is known, and so before its block's hash."""
        return min(
            token_count // self._chunk_tokens, len(request.block_hashes) // self._blocks_per_chunk
        )

    def _compute_key(self, tracked: _TrackedRequest, index: int) -> bytes:
        """A block's hash covers all tokens so far, the cache salt and the adapter's name."""
        last = tracked.request.block_hashes[(index + 1) * self._blocks_per_chunk - 1]
        return compute_digest([last.hex(), tracked.adapter])

    def _identify_adapter(self, lora: Any) -> str | None:
        """None if its weights cannot be identified: they are not local, or have been replaced."""
        if lora is None:
            return ""
        files_digest = (
            None if lora.load_inplace else compute_files_digest(lora.lora_path, self._start_time)
        )
        # After its files change, it is unknown which version vLLM has loaded.
        if self._adapters.setdefault(lora.lora_path, files_digest) != files_digest:
            self._adapters[lora.lora_path] = None
        return self._adapters[lora.lora_path]
