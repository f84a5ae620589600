"""The log's bytes, with each encoder beside its decoder. All integers are little-endian.

The file is a sequence of equal segments. A *slot* is a file offset divided by PAGE.

    segment 0         two copies each of the root and the synced root; the rest is a hole
    data segment      page payloads and nothing else
    journal segment   a part of the record stream, then the number of the next such segment

Records map pages to slots. The root gives the range of records that is committed.
"""

import struct
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from concordia.log.errors import LogDamaged, LogTooNew

PAGE = 4096
PAGE_LIMIT = 1 << 28
MAGIC = b"CONCLOG\n"
VERSION = 1
ROOT_OFFSETS = (0, PAGE // 2)
SYNCED_OFFSETS = (PAGE // 4, 3 * PAGE // 4)  # of the last root known to be on stable storage

PREAMBLE = struct.Struct("<8sQ")  # magic, version: the same in every version
ROOT_FIELDS = struct.Struct("<12Q")
WORD = struct.Struct("<Q")  # a checksum or a commit number
LINK = struct.Struct("<II")  # the next journal segment, and its complement
RECORD_HEADER = struct.Struct("<QQ")  # kind, bytes in the body
RANGE = struct.Struct("<QQ")  # first page, count
RECORD_OVERHEAD = RECORD_HEADER.size + WORD.size
ENTRY_BYTES = 24  # of a PAGES record, per page

Numbers = NDArray[np.intp]
Fingerprints = NDArray[np.uint64]


def compute_page_fingerprint(page: bytes | memoryview, seed: int) -> tuple[int, int]:
    """Returns the low and high words of a page's XXH3-128."""
    high, low = divmod(xxh3_128_intdigest(page, seed), 1 << 64)
    return low, high


class Root(NamedTuple):
    """The committed extent of the record stream. A position counts bytes since the log began."""

    segment_bytes: int
    seed: int
    salt: int  # the checksum that the log's first record chains from
    first_segment: int  # the journal segment that holds `start`
    start: int
    start_chain: int
    end: int
    end_chain: int
    base: int  # where the base that is being written begins
    base_chain: int
    base_cursor: int  # the first page that this base lacks; PAGE_LIMIT if none is being written
    boot: int  # the boot ID of the machine that wrote this root


def encode_root(root: Root) -> bytes:
    body = PREAMBLE.pack(MAGIC, VERSION) + ROOT_FIELDS.pack(*root)
    return body + WORD.pack(xxh3_64_intdigest(body))


def encode_header(root: Root) -> bytes:
    return encode_root(root).ljust(PAGE // 2, b"\0") * len(ROOT_OFFSETS)


def _find_intact_root(header: bytes, offsets: tuple[int, int]) -> Root | None:
    for offset in offsets:
        root = Root(*ROOT_FIELDS.unpack_from(header, offset + PREAMBLE.size))
        if header.startswith(encode_root(root), offset):
            return root
    return None


def decode_synced_root(header: bytes) -> Root | None:
    return _find_intact_root(header, SYNCED_OFFSETS)


def decode_root(header: bytes) -> Root:
    """Returns the first intact copy of the root in the file's first page."""
    if len(header) < PAGE:
        raise LogDamaged(f"the file ends at byte {len(header)}, inside the log's header")
    if root := _find_intact_root(header, ROOT_OFFSETS):
        return root
    preambles = [PREAMBLE.unpack_from(header, offset) for offset in ROOT_OFFSETS]
    versions = [version for magic, version in preambles if magic == MAGIC]
    if not versions:
        raise LogDamaged("this is not a Concordia log: byte 0 does not begin a log header")
    if min(versions) > VERSION:
        raise LogTooNew.of("the log", min(versions), VERSION)
    raise LogDamaged(f"both copies of the log's root, at bytes 0 and {PAGE // 2}, are damaged")


def encode_link(segment: int) -> bytes:
    return LINK.pack(segment, segment ^ 0xFFFFFFFF)


def decode_link(link: bytes) -> int | None:
    segment: int = LINK.unpack(link)[0]
    return segment if link == encode_link(segment) else None


class RecordKind(IntEnum):
    PAGES = 1
    ZEROS = 2
    DISCARD = 3
    COMMIT = 4


class Record(NamedTuple):
    kind: int
    body: bytes

    @property
    def size(self) -> int:
        return RECORD_OVERHEAD + len(self.body)

    @property
    def header(self) -> bytes:
        return RECORD_HEADER.pack(self.kind, len(self.body))

    def compute_checksum(self, previous: int) -> int:
        return xxh3_64_intdigest(self.body, xxh3_64_intdigest(self.header, previous))


def encode_pages(pages: Numbers, slots: Numbers, fingerprints: Fingerprints) -> Record:
    columns = fingerprints.astype("<u8", copy=False), pages.astype("<u4"), slots.astype("<u4")
    return Record(RecordKind.PAGES, b"".join(column.tobytes() for column in columns))


def decode_pages(body: bytes) -> tuple[Numbers, Numbers, Fingerprints]:
    count = len(body) // ENTRY_BYTES
    fingerprints = np.frombuffer(body, "<u8", 2 * count).reshape(count, 2)
    numbers = np.frombuffer(body, "<u4", offset=fingerprints.nbytes).astype(np.intp)
    return numbers[:count], numbers[count:], fingerprints


def get_last_slot(body: bytes) -> int:
    """Returns the highest slot in a PAGES record."""
    return int(np.frombuffer(body, "<u4")[-(len(body) // ENTRY_BYTES) :].max())


def encode_zeros(pages: Numbers) -> Record:
    return Record(RecordKind.ZEROS, pages.astype("<u4").tobytes())


def decode_zeros(body: bytes) -> Numbers:
    return np.frombuffer(body, "<u4").astype(np.intp)


def encode_discard(first: int, count: int) -> Record:
    return Record(RecordKind.DISCARD, RANGE.pack(first, count))


def decode_discard(body: bytes) -> tuple[int, int]:
    first, count = RANGE.unpack(body)
    return first, count


def encode_commit(number: int, meta: bytes) -> Record:
    return Record(RecordKind.COMMIT, WORD.pack(number) + meta)


def decode_commit(body: bytes) -> tuple[int, bytes]:
    return WORD.unpack_from(body)[0], body[WORD.size :]
