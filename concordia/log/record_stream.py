"""The record stream: a chain of checksummed records in linked segments.

A record is committed once the root covers it. The root's two copies are written in turn, so one is
intact whenever the writer dies. Segments are reused only after both are written, and in a durable
log only after a sync as well.
"""

import os
from collections.abc import Iterator, Sequence

from concordia.log.errors import LogDamaged
from concordia.log.layout import (
    LINK,
    PAGE_LIMIT,
    RECORD_HEADER,
    RECORD_OVERHEAD,
    ROOT_OFFSETS,
    WORD,
    Record,
    Root,
    decode_link,
    encode_link,
    encode_root,
)
from concordia.log.segments import SegmentAllocator


class RecordReader:
    """Reads the committed records without changing the file."""

    def __init__(self, fd: int, root: Root) -> None:
        self._fd = fd
        self._root = root
        self._segment_capacity = root.segment_bytes - LINK.size
        self._position = root.start
        self._file_bytes = os.fstat(fd).st_size
        self.segments = [root.first_segment]

    def __iter__(self) -> Iterator[Record]:
        chain = self._root.start_chain
        while self._position < self._root.end:
            location = f"the log's record at byte {self._get_offset()}"
            remaining_bytes = self._root.end - self._position
            kind, size = RECORD_HEADER.unpack(self._read(RECORD_HEADER.size))
            if RECORD_OVERHEAD + size > remaining_bytes:
                raise LogDamaged(f"{location} is damaged: it runs past the last commit")
            record = Record(kind, self._read(size))
            chain = record.compute_checksum(chain)
            if self._read(WORD.size) != WORD.pack(chain):
                raise LogDamaged(f"{location} is damaged: its checksum is wrong")
            yield record
        if chain != self._root.end_chain:
            raise LogDamaged(
                f"the log's records, up to byte {self._get_offset()}, do not match its root"
            )

    def _get_offset(self) -> int:
        return (
            self.segments[-1] * self._root.segment_bytes + self._position % self._segment_capacity
        )

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            offset = self._get_offset()
            remaining_bytes = self._segment_capacity - self._position % self._segment_capacity
            piece_bytes = min(size, remaining_bytes)
            pieces.append(self._pread(piece_bytes, offset))
            self._position += piece_bytes
            size -= piece_bytes
            if piece_bytes == remaining_bytes:
                self._follow_link(offset + piece_bytes)
        return b"".join(pieces)

    def _follow_link(self, offset: int) -> None:
        segment = decode_link(self._pread(LINK.size, offset))
        if segment is None:
            raise LogDamaged(f"the link between the log's segments at byte {offset} is damaged")
        self.segments.append(segment)
        self._require_in_file(1, self._get_offset())

    def _pread(self, size: int, offset: int) -> bytes:
        self._require_in_file(size, offset)
        return os.pread(self._fd, size, offset)

    def _require_in_file(self, size: int, offset: int) -> None:
        if offset + size > self._file_bytes:
            raise LogDamaged(
                f"the log is truncated: it ends at byte {self._file_bytes}, "
                f"and has a committed record at byte {offset}"
            )


class RecordWriter:
    """Appends records, and commits them by rewriting the root."""

    def __init__(self, allocator: SegmentAllocator, root: Root, segments: list[int]) -> None:
        self._allocator = allocator
        self._segment_capacity = allocator.segment_bytes - LINK.size
        self._segments = segments  # from the one that holds root.start to the one with root.end
        self._publish(root)  # the last writer may have died between the two copies

    @property
    def size(self) -> int:
        return self.root.end - self.root.start

    def count_new_segments(self, size: int) -> int:
        """Returns the number of new segments needed to append `size` bytes."""
        return (self.root.end % self._segment_capacity + size) // self._segment_capacity

    def append(self, records: Sequence[Record]) -> None:
        """Commits all of `records`, or raises LogFull and writes none."""
        self._publish(self._write(records))

    def extend_base(self, records: Sequence[Record], cursor: int) -> None:
        """Appends records that restate all live pages from the last cursor up to `cursor`.

        At PAGE_LIMIT the base is complete, and all earlier records are dropped.
        """
        previous_root = self.root
        root = self._write(records)._replace(base_cursor=cursor)
        if previous_root.base_cursor == PAGE_LIMIT:
            root = root._replace(base=previous_root.end, base_chain=previous_root.end_chain)
        dropped_count = 0
        if cursor == PAGE_LIMIT:
            dropped_count = (
                root.base // self._segment_capacity - root.start // self._segment_capacity
            )
            root = root._replace(
                first_segment=self._segments[dropped_count],
                start=root.base,
                start_chain=root.base_chain,
            )
        self._publish(root)
        self._allocator.release(self._segments[:dropped_count])
        del self._segments[:dropped_count]

    def _write(self, records: Sequence[Record]) -> Root:
        new_segments = iter(
            self._allocator.allocate_segments(
                self.count_new_segments(sum(record.size for record in records))
            )
        )
        position, chain = self.root.end, self.root.end_chain
        for record in records:
            chain = record.compute_checksum(chain)
            unwritten = memoryview(b"".join((record.header, record.body, WORD.pack(chain))))
            while unwritten:
                start = self._segments[-1] * self._allocator.segment_bytes
                used_bytes = position % self._segment_capacity
                piece_bytes = min(len(unwritten), self._segment_capacity - used_bytes)
                self._allocator.store(start + used_bytes, unwritten[:piece_bytes])
                position, unwritten = position + piece_bytes, unwritten[piece_bytes:]
                if used_bytes + piece_bytes == self._segment_capacity:
                    self._segments.append(next(new_segments))
                    self._allocator.store(
                        start + self._segment_capacity, encode_link(self._segments[-1])
                    )
        return self.root._replace(end=position, end_chain=chain)

    def _publish(self, root: Root) -> None:
        encoded = encode_root(root)
        for offset in ROOT_OFFSETS:
            self._allocator.write_header(offset, encoded)
        self.root = root
