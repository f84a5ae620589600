"""Fatbins: one module, compiled for several architectures.

A 16-byte header (magic, version, header size, bytes that follow) is followed by contiguous entries.
Each is a header of at least 64 bytes and a payload padded to 8: plain, one raw LZ4 block, or
one zstd frame. Offsets inside an entry's header count from that header, so entries can be moved.
"""

import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import lz4.block
import zstandard

from sass_patch.errors import Buffer, ImageError, get_slice

MAGIC = b"\x50\xed\x55\xba"
PTX, CUBIN = 1, 2
MAX_UNPACKED_BYTES = 1 << 30

_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<HHIQIIHHIIIQQQ")
_LZ4, _ZSTD, _ARCH_SPECIFIC, _FAMILY = 0x2000, 0x8000, 0x100000, 0x200000


class EntryHeader(NamedTuple):
    kind: int
    version: int
    header_size: int
    stored_size: int
    packed_size: int
    options_offset: int
    minor: int
    major: int
    arch: int
    name_offset: int
    name_size: int
    flags: int
    reserved: int
    unpacked_size: int


@dataclass(frozen=True)
class Entry:
    offset: int
    header: EntryHeader
    stored: memoryview  # header and payload, as stored in the fatbin

    def runs_on(self, arch: int) -> bool:
        kind, entry_arch, flags = self.header.kind, self.header.arch, self.header.flags
        if kind not in (PTX, CUBIN) or entry_arch > arch:
            return False
        if flags & _ARCH_SPECIFIC:
            return entry_arch == arch
        return entry_arch // 10 == arch // 10 or (kind == PTX and not flags & _FAMILY)

    @contextmanager
    def open_payload(self) -> Iterator[bytes]:
        """Yields the decompressed payload, and adds this entry's offset to any `ImageError`."""
        payload = self._unpack()
        try:
            yield payload
        except ImageError as error:
            raise ImageError(f"in this entry's payload, {error}", self.offset) from None

    def _unpack(self) -> bytes:
        header = self.header
        payload = self.stored[header.header_size :]
        if not header.flags & (_LZ4 | _ZSTD):
            return bytes(payload)
        size = header.unpacked_size
        _check_unpacked_size(size, self.offset)
        packed = payload[: header.packed_size]
        try:
            if header.flags & _LZ4:
                data: bytes = lz4.block.decompress(packed, uncompressed_size=size)
            else:
                # A stream, because the one-shot call allocates the size that the frame declares.
                data = zstandard.ZstdDecompressor().stream_reader(packed).read(size + 1)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError) as error:
            raise ImageError(f"entry does not unpack: {error}", self.offset) from None
        if len(data) != size:
            raise ImageError(f"entry does not unpack to the {size} bytes it declares", self.offset)
        return data


def _check_unpacked_size(size: int, offset: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise ImageError(f"entry would unpack to {size} bytes, over {MAX_UNPACKED_BYTES}", offset)


def get_size_at(data: Buffer, offset: int) -> int:
    """The length of the fatbin that starts at `offset`, checked to lie inside `data`."""
    magic, version, header_size, size = _HEADER.unpack(
        get_slice(data, offset, _HEADER.size, "fatbin header")
    )
    if (magic, version, header_size) != (MAGIC, 1, _HEADER.size):
        raise ImageError("not a version 1 fatbin header", offset)
    return len(get_slice(data, offset, header_size + size, "fatbin"))


def list_entries(image: Buffer) -> list[Entry]:
    """Lists a fatbin's entries without unpacking any."""
    data = memoryview(image)[: get_size_at(image, 0)]
    entries = []
    offset = _HEADER.size
    while offset < len(data):
        header = EntryHeader(*_ENTRY.unpack(get_slice(data, offset, _ENTRY.size, "entry header")))
        if header.header_size < _ENTRY.size:
            raise ImageError(f"entry header of only {header.header_size} bytes", offset)
        stored = get_slice(data, offset, header.header_size + header.stored_size, "entry")
        entries.append(Entry(offset, header, stored))
        offset += len(stored)
    return entries


def select_entries(candidates: Iterable[Entry], arch: int) -> list[Entry]:
    """The entries that the driver loads on `arch`: the newest compatible cubin, else PTX.

    Usually one entry. Builds for `sm_90` and `sm_90a` tie, and both are returned.
    """

    def get_priority(entry: Entry) -> tuple[bool, int]:
        return entry.header.kind == CUBIN, entry.header.arch

    compatible = [entry for entry in candidates if entry.runs_on(arch)]
    best_priority = max(map(get_priority, compatible), default=None)
    selected = [entry for entry in compatible if get_priority(entry) == best_priority]
    if selected:
        _check_unpacked_size(
            sum(entry.header.unpacked_size for entry in selected), selected[-1].offset
        )
    return selected


def replace_payloads(image: Buffer, payloads: Mapping[int, bytes]) -> bytes:
    """The fatbin with new payloads, stored plain, for the entries at these offsets."""
    pieces: list[Buffer] = []
    for entry in list_entries(image):
        payload = payloads.get(entry.offset)
        if payload is None:
            pieces.append(entry.stored)
            continue
        padding = bytes(-len(payload) % 8)
        header = entry.header._replace(
            stored_size=len(payload) + len(padding),
            packed_size=0,
            unpacked_size=0,
            flags=entry.header.flags & ~(_LZ4 | _ZSTD),
        )
        rest = entry.stored[_ENTRY.size : header.header_size]
        pieces += [_ENTRY.pack(*header), rest, payload, padding]
    return b"".join([_HEADER.pack(MAGIC, 1, _HEADER.size, sum(map(len, pieces))), *pieces])
