"""The file as segments: mapping it, backing segments with storage, and copying pages in and out."""

import ctypes
import errno
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from concordia.log.errors import LogFull
from concordia.log.layout import PAGE, Numbers

MADV_POPULATE_WRITE, MADV_COLLAPSE = 23, 25
MAP_FIXED = 0x10
HUGE_PAGE = 2 << 20
PUNCH_HOLE_KEEP_SIZE = 3
TMPFS_MAGIC = 0x01021994
MAX_THREADS = 16
MIN_THREADED_BYTES = 8 << 20  # below this, waking threads costs more than it saves
MIN_PAGES_PER_TASK = 1024  # of a read

# Through ctypes, because the mmap module keeps the GIL in madvise and maps nothing past the end of
# a file, and os can neither punch a hole nor name a file system.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64

Rows = NDArray[np.uint8]  # of shape (pages, PAGE)
Fill = Callable[[Iterable[Rows]], None]  # writes pages, in order, to the pieces that it is given
Task = TypeVar("Task")


class Pinner(Protocol):
    """Pins host memory for a device. A pin holds physical pages, which punching a hole replaces."""

    def pin(self, address: int, size: int) -> bool: ...
    def unpin(self, address: int) -> None: ...


def is_in_memory(fd: int) -> bool:
    """Whether the file is on tmpfs, or is a memfd."""
    statfs = (ctypes.c_long * 32)()  # the type comes first
    return bool(_libc.fstatfs(fd, statfs) == 0 and statfs[0] == TMPFS_MAGIC)


@contextmanager
def translate_no_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EFBIG):
            raise LogFull(f"the log's file system is full: {error.strerror}") from error
        raise


def _create_os_error(action: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"cannot {action} the log's file: {os.strerror(code)}")


def _populate(address: int, size: int) -> bool:
    """Faults pages in. Unlike fallocate and write, it takes no inode lock, so threads scale.

    Huge pages are faulted in several times faster, but most systems give them to a memfd only
    through MADV_COLLAPSE, which needs one small page in each. That needs Linux 6.1, and may fail.
    """
    if size >= HUGE_PAGE:
        for start in range(address, address + size, HUGE_PAGE):
            _libc.madvise(start, PAGE, MADV_POPULATE_WRITE)
        if _libc.madvise(address, size, MADV_COLLAPSE) == 0:
            return True
    return bool(_libc.madvise(address, size, MADV_POPULATE_WRITE) == 0)


