"""The in-memory index from page to slot. Opening a log rebuilds it from the records."""

import mmap
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from concordia.log.layout import PAGE_LIMIT, Fingerprints, Numbers

_LEAF_PAGES = 512  # pages that share one "ever written" flag
BATCH_PAGES = 64 * _LEAF_PAGES  # pages handled at once: the temporaries fit in a core's cache
MAP_NORESERVE = 0x4000  # in the mmap module from Python 3.13


def _allocate_sparse_zeros(size: int) -> NDArray[np.uint8]:
    """Returns zeros that use physical memory only where they are written."""
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)


class Index:
    """Flat tables from page to slot and back. Slot 0, the file's header, stands for zeros."""

    def __init__(
        self, segment_count: int, segment_pages: int, zero_fingerprint: Fingerprints
    ) -> None:
        slot_count = segment_count * segment_pages
        self._segment_pages = segment_pages
        # Grows with the highest page, since all pages would take 1 GiB of address space. Its last
        # entry stays 0, and stands for all higher pages.
        self._page_slots = np.zeros(1, np.uint32)
        self._slot_pages = _allocate_sparse_zeros(4 * slot_count).view(np.uint32)
        # One 16-byte item per fingerprint: NumPy scatters these several times faster than rows.
        self._slot_fingerprints = _allocate_sparse_zeros(16 * slot_count).view("V16")
        self._slot_fingerprints[:1] = zero_fingerprint.view("V16")
        self._is_leaf_written = np.zeros(PAGE_LIMIT // _LEAF_PAGES, np.bool_)
        self.live_page_counts = np.zeros(segment_count, np.intp)  # live pages, by segment

    @property
    def live_pages(self) -> int:
        # Every page starts in segment 0, whose count starts at 0 and so is minus the total.
        return -int(self.live_page_counts[0])

    def get_slots(self, pages: Numbers) -> Numbers:
        return self._page_slots.take(pages, mode="clip").astype(np.intp)

    def get_fingerprints(self, slots: Numbers) -> Fingerprints:
        return self._slot_fingerprints.take(slots).view(np.uint64).reshape(-1, 2)

    def insert_pages(self, pages: Numbers, slots: Numbers, fingerprints: Fingerprints) -> None:
        self._grow_page_table(int(pages.max(initial=0)))
        self._update_slots(pages, slots)
        self._slot_pages[slots] = pages
        self._slot_fingerprints[slots] = fingerprints.reshape(-1).view("V16")
        self._is_leaf_written[pages // _LEAF_PAGES] = True

    def clear(self, pages: Numbers) -> None:
        pages = self._filter_live_pages(pages)
        self._update_slots(pages, np.zeros_like(pages))

    def discard(self, first_page: int, page_count: int) -> None:
        stop = first_page + page_count
        for pages, _ in self.scan(first_page, stop):
            self.clear(pages)
        self._is_leaf_written[-(-first_page // _LEAF_PAGES) : stop // _LEAF_PAGES] = False

    def scan(self, first_page: int = 0, stop: int = PAGE_LIMIT) -> Iterator[tuple[Numbers, int]]:
        """Yields batches of the live pages in a range, each with the page at which to continue."""
        leaves = first_page // _LEAF_PAGES + np.flatnonzero(
            self._is_leaf_written[first_page // _LEAF_PAGES : -(-stop // _LEAF_PAGES)]
        )
        for start in range(0, len(leaves), BATCH_PAGES // _LEAF_PAGES):
            batch = leaves[start : start + BATCH_PAGES // _LEAF_PAGES]
            pages = (batch[:, None] * _LEAF_PAGES + np.arange(_LEAF_PAGES)).ravel()
            low, high = np.searchsorted(pages, (first_page, stop))
            has_more = start + len(batch) < len(leaves)
            yield self._filter_live_pages(pages[low:high]), int(pages[-1]) + 1 if has_more else stop

    def get_live_pages(self, segment: int) -> Numbers:
        """Returns the pages whose newest copy is in `segment`."""
        slots = segment * self._segment_pages + np.arange(self._segment_pages)
        pages = self._slot_pages[slots].astype(np.intp)
        live_pages: Numbers = pages[self.get_slots(pages) == slots]
        return live_pages

    def _filter_live_pages(self, pages: Numbers) -> Numbers:
        live_pages: Numbers = pages[self._page_slots.take(pages, mode="clip") != 0]
        return live_pages

    def _grow_page_table(self, highest_page: int) -> None:
        old_leaves = self._page_slots[:-1].reshape(-1, _LEAF_PAGES)
        if highest_page >= old_leaves.size:
            page_count = max(_LEAF_PAGES, 1 << highest_page.bit_length())
            self._page_slots = _allocate_sparse_zeros(4 * (page_count + 1)).view(np.uint32)
            # Copying the unwritten leaves would make them resident.
            leaves = np.flatnonzero(self._is_leaf_written)
            self._page_slots[:-1].reshape(-1, _LEAF_PAGES)[leaves] = old_leaves[leaves]

    def _update_slots(self, pages: Numbers, slots: Numbers) -> None:
        removed_counts = np.bincount(self.get_slots(pages) // self._segment_pages)
        added_counts = np.bincount(slots // self._segment_pages)
        self.live_page_counts[: len(removed_counts)] -= removed_counts
        self.live_page_counts[: len(added_counts)] += added_counts
        self._page_slots[pages] = slots
