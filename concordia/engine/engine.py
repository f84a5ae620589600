"""Checkpoints and restores of another process's memory. See checkpoint/transfer.py."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from concordia.checkpoint import transfer
from concordia.checkpoint.transfer import STAGING_PAGES, Spans
from concordia.engine.messages import PrepareResult
from concordia.log import Fill, Log, LogFull
from concordia.log.layout import PAGE_LIMIT
from interpose.protocol import DrainMode, SharedPage
from jit_handlers.compiler import SOURCES, compile_cached
from jit_handlers.device import Device, DriverError, Mapping
from jit_handlers.fingerprint import Fingerprinter, get_min_stack_bytes
from jit_handlers.layout import PAGE_BYTES, SPAN_BYTES, SPAN_PAGES
from jit_handlers.scans import FINGERPRINT_BYTES, Changes, Words, create_span_table
from jit_handlers.worker import Worker

# A rescan delays the program by 0.7 ms, and a drain by up to 0.4 ms through PCIe contention. At
# this interval they add under 10% to a token's latency.
_THROTTLE_SECONDS = 0.01


@dataclass
class Region:
    mapping: Mapping
    first_page: int
    fingerprints: int

    @property
    def page_count(self) -> int:
        return self.mapping.size // PAGE_BYTES


def _count_pages(changes: Changes) -> int:
    """Includes those that overflowed the staging buffer."""
    counts = changes.overflow_counts
    return len(changes.pages) + (0 if counts is None else int(counts.sum()))


class DevicePinner:
    """Lets the GPU copy straight to and from the log, for page tables of 0.2% of its size."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def pin(self, address: int, size: int) -> bool:
        with suppress(DriverError), self._device.use_context():
            self._device.register(address, size)
            return True
        return False

    def unpin(self, address: int) -> None:
        self._device.unregister(address)


