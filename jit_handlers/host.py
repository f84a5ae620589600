"""The handlers for host memory. They use the GPU's tables and results, and are synchronous."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jit_handlers import host_kernels as kernels
from jit_handlers.layout import PAGE_BYTES, SPAN_PAGES, ffi
from jit_handlers.scans import (
    Changes,
    Operator,
    Pass,
    Pool,
    Specialization,
    Words,
    compute_host_fingerprint,
    derive_keys,
)

_MAX_THREADS = 16  # more add no memory bandwidth
_MIN_PAGES_PER_THREAD = 1024  # fewer do not amortize waking a thread
_COMPARISON_MODES = {
    "delta": kernels.BY_FINGERPRINT,
    "listed": kernels.BY_FINGERPRINT,
    "shadow": kernels.BY_SHADOW,
    "dense": kernels.ALWAYS,
    "compare": kernels.COMPARE_ONLY,
    "audit": kernels.COMPARE_ONLY,
}

Numbers = NDArray[np.int64]


class HostDevice:
    """Host memory, with the interface of `Device`. Every call is synchronous."""

    def __init__(self) -> None:
        self._buffers: dict[int, NDArray[np.uint8]] = {}

    def use_context(self, stream: int | None = None) -> AbstractContextManager[object]:
        return nullcontext()

    def allocate(self, size: int) -> int:
        buffer = np.empty(size, np.uint8)
        self._buffers[buffer.ctypes.data] = buffer
        return buffer.ctypes.data

    def free(self, address: int) -> None:
        del self._buffers[address]

    def clear(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self.copy(address, array.ctypes.data, array.nbytes)

    def wait_for_event(self) -> None:
        pass

    record_event = wait_for_all = wait_for_event

    def close(self) -> None:
        self._buffers.clear()


class HostScanner:
    def __init__(self, seed: int, capacity: int) -> None:
        self.capacity = capacity
        self.zero_fingerprint = compute_host_fingerprint(bytes(PAGE_BYTES), seed)
        self.pages = np.empty((capacity, PAGE_BYTES), np.uint8)
        self._keys = ffi.new("struct keys *", derive_keys(seed))
        self._keys_address = int(ffi.cast("intptr_t", self._keys))
        self._thread_count = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
        self._executor = ThreadPoolExecutor(self._thread_count, "concordia-scan")

    def start(self, spans: Words, passes: Sequence[Pass], pools: Sequence[Pool] = ()) -> None:
        self._spans = spans.view(np.int64)
        empty = np.empty(0, np.int64)
        changed, zeroed = [empty], [empty]
        for scan_pass in passes:
            if scan_pass.operator != "audit":
                numbers, page_states = self._classify_pages(scan_pass, pools)
                changed.append(numbers[page_states == kernels.CHANGED])
                zeroed.append(numbers[page_states == kernels.ZEROED])
        staged, overflowed = np.split(np.concatenate(changed), [self.capacity])
        fingerprints = np.zeros((len(staged), 2), np.int64)
        if any(scan_pass.operator != "compare" for scan_pass in passes):
            self._run_parallel(kernels.stage_pages, [staged, self.pages, fingerprints])
        audits = [
            self._classify_pages(scan_pass, pools)
            for scan_pass in passes
            if scan_pass.operator == "audit"
        ]
        failed_pages = [
            int(numbers[page_states.argmax()])
            for numbers, page_states in audits
            if page_states.any()
        ]
        overflow_counts = None
        if len(overflowed):
            overflow_counts = np.bincount(overflowed // SPAN_PAGES, minlength=len(spans)).astype(
                np.uint32
            )
        self._changes = Changes(
            staged.view(np.uint64),
            fingerprints.view(np.uint64) ^ self.zero_fingerprint,
            np.concatenate(zeroed).view(np.uint64),
            overflow_counts,
            min(failed_pages, default=None),
        )

    def collect(self) -> Changes:
        return self._changes

    def scan(self, operator: Operator, spans: Words) -> Changes:
        self.start(spans, [Pass(operator, 0, len(spans), Specialization.of(spans))])
        return self._changes

    def drain(self, changes: Changes) -> NDArray[np.uint8]:
        return self.pages[: len(changes.pages)]

    def restore(self, spans: Words, sources: Words) -> tuple[int, int]:
        self._spans, numbers = spans.view(np.int64), np.flatnonzero(sources)
        page_states = np.zeros(len(numbers), np.uint8)
        self._run_parallel(kernels.classify_pages, [numbers, page_states], kernels.COMPARE_ONLY)
        numbers = numbers[page_states != 0]
        mismatches = np.zeros(len(numbers), np.uint8)
        self._run_parallel(
            kernels.restore_pages, [numbers, sources.view(np.int64).take(numbers), mismatches]
        )
        return len(numbers), int(np.count_nonzero(mismatches))

    def _classify_pages(
        self, scan_pass: Pass, pools: Sequence[Pool]
    ) -> tuple[Numbers, NDArray[np.uint8]]:
        if scan_pass.operator == "listed":
            numbers = np.concatenate([_list_dirty_pages(pool) for pool in pools])
        else:
            first = scan_pass.first_span * SPAN_PAGES
            numbers = np.arange(first, first + scan_pass.span_count * SPAN_PAGES)
        page_states = np.zeros(len(numbers), np.uint8)
        self._run_parallel(
            kernels.classify_pages, [numbers, page_states], _COMPARISON_MODES[scan_pass.operator]
        )
        return numbers, page_states

    def _run_parallel(
        self, kernel: Callable[..., None], columns: list[NDArray[Any]], *arguments: int
    ) -> None:
        """Runs a kernel over rows of `columns`, as many as the first has, on several threads."""

        def run(start: int) -> None:
            part = (column[start : start + rows_per_task] for column in columns)
            kernel(*part, self._spans, self._keys_address, *arguments)

        count = len(columns[0])
        rows_per_task = max(_MIN_PAGES_PER_THREAD, -(-count // (4 * self._thread_count)))
        if count <= rows_per_task:
            return run(0)
        futures = [self._executor.submit(run, start) for start in range(0, count, rows_per_task)]
        try:
            for future in futures:
                future.result()
        finally:
            wait(futures)  # also after Ctrl-C, since the tasks' memory is about to be freed
        return None


def _view_memory(address: int, count: int, dtype: str) -> NDArray[Any]:
    size = count * np.dtype(dtype).itemsize
    return np.asarray(ffi.buffer(ffi.cast("char *", address), size)).view(dtype)


def _list_dirty_pages(pool: Pool) -> Numbers:
    """Returns the distinct pages that the pool's dirty blocks overlap."""
    blocks = np.flatnonzero(_view_memory(pool.flags, pool.entries, "?"))
    if pool.table:
        blocks = _view_memory(pool.table, pool.entries, f"i{pool.table_width}")[blocks].astype(
            np.int64
        )
        blocks = blocks[(blocks >= 0) & (blocks < pool.blocks)]
    starts = (np.arange(pool.planes)[:, None] * pool.blocks + blocks).ravel() * pool.block_bytes
    last = (starts + pool.block_bytes - 1) // PAGE_BYTES
    pages = starts[:, None] // PAGE_BYTES + np.arange(pool.block_bytes // PAGE_BYTES + 2)
    numbers: Numbers = np.unique(pages[pages <= last[:, None]]) + pool.first_span * SPAN_PAGES
    return numbers
