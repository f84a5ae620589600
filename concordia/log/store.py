"""Transactions over pages, and the compaction that keeps the log small."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from concordia.log import layout
from concordia.log.errors import LogFull
from concordia.log.index import BATCH_PAGES
from concordia.log.layout import PAGE, PAGE_LIMIT, Fingerprints, Numbers, Record, Root
from concordia.log.record_stream import RecordWriter
from concordia.log.segments import AppendCursor, Fill, Pinner, SegmentAllocator, translate_no_space
from concordia.log.view import Buffer, View, as_numbers, as_rows, check_range, get_boot_id

MIN_SEGMENT = 16 << 10
MAX_SEGMENT = 4 << 20
MIN_SEGMENT_COUNT = 64  # segments shrink until a budget holds this many
MAX_BUDGET = 1 << 40  # a larger budget is clamped
MAX_SPARES = 8  # reusing a resident segment is much faster than allocating a hole
MAX_RECORDS = 4096  # after the base; this bounds the time to open a log of many tiny commits


class Log(View):
    """Pages and their fingerprints in one file, changed by whole transactions.

    One Log, used by one thread at a time, has exclusive use of the file. Reads see the last
    commit. A call that raises LogFull or ValueError has no effect on the open transaction.
    After an OSError, open the file again.
    """

    def __init__(
        self,
        fd: int,
        budget: int,
        durable: bool = False,
        advice: str = "",
        pinner: Pinner | None = None,
    ) -> None:
        """Starts a log in an empty file, or reopens one. The caller keeps ownership of `fd`.

        A durable log keeps all that its last `sync` covered, so power loss affects only the rest.
        `advice` is appended to LogFull's message. A `pinner`, for a file in memory, lets a
        device read and write its pages in place.
        """
        self._budget, self._advice = min(budget, MAX_BUDGET), advice
        if os.fstat(fd).st_size == 0:
            create(fd, self._budget)
        super().__init__(fd, self._budget)
        root = self._root._replace(boot=get_boot_id())
        self._segment_pages = root.segment_bytes // PAGE
        self._limit = self._budget

        # The log is valid. Nothing before this line changes the file.
        self._sync_lock = threading.Lock()
        self._synced_root: Root | None = None
        if durable:
            self._sync(root)
        live = np.flatnonzero(self._index.live_page_counts[: self._file_segment_count] > 0)
        # A sealed data segment receives no more writes.
        self._is_sealed = np.zeros(len(self._index.live_page_counts), np.bool_)
        self._is_sealed[live] = True
        in_use = live.tolist() + self._record_segments
        self._file.close()
        self._file = self._allocator = SegmentAllocator(
            fd, root.segment_bytes, len(self._is_sealed), in_use, durable, pinner
        )
        self._allocator.allocate_storage(self._record_segments[-1])
        self._writer = RecordWriter(self._allocator, root, self._record_segments)
        if not durable:
            self._write_synced(bytes(len(layout.encode_root(root))))
        # Pages moved by compaction are long-lived, so they are kept apart from new pages.
        self._new_page_cursor = AppendCursor(self._allocator)
        self._moved_page_cursor = AppendCursor(self._allocator)
        self._unsealed: set[int] = set()
        self._pending_records: list[Record] = []
        self._pending_bytes = 0

    @property
    def size(self) -> int:
        """The allocated storage, in bytes."""
        return self._allocator.size

    def set_limit(self, limit: int | None) -> None:
        """Restricts later writes to `limit` bytes of the budget. None restores all of it."""
        self._limit = self._budget if limit is None else min(limit, self._budget)

    def has_free_space(self, page_count: int) -> bool:
        """Whether `page_count` pages can be appended without compaction."""
        return self._has_free_segments(self._count_segments_for_pages(page_count))

    def reserve_space(self, page_count: int) -> None:
        """Compacts until `page_count` pages can be appended, or raises LogFull."""
        self._ensure_free_segments(self._count_segments_for_pages(page_count))

    def append(
        self, pages: NDArray[np.uint64], fingerprints: Fingerprints, data: Buffer | Fill
    ) -> None:
        """Adds distinct pages, with their fingerprints and bytes, to the open transaction."""
        numbers = _as_distinct_numbers(pages)
        source = data if callable(data) else as_rows(data, len(numbers))
        if fingerprints.shape != (len(numbers), 2):
            raise ValueError(
                f"{len(numbers)} pages came with fingerprints of shape {fingerprints.shape}"
            )
        if not len(numbers):
            return
        self.reserve_space(len(numbers))
        runs = self._new_page_cursor.advance(len(numbers))
        self._unsealed.update(run.start // self._segment_pages for run in runs)
        if callable(source):
            self._allocator.fill(runs, source)
        else:
            self._allocator.write(runs, source)
        slots = _expand_runs(runs)
        for start in range(0, len(numbers), BATCH_PAGES):
            batch = slice(start, start + BATCH_PAGES)
            self._stage(layout.encode_pages(numbers[batch], slots[batch], fingerprints[batch]))

    def append_zeros(self, pages: NDArray[np.uint64]) -> None:
        """Makes distinct pages all zero, in the open transaction."""
        numbers = _as_distinct_numbers(pages)
        for start in range(0, len(numbers), BATCH_PAGES):
            self._stage(layout.encode_zeros(numbers[start : start + BATCH_PAGES]))

    def discard(self, first: int, count: int) -> None:
        """Makes a range of pages all zero, in the open transaction."""
        check_range(first, count)
        self._stage(layout.encode_discard(first, count))

    def commit(self, number: int, meta: bytes = b"") -> None:
        """Commits the open transaction. After LogFull it is still open."""
        if not 0 <= number < 1 << 64:
            raise ValueError(f"commit number {number} is not a 64-bit unsigned integer")
        commit_record = layout.encode_commit(number, meta)
        if self._writer.count_new_segments(self._pending_bytes + commit_record.size):
            self._ensure_free_segments(self._count_segments_for_records(commit_record.size))
        records = [*self._pending_records, commit_record]
        self._writer.append(records)
        for record in records:
            self._apply(record)
        self._end_transaction()

    def abort(self) -> None:
        """Drops the open transaction."""
        self._end_transaction()

    def sync(self) -> None:
        """Puts a durable log's last commit on stable storage. Any thread may call it, any time."""
        with self._sync_lock:
            # Read before the root, so that the synced root is newer.
            retired = len(self._allocator.retired)
            if (root := self._writer.root) != self._synced_root:
                self._sync(root)
            self._allocator.recycle(retired)

    def compact(self, thorough: bool = False) -> bool:
        """Runs one bounded compaction step, and returns whether another is due.

        With `thorough`, steps are due until no segment can be freed, whatever their cost.
        """
        choose_step = self._choose_thorough_step if thorough else self._choose_routine_step
        step = choose_step()
        if step is None:
            return False
        try:
            step()
        except LogFull:
            return False  # nothing is lost, and the next append raises it again
        return choose_step() is not None

    def _sync(self, root: Root) -> None:
        os.fdatasync(self._fd)
        self._write_synced(layout.encode_root(root))
        os.fdatasync(self._fd)
        self._synced_root = root

    def _write_synced(self, encoded: bytes) -> None:
        for offset in layout.SYNCED_OFFSETS:
            os.pwrite(self._fd, encoded, offset)

    def _stage(self, record: Record) -> None:
        self._pending_records.append(record)
        self._pending_bytes += record.size

    def _end_transaction(self) -> None:
        self._pending_records, self._pending_bytes = [], 0
        open_segments = self._unsealed & {self._new_page_cursor.segment}
        self._is_sealed[list(self._unsealed - open_segments)] = True
        self._unsealed = open_segments
        self._release_dead_segments()

    def _release_dead_segments(self) -> None:
        segment_count = self._allocator.segment_count
        dead_segments = np.flatnonzero(
            self._is_sealed[:segment_count] & (self._index.live_page_counts[:segment_count] == 0)
        )
        self._is_sealed[dead_segments] = False
        self._allocator.release(dead_segments.tolist())

    def _count_segments_for_pages(self, page_count: int) -> int:
        record_segments = self._count_segments_for_records(page_count * layout.ENTRY_BYTES)
        # One segment more than a commit asks for, so that a full log can still commit a discard.
        return self._new_page_cursor.count_new_segments(page_count) + record_segments + 1

    def _count_segments_for_records(self, record_bytes: int) -> int:
        """Includes the space that compaction needs: a new base, and one segment's pages."""
        record_bytes += self._pending_bytes
        reserve = (self._get_max_base_bytes() + record_bytes) // self._allocator.segment_bytes + 3
        return reserve + self._writer.count_new_segments(record_bytes)

    @property
    def _max_segment_count(self) -> int:
        return (self._limit - PAGE) // self._allocator.segment_bytes

    def _has_free_segments(self, count: int) -> bool:
        allocator = self._allocator
        return allocator.used_count + len(allocator.retired) + count <= self._max_segment_count

    def _ensure_free_segments(self, count: int) -> None:
        """Compacts until the budget has space for `count` more segments."""
        cannot_fit = self.live // self._allocator.segment_bytes + count > self._max_segment_count
        while not self._has_free_segments(count):
            step = None if cannot_fit else self._choose_forced_step()
            if step is None:
                raise LogFull(
                    f"the log's budget of {self._limit} bytes is exhausted: "
                    f"the last commit holds {self.live}, and the next does not fit in the rest"
                    + self._advice
                )
            step()

    def _choose_routine_step(self) -> Callable[[], None] | None:
        allocator = self._allocator
        if len(allocator.spares) > MAX_SPARES and self.size > 2 * self.live:
            return allocator.trim
        if self._is_base_due(self._get_max_base_bytes() + allocator.segment_bytes):
            return self._extend_base
        segment, live_page_count = self._find_emptiest_segment()
        # Evacuating a nearly dead segment is cheaper than allocating storage for a hole.
        is_cheap = (
            len(allocator.spares) < MAX_SPARES and live_page_count <= self._segment_pages // 4
        )
        is_fragmented = allocator.used_count * allocator.segment_bytes > 2 * self.live
        if is_cheap or (is_fragmented and live_page_count <= self._segment_pages // 2):
            return partial(self._evacuate, segment)
        return None

    def _choose_forced_step(self) -> Callable[[], None] | None:
        if self._allocator.retired:
            return self.sync
        return self._choose_shrink_step(self._allocator.segment_bytes)

    def _choose_thorough_step(self) -> Callable[[], None] | None:
        if len(self._allocator.retired) > MAX_SPARES:
            return self.sync
        trim = self._allocator.trim if self._allocator.spares else None
        return self._choose_shrink_step(0) or self._choose_forced_step() or trim

    def _choose_shrink_step(self, history_bytes: int) -> Callable[[], None] | None:
        if self._is_base_due(history_bytes):
            return self._extend_base
        segment, live_page_count = self._find_emptiest_segment()
        return partial(self._evacuate, segment) if live_page_count < self._segment_pages else None

    def _find_emptiest_segment(self) -> tuple[int, int]:
        """Returns the emptiest sealed segment and its live page count (a full count if none)."""
        sealed = np.flatnonzero(self._is_sealed[: self._allocator.segment_count])
        if not len(sealed):
            return 0, self._segment_pages
        segment = int(sealed[self._index.live_page_counts[sealed].argmin()])
        return segment, int(self._index.live_page_counts[segment])

    def _evacuate(self, segment: int) -> None:
        pages = self._index.get_live_pages(segment)
        slots = self._index.get_slots(pages)
        runs = self._moved_page_cursor.advance(len(pages))
        full_segments = {run.start // self._segment_pages for run in runs} - {
            self._moved_page_cursor.segment
        }
        self._is_sealed[list(full_segments)] = True
        try:
            rows = np.empty((len(pages), PAGE), np.uint8)
            self._allocator.read(slots, rows)
            self._allocator.write(runs, rows)
            record = layout.encode_pages(
                pages, _expand_runs(runs), self._index.get_fingerprints(slots)
            )
            self._writer.append([record])
            self._apply(record)
        finally:
            self._release_dead_segments()

    def _get_max_base_bytes(self) -> int:
        """Returns an upper bound on the size of a base of the last commit."""
        pages = self._index.live_pages
        records = min(pages, PAGE_LIMIT // BATCH_PAGES) + 2
        return pages * layout.ENTRY_BYTES + records * layout.RECORD_OVERHEAD + len(self.meta)

    def _is_base_due(self, history_bytes: int) -> bool:
        return (
            self._writer.root.base_cursor != PAGE_LIMIT
            or self._writer.size > self._get_max_base_bytes() + history_bytes
            or self._record_count > MAX_RECORDS
        )

    def _extend_base(self) -> None:
        """Restates the next batch of the index. Commits may come between the batches."""
        first = self._writer.root.base_cursor % PAGE_LIMIT
        pages, cursor = next(self._index.scan(first), (np.empty(0, np.intp), PAGE_LIMIT))
        slots = self._index.get_slots(pages)
        records = []
        if len(pages):
            records.append(layout.encode_pages(pages, slots, self._index.get_fingerprints(slots)))
        if cursor == PAGE_LIMIT:
            records.append(layout.encode_commit(self.committed, self.meta))
        self._writer.extend_base(records, cursor)
        self._record_count = 0


def create(fd: int, budget: int) -> None:
    """Writes the header of a log without commits to an empty file."""
    segment_bytes = max(MIN_SEGMENT, min(MAX_SEGMENT, budget // MIN_SEGMENT_COUNT))
    seed, salt = (int.from_bytes(os.urandom(8)) for _ in range(2))
    root = Root(
        segment_bytes=1 << (segment_bytes.bit_length() - 1),
        seed=seed,
        salt=salt,
        first_segment=1,
        start=0,
        start_chain=salt,
        end=0,
        end_chain=salt,
        base=0,
        base_chain=salt,
        base_cursor=PAGE_LIMIT,
        boot=get_boot_id(),
    )
    with translate_no_space():
        os.pwrite(fd, layout.encode_header(root), 0)  # one page, so the write is atomic


def _as_distinct_numbers(pages: NDArray[np.uint64]) -> Numbers:
    numbers = as_numbers(pages)
    sorted_numbers = np.sort(numbers.astype(np.uint32))
    duplicates = sorted_numbers[1:][sorted_numbers[1:] == sorted_numbers[:-1]]
    if len(duplicates):
        raise ValueError(f"page {duplicates[0]} is given twice in one call")
    return numbers


def _expand_runs(runs: Sequence[range]) -> Numbers:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])
