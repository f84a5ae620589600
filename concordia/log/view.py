"""Read-only access to a log's last commit."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from concordia.log import layout
from concordia.log.errors import LogDamaged
from concordia.log.index import Index
from concordia.log.layout import PAGE, PAGE_LIMIT, Fingerprints, Numbers, Record, RecordKind, Root
from concordia.log.record_stream import RecordReader
from concordia.log.segments import MappedFile, Rows

Buffer = bytes | bytearray | memoryview | NDArray[Any]


@functools.cache
def get_boot_id() -> int:
    return xxh3_64_intdigest(Path("/proc/sys/kernel/random/boot_id").read_bytes())


class View:
    """The last commit of a log that has no concurrent writer."""

    def __init__(self, fd: int, max_bytes: int = 0) -> None:
        """The caller keeps ownership of `fd`. The index is sized for a file of `max_bytes`."""
        self._fd = fd
        header = os.pread(fd, PAGE, 0)
        root, synced_root = layout.decode_root(header), layout.decode_synced_root(header)
        self.seed = root.seed
        self.zero_fingerprint = np.array(
            layout.compute_page_fingerprint(bytes(PAGE), self.seed), np.uint64
        )
        self._file_segment_count = file_segment_count = -(
            -os.fstat(fd).st_size // root.segment_bytes
        )
        segment_count = max(1 + (max_bytes - PAGE) // root.segment_bytes, file_segment_count, 2)
        self._file = MappedFile(fd, file_segment_count * root.segment_bytes)
        if synced_root is None or synced_root.end >= root.end or root.boot == get_boot_id():
            self._load(root, segment_count)
            return
        # The machine has rebooted, so data after the last sync may be only partly on the disk.
        try:
            self._load(root, segment_count)
            self.verify()
        except LogDamaged:
            self._load(synced_root, segment_count)
            message = f"the log's unsynced tail is torn: reverting to commit {self.committed}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def close(self) -> None:
        """Drops the mapping, and a writer's open transaction."""
        if hasattr(self, "_index"):
            self._file.close()
            del self._index

    @property
    def size(self) -> int:
        """The allocated storage, in bytes."""
        return os.fstat(self._fd).st_blocks * 512

    @property
    def live(self) -> int:
        """Bytes of payload that the last commit needs."""
        return self._index.live_pages * PAGE

    def get_slots(self, first: int, count: int) -> Numbers:
        """Returns the file offsets, in pages, of a range of committed pages. 0 is a zero page."""
        check_range(first, count)
        return self._index.get_slots(np.arange(first, first + count))

    def get_fingerprints(self, first: int, count: int) -> Fingerprints:
        """Returns the committed fingerprints of a range of pages."""
        return self._index.get_fingerprints(self.get_slots(first, count))

    def read(self, pages: NDArray[np.uint64], out: Buffer, threads: int | None = None) -> None:
        """Fills `out` with the committed bytes of these pages. Nothing is hashed."""
        self._file.read(self._index.get_slots(as_numbers(pages)), as_rows(out, len(pages)), threads)

    def locate(self, pages: NDArray[np.uint64]) -> Numbers | None:
        """Returns the device addresses of `pages` (0 for a zero page), or None without pinning.

        The addresses are valid until the log is next changed.
        """
        return self._file.locate(self._index.get_slots(as_numbers(pages)))

    def verify(self, progress: Callable[[int], object] = lambda size: None) -> None:
        """Raises LogDamaged at the first live page that does not match its fingerprint.

        `progress` is called with the bytes of each batch, which add up to `live`.
        """
        file = self._file.bytes.data
        for pages, _ in self._index.scan():
            slots = self._index.get_slots(pages)
            offsets = (slots * PAGE).tolist()
            actual = [
                layout.compute_page_fingerprint(file[offset : offset + PAGE], self.seed)
                for offset in offsets
            ]
            mismatches = np.array(actual, np.uint64).reshape(-1, 2) != self._index.get_fingerprints(
                slots
            )
            if mismatches.any():
                bad_index = int(mismatches.any(axis=1).argmax())
                raise LogDamaged(
                    f"page {pages[bad_index]}, at byte {offsets[bad_index]} of the log, "
                    "does not match its fingerprint"
                )
            progress(len(pages) * PAGE)

    def _load(self, root: Root, segment_count: int) -> None:
        self.committed = 0
        self.meta = b""
        self._index = Index(segment_count, root.segment_bytes // PAGE, self.zero_fingerprint)
        self._record_count = 0
        file_bytes = os.fstat(self._fd).st_size
        reader = RecordReader(self._fd, root)
        for record in reader:
            _check_payload_is_in_file(record, file_bytes)
            self._apply(record)
        self._root, self._record_segments = root, reader.segments

    def _apply(self, record: Record) -> None:
        self._record_count += 1
        match record.kind:
            case RecordKind.PAGES:
                self._index.insert_pages(*layout.decode_pages(record.body))
            case RecordKind.ZEROS:
                self._index.clear(layout.decode_zeros(record.body))
            case RecordKind.DISCARD:
                self._index.discard(*layout.decode_discard(record.body))
            case RecordKind.COMMIT:
                self.committed, self.meta = layout.decode_commit(record.body)
            case _:
                raise LogDamaged(f"the log has a record of unknown kind {record.kind}")


def check_range(first: int, count: int) -> None:
    if not 0 <= first <= first + count <= PAGE_LIMIT:
        raise ValueError(f"{count} pages from page {first} are not within 0 to {PAGE_LIMIT - 1}")


def as_numbers(pages: NDArray[np.uint64]) -> Numbers:
    if len(pages) and not 0 <= pages.min() <= pages.max() < PAGE_LIMIT:
        raise ValueError(f"a page number is not within 0 to {PAGE_LIMIT - 1}")
    return pages.astype(np.intp)


def as_rows(buffer: Buffer, pages: int) -> Rows:
    flat = np.frombuffer(buffer, np.uint8)
    if flat.size != pages * PAGE:
        raise ValueError(f"{pages} pages take {pages * PAGE} bytes, but the buffer has {flat.size}")
    return flat.reshape(pages, PAGE)


def _check_payload_is_in_file(record: Record, file_bytes: int) -> None:
    if record.kind == RecordKind.PAGES:
        offset = layout.get_last_slot(record.body) * PAGE
        if offset + PAGE > file_bytes:
            raise LogDamaged(
                f"the log is truncated: it ends at byte {file_bytes}, "
                f"and has a committed page at byte {offset}"
            )