class MappedFile:
    """The file's pages, with space for it to grow to `size`."""

    def __init__(self, fd: int, size: int, protection: int = mmap.PROT_READ) -> None:
        reservation = _libc.mmap(
            None, size + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0
        )
        if reservation == -1:
            raise _create_os_error("map")
        address = reservation + -reservation % HUGE_PAGE
        mapping = (ctypes.c_uint8 * size).from_address(address)
        weakref.finalize(mapping, _libc.munmap, reservation, size + HUGE_PAGE).atexit = False
        if _libc.mmap(address, size, protection, mmap.MAP_SHARED | MAP_FIXED, fd, 0) == -1:
            raise _create_os_error("map")
        self.bytes = np.frombuffer(memoryview(mapping), np.uint8)
        self._rows = self.bytes.reshape(-1, PAGE)
        self._executor = ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))), "log")

    def close(self) -> None:
        self._executor.shutdown()
        del self.bytes, self._rows  # the mapping ends with its last view

    def read(self, slots: Numbers, rows: Rows, thread_count: int | None = None) -> None:
        """Copies `slots` to `rows`, on at most `thread_count` threads. Slot 0 reads as zeros."""
        pages_per_task = (
            max(MIN_PAGES_PER_TASK, -(-len(slots) // thread_count))
            if thread_count
            else MIN_PAGES_PER_TASK
        )
        starts = range(0, len(slots), pages_per_task)
        stored_counts = (
            np.add.reduceat(slots != 0, starts, dtype=np.intp).tolist() if starts else []
        )

        def copy(task: tuple[int, int]) -> None:
            """Usually one NumPy call, since the threads contend for the GIL after each."""
            start, count = task
            task_slots = slots[start : start + pages_per_task]
            out = rows[start : start + pages_per_task]
            if not count:
                out.fill(0)
                return
            self._rows.take(task_slots, axis=0, out=out, mode="clip")  # "raise" would copy twice
            if count < len(task_slots):
                out[task_slots == 0] = 0

        self._run_tasks(copy, list(zip(starts, stored_counts, strict=True)), rows.nbytes)

    def locate(self, slots: Numbers) -> Numbers | None:
        """Returns the device addresses of `slots` (0 for slot 0), or None without pinning."""
        return None

    def _run_tasks(
        self, function: Callable[[Task], None], tasks: Sequence[Task], size: int
    ) -> None:
        if size < MIN_THREADED_BYTES:
            for task in tasks:
                function(task)
            return
        futures = []
        try:
            for task in tasks:
                try:
                    futures.append(self._executor.submit(function, task))
                except RuntimeError:  # Python is exiting, with a checkpoint still to commit
                    function(task)
        finally:
            wait(futures)  # none may still be running when another's error is raised
        for future in futures:
            future.result()


class SegmentAllocator(MappedFile):
    """Each segment is in use, retired (unused, but needed after power loss until the next sync),
    spare (unused, but still backed and mapped) or a hole.
    """

    def __init__(
        self,
        fd: int,
        segment_bytes: int,
        max_segment_count: int,
        in_use: Iterable[int],
        durable: bool,
        pinner: Pinner | None = None,
    ) -> None:
        """Frees the storage of all segments that are not `in_use`."""
        super().__init__(fd, max_segment_count * segment_bytes, mmap.PROT_READ | mmap.PROT_WRITE)
        self._fd, self._is_durable, self._is_in_memory = fd, durable, is_in_memory(fd)
        self._max_segment_count, self.segment_bytes = max_segment_count, segment_bytes
        self.segment_pages = segment_bytes // PAGE
        self._pinner = pinner
        self._pinned: set[int] = set()  # from their first use by the device until they are holes

        used_segments = sorted(in_use)
        self.used_count = len(used_segments)
        self.retired: list[int] = []
        self.spares: list[int] = []
        self._list_lock = threading.Lock()  # a sync moves segments from another thread
        # The file never shrinks, since records may name the slots of dead pages.
        self._grow(max(used_segments[-1] + 1, -(-os.fstat(fd).st_size // segment_bytes)))
        self._holes: list[int] = []  # the lowest comes last, and is taken first
        for previous_segment, next_segment in zip(
            [0, *used_segments], [*used_segments, self.segment_count], strict=True
        ):
            if next_segment > previous_segment + 1:
                self._punch_hole(previous_segment + 1, next_segment - previous_segment - 1)
                self._holes += range(previous_segment + 1, next_segment)
        self._holes.reverse()

    @property
    def size(self) -> int:
        return PAGE + (self.used_count + len(self.retired) + len(self.spares)) * self.segment_bytes

    def allocate_segments(self, count: int) -> list[int]:
        """Returns `count` segments that are backed by storage, or raises LogFull."""
        reused_count = min(count, len(self.spares))
        if (missing_count := count - reused_count - len(self._holes)) > 0:
            if self.segment_count + missing_count > self._max_segment_count:
                raise LogFull("the log has no free segment")
            self._grow(self.segment_count + missing_count)
            self._holes[:0] = reversed(
                range(self.segment_count - missing_count, self.segment_count)
            )
        new_segments = [self._holes.pop() for _ in range(count - reused_count)]
        try:
            self._run_tasks(
                self.allocate_storage, new_segments, len(new_segments) * self.segment_bytes
            )
        except LogFull:
            for segment in reversed(new_segments):
                self._deallocate_segment(segment)
            raise
        self.used_count += count
        with self._list_lock:
            return [self.spares.pop() for _ in range(reused_count)] + new_segments

    def release(self, segments: Sequence[int]) -> None:
        with self._list_lock:
            (self.retired if self._is_durable else self.spares).extend(segments)
        self.used_count -= len(segments)

    def recycle(self, count: int) -> None:
        """Moves the `count` oldest retired segments to the spares."""
        with self._list_lock:
            self.spares += self.retired[:count]
            del self.retired[:count]

    def trim(self) -> None:
        """Frees the storage of one spare segment."""
        with self._list_lock:
            segment = self.spares.pop()
        self._deallocate_segment(segment)

    def allocate_storage(self, segment: int) -> None:
        """Allocates a segment's storage now, since a store to a full file system is a SIGBUS."""
        offset, size = segment * self.segment_bytes, self.segment_bytes
        if self._is_in_memory and _populate(self._get_address(segment), size):
            return
        # On tmpfs, `_populate` fails if space ran out, which this reports, or before Linux 5.14.
        with translate_no_space():
            os.posix_fallocate(self._fd, offset, size)

    def write_header(self, offset: int, data: bytes) -> None:
        os.pwrite(self._fd, data, offset)

    def store(self, offset: int, data: bytes | memoryview | NDArray[np.uint8]) -> None:
        unwritten = np.frombuffer(data, np.uint8)
        if self._is_in_memory:
            self.bytes[offset : offset + len(unwritten)] = unwritten
            return
        # On a disk a mapped store faults again after each write-back, and cannot report an error.
        while len(unwritten):
            written = os.pwrite(self._fd, unwritten.data, offset)
            offset, unwritten = offset + written, unwritten[written:]

    def write(self, runs: Sequence[range], rows: Rows) -> None:
        """Copies `rows`, in order, to runs of slots."""

        def copy(task: tuple[range, int]) -> None:
            run, stop = task
            self.store(run.start * PAGE, rows[stop - len(run) : stop])

        stops = np.cumsum([len(run) for run in runs]).tolist()
        self._run_tasks(copy, list(zip(runs, stops, strict=True)), rows.nbytes)

    def fill(self, runs: Sequence[range], fill: Fill) -> None:
        """Calls `fill` to write runs of slots. Each is pinned while the previous one is written."""

        def generate_pieces() -> Iterator[Rows]:
            for run in runs:
                self._pin(run.start // self.segment_pages)  # if that fails, the copy is only slower
                yield self._rows[run.start : run.stop]

        fill(generate_pieces())

    def locate(self, slots: Numbers) -> Numbers | None:
        if not self._pinner:
            return None
        segments = np.flatnonzero(np.bincount(slots // self.segment_pages)[1:]) + 1
        if not all(map(self._pin, segments.tolist())):
            return None
        return np.where(slots, self.bytes.ctypes.data + slots * PAGE, 0)

    def _pin(self, segment: int) -> bool:
        if segment not in self._pinned:
            if not self._pinner or not self._pinner.pin(
                self._get_address(segment), self.segment_bytes
            ):
                return False
            self._pinned.add(segment)
        return True

    def _get_address(self, segment: int) -> int:
        return self.bytes.ctypes.data + segment * self.segment_bytes

    def _grow(self, segment_count: int) -> None:
        with translate_no_space():
            os.ftruncate(self._fd, segment_count * self.segment_bytes)
        self.segment_count = (
            segment_count  # the segments in the file, which may be far fewer than the budget's
        )

    def _deallocate_segment(self, segment: int) -> None:
        if self._pinner and segment in self._pinned:
            self._pinner.unpin(self._get_address(segment))
            self._pinned.remove(segment)
        self._holes.append(segment)
        self._punch_hole(segment, 1)

    def _punch_hole(self, first: int, count: int) -> None:
        size = self.segment_bytes
        status = _libc.fallocate(self._fd, PUNCH_HOLE_KEEP_SIZE, first * size, count * size)
        # Without hole punching, the storage is reused but never freed.
        if status and ctypes.get_errno() != errno.EOPNOTSUPP:
            raise _create_os_error("punch a hole in")


class AppendCursor:
    """The write position of one stream of payloads."""

    def __init__(self, allocator: SegmentAllocator) -> None:
        self._allocator = allocator
        self._free_slots = range(0)

    @property
    def segment(self) -> int:
        """The segment that is being filled, or 0."""
        return self._free_slots.start // self._allocator.segment_pages if self._free_slots else 0

    def count_new_segments(self, pages: int) -> int:
        return -((len(self._free_slots) - pages) // self._allocator.segment_pages)

    def advance(self, pages: int) -> list[range]:
        """Returns runs of free slots for `pages` pages. Each run is within one segment."""
        size = self._allocator.segment_pages
        new_segments = self._allocator.allocate_segments(self.count_new_segments(pages))
        runs = [self._free_slots] if self._free_slots else []
        runs += [range(segment * size, (segment + 1) * size) for segment in new_segments]
        split_index = len(runs[-1]) - (sum(map(len, runs)) - pages)
        runs[-1], self._free_slots = runs[-1][:split_index], runs[-1][split_index:]
        return runs
