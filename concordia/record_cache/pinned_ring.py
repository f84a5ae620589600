"""Copies of any size between a GPU and pageable memory, through a fixed ring of pinned slots."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
import torch

from concordia.record_cache.pages import Bytes

SLOT_COUNT, SLOT_BYTES = 8, 8 << 20  # a power of two, which torch's pinned allocator does not pad


class _Piece(NamedTuple):
    enqueued: threading.Event  # set once its GPU copy is in the ring's stream, or it has failed
    finished: Future[None]


class PinnedRing:
    """Each slot has a thread, so that GPU copies overlap with host copies and with the caller.

    A copy starts after the work that is now in the current stream. Call `join_stream` before more
    work uses its device memory. Only one thread may call the methods.
    """

    def __init__(self, device: torch.device, max_copy_bytes: int) -> None:
        self._device, self._slot_bytes = device, min(SLOT_BYTES, max_copy_bytes)
        self.stream = torch.cuda.Stream(device)
        self._free_slots = SimpleQueue[torch.Tensor]()
        for _ in range(SLOT_COUNT):  # in advance, since pinning is slower than a copy
            self._free_slots.put(
                torch.empty(self._slot_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            )
        # A new thread would be on the first GPU.
        self._executor = ThreadPoolExecutor(
            SLOT_COUNT, "concordia-copy", torch.cuda.set_device, (device,)
        )
        self._pieces: list[_Piece] = []  # of the last copy, until all are enqueued

    def start_download(self, source: torch.Tensor, target: Bytes) -> Callable[[], object]:
        """Returns a function, for any thread, that waits until `target` is complete."""
        pieces = self._start_copy(self._download_piece, source, target)
        return lambda: [each.finished.result() for each in pieces]

    def start_upload(self, source: Bytes, target: torch.Tensor) -> None:
        """`source` must not change until `join_stream` has returned."""
        self._start_copy(self._upload_piece, target, source)

    def join_stream(self) -> None:
        """Makes the current stream wait for all copies. The host waits only for free slots."""
        try:
            self._wait_until_enqueued()
        finally:
            torch.cuda.current_stream(self._device).wait_stream(self.stream)

    def _wait_until_enqueued(self) -> None:
        for piece in self._pieces:
            piece.enqueued.wait()
        pieces, self._pieces = self._pieces, []
        for piece in pieces:
            if piece.finished.done():
                piece.finished.result()  # raises the error of a copy that was never enqueued

    def _start_copy(
        self,
        copy_piece: Callable[[torch.Tensor, torch.Tensor, Bytes, threading.Event], None],
        device_bytes: torch.Tensor,
        host_bytes: Bytes,
    ) -> list[_Piece]:
        def run_with_slot(part: slice, enqueued: threading.Event) -> None:
            slot = self._free_slots.get()
            try:
                # The caller's tensors may be inference tensors, and that mode is per thread.
                with torch.inference_mode(), torch.cuda.stream(self.stream):
                    host_part = host_bytes[part]
                    copy_piece(slot[: len(host_part)], device_bytes[part], host_part, enqueued)
            finally:
                self._free_slots.put(slot)

        self._wait_until_enqueued()
        self.stream.wait_stream(torch.cuda.current_stream(self._device))
        for start in range(0, len(host_bytes), self._slot_bytes):
            part, enqueued = slice(start, start + self._slot_bytes), threading.Event()
            finished = self._executor.submit(run_with_slot, part, enqueued)
            finished.add_done_callback(partial(_set_event, enqueued))
            self._pieces.append(_Piece(enqueued, finished))
        return self._pieces

    def _download_piece(
        self, slot: torch.Tensor, source: torch.Tensor, target: Bytes, enqueued: threading.Event
    ) -> None:
        self._run_gpu_copy(source, slot, enqueued)
        np.copyto(target, slot.numpy())

    def _upload_piece(
        self, slot: torch.Tensor, target: torch.Tensor, source: Bytes, enqueued: threading.Event
    ) -> None:
        np.copyto(slot.numpy(), source)
        self._run_gpu_copy(slot, target, enqueued)

    def _run_gpu_copy(
        self, source: torch.Tensor, target: torch.Tensor, enqueued: threading.Event
    ) -> None:
        target.copy_(source, non_blocking=True)
        copied = self.stream.record_event(torch.cuda.Event(blocking=True))
        enqueued.set()  # only now, or `copied` could also wait for the caller's later work
        copied.synchronize()


def _set_event(event: threading.Event, _future: object) -> None:
    event.set()