class Engine:
    def __init__(self, log_fd: int, budget: int, shared_page: SharedPage) -> None:
        self._device, self._shared_page = Device(), shared_page
        self._log = log = Log(log_fd, budget, pinner=DevicePinner(self._device))
        self._device.register(shared_page.address, shared_page.SIZE)
        self._worker = Worker(
            self._device, stack_bytes=get_min_stack_bytes(self._device.architecture)
        )
        self._handler = Fingerprinter(self._device, self._worker, log.seed, STAGING_PAGES)
        self._device.shrink_stacks()
        self._worker.launch()  # stacks grow now, before the program measures free memory
        self._device.synchronize()
        self._regions: dict[int, Region] = {}
        self._spans: Spans | None = None
        self._coverage: int | None = None
        self._prepared_barrier_id = (
            0  # the barrier that the open transaction is a complete checkpoint of
        )
        self._uncommitted: list[Words] = []  # pages, at least one of each region that has any

    @property
    def checkpoint(self) -> int:
        return self._log.committed

    def attach(self, first_page: int, size: int, fd: int) -> None:
        mapping = Mapping(self._device, fd, size)
        fingerprints = self._device.allocate(size // PAGE_BYTES * FINGERPRINT_BYTES)
        region = self._regions[first_page] = Region(mapping, first_page, fingerprints)
        self._spans = None
        if self._uncommitted:  # the transaction may hold pages of an earlier region at this address
            self._discard(region)
            self._device.clear(fingerprints, region.page_count * FINGERPRINT_BYTES)
        else:
            self._load_fingerprints(region)

    def detach(self, first_page: int) -> None:
        region = self._regions.pop(first_page)
        self._spans = None
        self._device.free(region.fingerprints)
        region.mapping.close()
        self._discard(region)

    def set_coverage(self, mask: int | None) -> None:
        """Limits checkpoints and restores to the spans whose bit is set. Span i starts at page
        i * SPAN_PAGES. None covers all.
        """
        self._coverage, self._spans = mask, None

    def set_log_limit(self, limit: int) -> None:
        self._log.set_limit(limit)

    def clear_log(self) -> None:
        """Returns to checkpoint 0, which is memory that is all zeros."""
        self._prepared_barrier_id = 0
        self._log.abort()
        self._log.set_limit(None)
        self._log.discard(0, PAGE_LIMIT)
        self._log.commit(0)
        self._uncommitted.clear()
        for region in self._regions.values():
            self._device.clear(region.fingerprints, region.page_count * FINGERPRINT_BYTES)

    def compile_kv_handler(self, macros: dict[str, int]) -> bytes:
        source = SOURCES / "kv_rows.cu"
        return compile_cached(source, self._device.architecture, macros, relocatable=False).cubin

    def export_page_table(self, fd: int) -> None:
        """Writes the reply to GET_PAGE_TABLE, and suspends compaction until the next barrier."""
        self._shared_page.is_page_table_exported = True
        with open(fd, "wb", closefd=False) as file:
            file.seek(0)  # an engine that died may have written a part
            for first_page, region in sorted(self._regions.items()):
                file.write(
                    self._log.get_slots(first_page, region.page_count).astype(np.uint32).data
                )

    def prepare(self, barrier_id: int, hold: bool) -> PrepareResult:
        """Scans memory at `barrier_id`. Without `hold` the program resumes after one scan, and
        pages that overflowed the staging buffer are copied concurrently, which shortens the next
        attempt. After LogFull, the caller must abandon the barrier and call `clear_log`.
        """
        self._shared_page.is_page_table_exported = False
        slot, spans = self._shared_page.get_slot(barrier_id), self._get_all_spans()
        result = PrepareResult(scanned_bytes=len(spans.table) * SPAN_BYTES)

        def throttle() -> None:
            if result.rescan_count and self._shared_page.drain_mode == DrainMode.THROTTLED:
                time.sleep(_THROTTLE_SECONDS)

        def save(spans: Spans, changes: Changes) -> None:
            throttle()
            start = time.perf_counter()
            self._save_changes(spans, changes)
            result.dirty_bytes += len(changes.pages) * PAGE_BYTES
            result.drain_seconds += time.perf_counter() - start
            slot.progress += 1

        self._handler.prepare("delta", spans.table)
        self._device.wait_for(self._shared_page.get_word_address(barrier_id, "arrived"), barrier_id)
        self._worker.launch()
        if not hold:
            self._device.write(
                self._shared_page.get_word_address(barrier_id, "released"), barrier_id
            )
        self._device.record_event()
        self._device.wait_for_event()
        changes = self._handler.collect()
        result.has_overflowed = changes.overflow_counts is not None
        if changes.overflow_counts is not None and slot.abandoned != barrier_id:
            self._reserve_log_space(_count_pages(changes), barrier_id)
        windows = (
            transfer.split_into_windows(self._handler, spans, changes)
            if slot.abandoned != barrier_id
            else []
        )
        result.rescan_count = 0 if hold else len(windows)
        for window in windows:
            if self._shared_page.drain_mode == DrainMode.CANCEL:
                self._shared_page.abandon_barrier(barrier_id)
                break
            save(spans, changes)
            throttle()
            spans, changes = window, self._handler.scan("delta", window.table)
            if hold and changes.overflow_counts is not None:  # memory is changing during the pause
                self._shared_page.abandon_barrier(barrier_id)
        if hold:
            slot.released = barrier_id
        result.is_complete = slot.abandoned != barrier_id and (hold or not result.has_overflowed)
        save(spans, changes)
        self._prepared_barrier_id = barrier_id if result.is_complete else 0
        return result

    def precopy_pages(self) -> PrepareResult:
        """Adds changed pages to the open transaction with no barrier, so that the program never
        waits. It stops early if the supervisor has another request. After LogFull, the caller must
        call `clear_log`.
        """
        self._prepared_barrier_id = 0
        spans = self._get_all_spans()
        changes = self._handler.scan("delta", spans.table)
        self._log.reserve_space(_count_pages(changes))
        windows = transfer.split_into_windows(self._handler, spans, changes)
        self._save_changes(spans, changes)
        for window in windows:
            if self._shared_page.drain_mode != DrainMode.THROTTLED:
                return PrepareResult(is_complete=False)
            time.sleep(_THROTTLE_SECONDS)
            self._save_changes(window, self._handler.scan("delta", window.table))
        return PrepareResult(is_complete=True)

    def commit(self, barrier_id: int) -> None:
        """Does nothing unless this engine has just prepared that barrier."""
        if barrier_id == self._prepared_barrier_id:
            self._log.commit(barrier_id)
            self._uncommitted.clear()

    def restore(self) -> int:
        """Restores memory to the last commit, and returns the number of bytes rewritten."""
        self._prepared_barrier_id = 0
        self._log.abort()
        self._discard_uncommitted()
        return transfer.restore(self._log, self._handler, self._get_all_spans())

    def compact_log(self, is_interrupted: Callable[[], bool]) -> None:
        if self._shared_page.is_page_table_exported:
            return
        while not self._uncommitted and not is_interrupted() and self._log.compact():
            pass

    def _reserve_log_space(self, page_count: int, barrier_id: int) -> None:
        """Raises LogFull before anything is copied. Compaction never blocks the program: a held
        barrier is abandoned first, and a margin is reserved for the next attempt.
        """
        if self._log.has_free_space(page_count):
            return
        self._shared_page.abandon_barrier(barrier_id)
        try:
            self._log.reserve_space(page_count * 9 // 8)
        except LogFull:
            self._log.reserve_space(page_count)

    def _save_changes(self, spans: Spans, changes: Changes) -> None:
        if len(pages := transfer.save(self._log, self._create_fill, spans, changes)):
            self._uncommitted.append(pages)

    def _create_fill(self, changes: Changes) -> Fill:
        return partial(self._handler.drain_to, changes)

    def _discard(self, region: Region) -> None:
        self._log.discard(region.first_page, region.page_count)
        self._uncommitted.append(np.array([region.first_page], np.uint64))

    def _load_fingerprints(self, region: Region) -> None:
        fingerprints = transfer.load_fingerprints(self._log, region.first_page, region.page_count)
        self._device.upload(region.fingerprints, fingerprints)

    def _discard_uncommitted(self) -> None:
        if self._uncommitted and self._regions:
            starts = np.array(sorted(self._regions), np.uint64)
            region_indices = np.searchsorted(starts, np.concatenate(self._uncommitted), "right") - 1
            for index in np.flatnonzero(np.bincount(region_indices.clip(0))):
                self._load_fingerprints(self._regions[int(starts[index])])
        self._uncommitted.clear()

    def _get_all_spans(self) -> Spans:
        if self._spans is None:
            self._spans = Spans.join(
                (
                    create_span_table(each.mapping.address, each.mapping.size, each.fingerprints),
                    each.first_page,
                )
                for each in self._regions.values()
            )
            if (mask := self._coverage) is not None:
                indices = (self._spans.first_pages // SPAN_PAGES).tolist()
                self._spans = self._spans[np.flatnonzero([mask >> index & 1 for index in indices])]
        return self._spans
