"""Finds corruption that causes no fault, by checking weights and KV against their fingerprints.

The share that is checked after a step is the time since the last check over PERIOD_SECONDS. So the
cost is a fixed share of the time, and the first step after a long idle time checks everything.
"""

import time
from collections.abc import Iterable
from typing import Any

import torch

from .kv_pool import KVPool

PERIOD_SECONDS = 8.0
WEIGHTS, KV_POOL = "the weights", "the KV pool"
_MIN_INTERVAL_SECONDS = 0.01  # a launch costs the host the same whatever it checks
_CHUNK_BYTES = 1 << 17
_RECORD_BYTES = 24  # of `struct Chunk`


class Scrubber:
    def __init__(self, pool: KVPool, device: Any) -> None:
        self._pool, self._device = pool, device
        self._weight_ranges: set[tuple[int, int]] = set()
        self._chunk_table: Any = None
        self._chunk_count = self._chunk_address = 0
        self._flag_tensor = torch.zeros(2, dtype=torch.int32, pin_memory=True)
        self._flags = memoryview(self._flag_tensor.numpy())
        self._flag_address = self._flag_tensor.data_ptr()
        self._position, self._check_time = 0.0, time.monotonic()  # the position is in [0, 1)

    def record_weights(self, parameters: Iterable[Any]) -> None:
        """Takes their present content as right."""
        storages = (each.untyped_storage() for each in parameters if each.device == self._device)
        ranges = {(each.data_ptr(), each.nbytes()) for each in storages}
        if ranges != self._weight_ranges:
            chunks = [
                (address + offset, min(size - offset, _CHUNK_BYTES), 0)
                for address, size in sorted(ranges)
                for offset in range(0, size, _CHUNK_BYTES)
            ]
            self._chunk_table = torch.tensor(chunks, dtype=torch.int64, device=self._device)
            self._chunk_count, self._chunk_address = len(chunks), self._chunk_table.data_ptr()
            self._weight_ranges = ranges
        self._launch(range(self._chunk_count), range(0), is_recording=True)

    def check_next_share(self) -> None:
        """Call when every row that queued work writes has its fingerprint queued too."""
        now = time.monotonic()
        if now - self._check_time < _MIN_INTERVAL_SECONDS:
            return
        end = self._position + min((now - self._check_time) / PERIOD_SECONDS, 1)
        self._check_share(self._position, min(end, 1))
        if end > 1:
            self._check_share(0, end - 1)
        self._position, self._check_time = end % 1, now

    def find_mismatch(self) -> str | None:
        """What the checks that have finished found corrupted, if anything."""
        return WEIGHTS if self._flags[0] else KV_POOL if self._flags[1] else None

    def clear_mismatches(self) -> None:
        self._flags[0] = self._flags[1] = 0

    def are_weights_intact(self) -> bool:
        self._flags[0] = 0
        self._launch(range(self._chunk_count), range(0))
        torch.cuda.synchronize()
        return not self._flags[0]

    def _check_share(self, start: float, end: float) -> None:
        chunk_count, slot_count = self._chunk_count, self._pool.slot_count
        self._launch(
            range(int(start * chunk_count), int(end * chunk_count)),
            range(int(start * slot_count), int(end * slot_count)),
        )

    def _launch(self, chunks: range, slots: range, is_recording: bool = False) -> None:
        if block_count := len(chunks) + len(slots):
            address = self._chunk_address + chunks.start * _RECORD_BYTES
            fields = address, len(chunks), slots.start, is_recording, self._flag_address
            self._pool.launch_scrub(block_count, *fields)
