"""The tables of a little-endian ELF64 file, as numpy views of its bytes."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sass_patch.errors import Buffer, ImageError, get_slice

MAGIC = b"\x7fELF"
SHT_SYMTAB, SHT_STRTAB, SHT_RELA, SHT_REL, SHT_SYMTAB_SHNDX = 2, 3, 4, 9, 18
_TABLE_TYPES = (SHT_SYMTAB, SHT_STRTAB, SHT_SYMTAB_SHNDX)
SHN_XINDEX = 0xFFFF
STT_FUNC = 2
EM_CUDA = 190

Table = NDArray[np.void]


def _create_record_type(**fields: int) -> np.dtype[np.void]:
    return np.dtype([(name, f"<u{size}") for name, size in fields.items()])


HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SECTION = _create_record_type(
    name=4, type=4, flags=8, address=8, offset=8, size=8, link=4, info=4, align=8, entry_size=8
)
SEGMENT = _create_record_type(
    type=4, flags=4, offset=8, address=8, physical=8, file_size=8, memory_size=8, align=8
)
SYMBOL = _create_record_type(name=4, info=1, other=1, section=2, value=8, size=8)
REL = _create_record_type(offset=8, info=8)
RELA = _create_record_type(offset=8, info=8, addend=8)
SECTION_INDEX = _create_record_type(section=4)


class Header(NamedTuple):
    ident: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_offset: int
    sections_offset: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_section: int


def read_table(
    data: Buffer, offset: int, count: int, record: np.dtype[np.void], description: str
) -> Table:
    return np.frombuffer(get_slice(data, offset, count * record.itemsize, description), record)


class Elf:
    """An ELF file whose section table has been checked to lie inside it."""

    def __init__(self, data: Buffer) -> None:
        self.data = data
        self.header = header = Header(*HEADER.unpack(get_slice(data, 0, HEADER.size, "ELF header")))
        if not header.ident.startswith(MAGIC + b"\2\1"):
            raise ImageError("not a little-endian 64-bit ELF file", 0)
        if not header.sections_offset or header.section_size != SECTION.itemsize:
            raise ImageError("the ELF header names no usable section table", 0)
        # Values too large for the header's 16 bits are kept in section 0.
        first = read_table(data, header.sections_offset, 1, SECTION, "section table")[0]
        count = header.section_count or int(first["size"])
        self.sections = read_table(data, header.sections_offset, count, SECTION, "section table")
        names = int(first["link"]) if header.names_section == SHN_XINDEX else header.names_section
        self._section_names = self.read_strings(names)

    def get_section(self, index: int) -> np.void:
        if index >= len(self.sections):
            raise ImageError(f"there is no section {index}", self.header.sections_offset)
        section: np.void = self.sections[index]
        return section

    def find_sections(self, kind: int) -> list[int]:
        indices: list[int] = np.flatnonzero(self.sections["type"] == kind).tolist()
        return indices

    def get_section_name(self, index: int) -> str:
        return self._section_names.get_string(int(self.get_section(index)["name"]))

    def get_offset(self, index: int) -> int:
        return int(self.get_section(index)["offset"])

    def get_contents(self, index: int) -> memoryview:
        size = int(self.get_section(index)["size"])
        return get_slice(self.data, self.get_offset(index), size, f"section {index}")

    def read_records(self, index: int, record: np.dtype[np.void]) -> Table:
        contents = self.get_contents(index)
        if len(contents) % record.itemsize:
            raise ImageError(f"section {index} ends inside a record", self.get_offset(index))
        return np.frombuffer(contents, record)

    def read_strings(self, index: int) -> "StringTable":
        if self.get_section(index)["type"] != SHT_STRTAB:
            raise ImageError(f"section {index} is not a string table", self.header.sections_offset)
        return StringTable(bytes(self.get_contents(index)), self.get_offset(index))

    def require_disjoint(self, indices: list[int]) -> None:
        """Raises ImageError if the sections at `indices` overlap each other or the file's tables.

        Overlapping parts cannot be edited, and could make a small file slow to read.
        """
        header = self.header
        parts = [
            (0, HEADER.size, "the ELF header"),
            (header.sections_offset, self.sections.nbytes, "the section table"),
            (header.segments_offset, header.segment_count * SEGMENT.itemsize, "the segment table"),
        ]
        for index in {
            *indices,
            *np.flatnonzero(np.isin(self.sections["type"], _TABLE_TYPES)).tolist(),
        }:
            parts.append(
                (self.get_offset(index), len(self.get_contents(index)), f"section {index}")
            )
        end = 0
        for offset, size, description in sorted(part for part in parts if part[1]):
            if offset < end:
                raise ImageError(f"{description} overlaps another part of the file", offset)
            end = offset + size


class StringTable:
    """A string table and its file offset."""

    def __init__(self, data: bytes, offset: int) -> None:
        self._data = data
        self._offset = offset
        self._names: dict[int, str] = {}
        self._remaining_bytes = 16 * len(data)  # bounds the work for names that share a suffix

    def get_string(self, start: int) -> str:
        if start not in self._names:
            end = self._data.find(0, start)
            self._remaining_bytes -= end - start
            if end < 0 or self._remaining_bytes < 0:
                raise ImageError("a name is unterminated or too long", self._offset + start)
            self._names[start] = self._data[start:end].decode(errors="backslashreplace")
        return self._names[start]
