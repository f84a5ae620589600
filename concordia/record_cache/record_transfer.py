"""Copies records asynchronously between one device buffer and an archive."""

import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import islice

import numpy as np
import torch

from concordia.record_cache.archive import MAX_PENDING, NO_PARENT, Archive
from concordia.record_cache.pages import Bytes, round_up_to_pages
from concordia.record_cache.pinned_ring import PinnedRing

ReadResults = Iterator[float | None]


def _create_ring(buffer: torch.Tensor) -> PinnedRing | None:
    if not buffer.is_cuda:
        return None
    ring = PinnedRing(buffer.device, len(buffer))
    buffer.record_stream(ring.stream)
    return ring


class RecordTransfer:
    """Pending records are in pageable memory."""

    def __init__(self, archive: Archive, device: torch.device) -> None:
        self._archive = archive
        self._buffer = torch.zeros(archive.size, dtype=torch.uint8, device=device)
        self.device: torch.device = self._buffer.device
        self._ring = _create_ring(self._buffer)
        self._free_host_buffers: list[Bytes] = []  # a new one would take page faults

    def get_buffer(self) -> torch.Tensor:
        """Returns the device buffer. The current stream waits for the last copy to or from it."""
        if self._ring:
            self._ring.join_stream()
        return self._buffer

    def send(self, key: bytes, parent: bytes = NO_PARENT) -> None:
        """Starts the buffer's copy to the host, and does not wait for it."""
        record = self._take_host_buffer()[: self._archive.size]
        if self._ring:
            self._archive.put(key, record, self._ring.start_download(self._buffer, record), parent)
        else:
            torch.from_numpy(record).copy_(self._buffer)
            self._archive.put(key, record, parent=parent)

    def prefetch(self, requests: Iterable[tuple[bytes, int]], check: bool = True) -> ReadResults:
        """Starts to read records ahead. Each request is a key and the number of bytes needed.

        Each step of the iterator starts the next record's copy to the buffer, and yields the read's
        seconds, or None for a miss. The read-ahead grows with each step, since the caller may stop
        early.
        """
        reads = (self._start_read(key, size, check) for key, size in list(requests))
        pending_reads = deque(islice(reads, 1))

        def deliver_records() -> ReadResults:
            while pending_reads:
                record, read = pending_reads.popleft()
                pending_reads.extend(islice(reads, min(2, MAX_PENDING - len(pending_reads))))
                if (seconds := read.result()) is not None:
                    self._start_upload(record)
                yield seconds

        return deliver_records()

    def wait_for_device(self) -> None:
        if self._buffer.is_cuda:
            torch.cuda.current_stream(self.device).synchronize()

    def _start_upload(self, record: Bytes) -> None:
        target = self._buffer[: len(record)]
        if self._ring:
            self._ring.start_upload(record, target)
        else:
            target.copy_(torch.from_numpy(record))

    def _start_read(self, key: bytes, size: int, check: bool) -> tuple[Bytes, Future[float | None]]:
        host_buffer = self._take_host_buffer()
        pages = host_buffer[: round_up_to_pages(size)]
        return host_buffer[:size], self._archive.read_into(key, pages, check)

    def _take_host_buffer(self) -> Bytes:
        """Its memory is reused once neither the result nor a slice of it is referenced."""
        if self._free_host_buffers:
            memory = self._free_host_buffers.pop()
        else:
            memory = np.empty(round_up_to_pages(self._archive.size), np.uint8)
        # Slices of a plain view would refer to `memory` itself, and not keep the view alive.
        host_buffer = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(host_buffer, self._free_host_buffers.append, memory)
        return host_buffer
