"""Transfers pages between scanned memory and the log, for the engine and for sessions.

Invariant: the fingerprints stored with the memory describe the log, including its open transaction.
So any scan may add to that transaction, but only a scan of memory that did not change during the
scan may commit it.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import NDArray

from concordia.log import PAGE, Fill, Log, LogDamaged, View
from jit_handlers.layout import SPAN_PAGES
from jit_handlers.scans import SIZE, Changes, Scanner, Words

STAGING_PAGES = 32768  # 128 MiB

Drain = Callable[[Changes], NDArray[np.uint8] | Fill]
Mask = NDArray[np.bool_]

_OFFSETS = np.arange(SPAN_PAGES, dtype=np.uint64)


@dataclass(frozen=True)
class Spans:
    """A scanner's table of spans, and where each one starts in the log."""

    table: Words
    first_pages: Words

    @classmethod
    def join(cls, regions: Iterable[tuple[Words, int]]) -> "Spans":
        """`regions` yields each region's span table and first log page."""
        tables, first_pages = [np.empty((0, 4), np.uint64)], [np.empty(0, np.uint64)]
        for table, first_page in regions:
            tables.append(table)
            first_pages.append(first_page + SPAN_PAGES * np.arange(len(table), dtype=np.uint64))
        return cls(np.concatenate(tables), np.concatenate(first_pages))

    def __getitem__(self, selected_indices: NDArray[np.intp]) -> "Spans":
        return Spans(self.table[selected_indices], self.first_pages[selected_indices])

    def to_log_pages(self, pages: Words) -> Words:
        return self.first_pages[pages // SPAN_PAGES] + pages % np.uint64(SPAN_PAGES)


def load_fingerprints(log: View, first_page: int, page_count: int) -> Words:
    """Returns a region's committed fingerprints, XORed with the zero page's as a scanner needs."""
    fingerprints = log.get_fingerprints(first_page, page_count)
    for word in (0, 1):  # broadcasting over rows of two would take several times as long
        fingerprints[:, word] ^= log.zero_fingerprint[word]
    return fingerprints


def _group_spans(
    page_counts: NDArray[np.integer], max_page_count: int
) -> Iterator[NDArray[np.intp]]:
    """Yields the indices of spans with pages, in groups of at most `max_page_count` pages."""
    selected_indices = np.flatnonzero(page_counts)
    totals, start = np.cumsum([0, *page_counts[selected_indices].tolist()]), 0
    while start < len(selected_indices):
        stop = int(np.searchsorted(totals, totals[start] + max_page_count, "right")) - 1
        yield selected_indices[start:stop]
        start = stop


def split_into_windows(scanner: Scanner, spans: Spans, changes: Changes) -> list[Spans]:
    """Groups the overflowed spans, so that each group fills at most 7/8 of the staging buffer."""
    if changes.overflow_counts is None:
        return []
    return [
        spans[group] for group in _group_spans(changes.overflow_counts, scanner.capacity * 7 // 8)
    ]


def save(log: Log, drain: Drain, spans: Spans, changes: Changes) -> Words:
    """Appends `changes` to the open transaction, and returns their log page numbers."""
    pages, zeroed = spans.to_log_pages(changes.pages), spans.to_log_pages(changes.zeroed)
    if len(pages):
        log.append(pages, changes.fingerprints, drain(changes))
    if len(zeroed):
        log.append_zeros(zeroed)
    return np.concatenate([pages, zeroed])


def restore(log: View, scanner: Scanner, spans: Spans) -> int:
    """Rewrites the pages that differ from their fingerprints, and returns their size in bytes.

    While one window is rewritten, a thread locates the next in the log. If the scanner cannot read
    it in place, the thread copies it to one half of the host's staging buffer.
    """
    window_pages = scanner.capacity // 2
    halves = cycle([scanner.pages[:window_pages], scanner.pages[window_pages:]])

    def restore_window(window: Spans, sources: Future[Words]) -> int:
        restored_count, mismatch_count = scanner.restore(window.table, sources.result())
        if mismatch_count:
            raise LogDamaged(f"{mismatch_count} pages of the log do not match their fingerprints")
        return restored_count * PAGE

    restored_bytes, pending_windows = 0, deque[tuple[Spans, Future[Words]]]()
    spans, candidates = _find_differing_pages(scanner, spans)
    with ThreadPoolExecutor(1, "restore") as reader:
        for group in _group_spans(np.count_nonzero(candidates, axis=1), window_pages):
            window = spans[group]
            pending_windows.append(
                (
                    window,
                    reader.submit(_locate_sources, log, window, candidates[group], next(halves)),
                )
            )
            if len(pending_windows) == 2:
                restored_bytes += restore_window(*pending_windows.popleft())
        return restored_bytes + sum(restore_window(*pending) for pending in pending_windows)


def _find_differing_pages(scanner: Scanner, spans: Spans) -> tuple[Spans, Mask]:
    """Returns the spans that differ, and for each a mask of the pages that may differ."""
    changes = scanner.scan("compare", spans.table)
    span_indices, offsets = np.divmod(changes.pages.astype(np.intp), SPAN_PAGES)
    overflowed_indices = np.flatnonzero(
        [] if changes.overflow_counts is None else changes.overflow_counts
    )
    # Not np.union1d, whose first call imports numpy.ma: up to 80 ms of a recovery.
    selected_indices = np.flatnonzero(np.bincount(np.append(span_indices, overflowed_indices)))
    candidates = np.zeros((len(selected_indices), SPAN_PAGES), np.bool_)
    candidates[np.searchsorted(selected_indices, span_indices), offsets] = True
    candidates[np.searchsorted(selected_indices, overflowed_indices)] = (
        spans.table[overflowed_indices, SIZE, None] > _OFFSETS * PAGE
    )
    return spans[selected_indices], candidates


def _locate_sources(log: View, window: Spans, requested: Mask, staging: NDArray[np.uint8]) -> Words:
    """Returns the address of each `requested` page's committed bytes, and 0 for the others."""
    pages = (window.first_pages[:, None] + _OFFSETS)[requested]
    addresses = log.locate(pages)
    if addresses is None:
        log.read(pages, staging[: len(pages)])
        addresses = staging.ctypes.data + PAGE * np.arange(len(pages))
    else:
        staging[0] = 0
        addresses[addresses == 0] = staging.ctypes.data
    sources = np.zeros(requested.shape, np.uint64)
    sources[requested] = addresses
    return sources
