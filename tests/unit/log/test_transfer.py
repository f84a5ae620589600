"""Pages between scanned memory and the log, in place and through the staging buffer."""

import ctypes
import os
from types import SimpleNamespace

import numpy as np
import pytest

from concordia.checkpoint import transfer
from concordia.checkpoint.transfer import Spans
from concordia.log import PAGE, PAGE_LIMIT, Log, LogDamaged
from jit_handlers.host import HostScanner
from jit_handlers.layout import SPAN_BYTES, SPAN_PAGES
from jit_handlers.scans import create_span_table


class FakePinner:
    """A real pin keeps the old physical pages, so memory that changes under one goes stale."""

    def __init__(self, can_pin=True):
        self.can_pin, self.pinned_sizes, self.unpin_count = can_pin, {}, 0

    def pin(self, address, size):
        assert address not in self.pinned_sizes
        if self.can_pin:
            self.pinned_sizes[address] = size
        return self.can_pin

    def unpin(self, address):
        assert any(ctypes.string_at(address, self.pinned_sizes.pop(address))), (
            "a hole was punched before the unpin"
        )
        self.unpin_count += 1

    def is_pinned(self, address):
        return any(0 <= address - start < size for start, size in self.pinned_sizes.items())


class ScannedMemory:
    """Regions of unaligned sizes. The last ends at the log's last page."""

    def __init__(self, fd, pinner, sizes=(5 * SPAN_BYTES + 77, 3, PAGE + 1)):
        self.log, self.pinner = Log(fd, 256 << 20, pinner=pinner), pinner
        self.scanner = HostScanner(self.log.seed, 2 * SPAN_PAGES)
        self.regions = [np.zeros(size, np.uint8) for size in sizes]
        self._fingerprints = [np.zeros((-(-size // PAGE), 2), np.uint64) for size in sizes]
        first_pages = PAGE_LIMIT - np.cumsum([len(each) for each in self._fingerprints[::-1]])[::-1]
        self.spans = Spans.join(
            (create_span_table(data.ctypes.data, data.size, fingerprints.ctypes.data), int(first))
            for data, fingerprints, first in zip(
                self.regions, self._fingerprints, first_pages, strict=True
            )
        )

    def _drain(self, changes):
        def fill(pieces):
            rows = self.scanner.drain(changes)
            for piece in pieces:
                assert self.pinner.is_pinned(piece.ctypes.data) == self.pinner.can_pin
                piece[:], rows = np.split(rows, [len(piece)])
            assert not len(rows)

        return fill if self.pinner else self.scanner.drain(changes)

    def commit(self, seed):
        for region in self.regions:
            region[:] = np.random.default_rng(seed).integers(1, 256, region.size, np.uint8)
        self.regions[0][PAGE : 3 * PAGE] = 0
        while len((changes := self.scanner.scan("delta", self.spans.table)).pages):
            transfer.save(self.log, self._drain, self.spans, changes)
        self.log.commit(seed)
        return [region.copy() for region in self.regions]

    def restore(self):
        return transfer.restore(self.log, self.scanner, self.spans)


@pytest.fixture(params=["in place", "pins refused", "no pins"])
def memory(request, fd):
    return ScannedMemory(
        fd, None if request.param == "no pins" else FakePinner(request.param == "in place")
    )


def test_only_the_pages_that_differ_are_rewritten(memory):
    expected = memory.commit(1)
    assert memory.restore() == 0
    for region, offset in (0, PAGE), (0, 4 * SPAN_BYTES), (0, -1), (1, 2), (2, -1):
        memory.regions[region][offset] ^= 1
    assert memory.restore() == 5 * PAGE
    assert all(map(np.array_equal, memory.regions, expected))


def test_more_can_differ_than_the_staging_buffer_holds(memory):
    memory.commit(1)
    expected = memory.commit(2)
    for region in memory.regions:
        region ^= 1
    assert memory.restore() == sum(region.size + -region.size % PAGE for region in expected)
    assert all(map(np.array_equal, memory.regions, expected))


def test_damaged_log_page_raises(memory, fd):
    expected = memory.commit(1)
    offset = os.pread(fd, 1 << 26, 0).index(expected[0][-77:].tobytes())
    os.pwrite(fd, b"\0", offset)
    memory.regions[0][:] = 0
    with pytest.raises(LogDamaged, match="1 pages"):
        memory.restore()


def test_storage_is_unpinned_before_it_is_freed_and_pinned_on_reuse(fd):
    memory = ScannedMemory(fd, pinner := FakePinner())
    for seed in (1, 2, 3):
        expected = memory.commit(seed)
        while memory.log.compact(thorough=True):
            pass
    assert pinner.unpin_count
    memory.regions[0][:] = 1
    memory.restore()
    assert all(map(np.array_equal, memory.regions, expected))
    addresses = memory.log.locate(memory.spans.first_pages)
    assert all(map(pinner.is_pinned, addresses.tolist()))


def test_restore_reads_only_the_pages_that_differ(fd, monkeypatch):
    memory = ScannedMemory(fd, None)
    memory.commit(1)
    memory.regions[0][::SPAN_BYTES] ^= 1
    read, counts = memory.log.read, []
    monkeypatch.setattr(
        memory.log, "read", lambda pages, out: counts.append(len(pages)) or read(pages, out)
    )
    assert memory.restore() == sum(counts) * PAGE == 6 * PAGE


def test_windows_cover_all_spans_and_fit_the_staging_buffer():
    overflow_counts = np.random.default_rng(0).choice([0, 1, 100, SPAN_PAGES], 300)
    spans = Spans(np.zeros((300, 4), np.uint64), np.arange(300, dtype=np.uint64))
    scanner, changes = (
        HostScanner(1, 2 * SPAN_PAGES),
        SimpleNamespace(overflow_counts=overflow_counts),
    )
    groups = [window.first_pages for window in transfer.split_into_windows(scanner, spans, changes)]
    assert np.concatenate(groups).tolist() == np.flatnonzero(overflow_counts).tolist()
    assert SPAN_PAGES < max(overflow_counts[group].sum() for group in groups) <= scanner.capacity
