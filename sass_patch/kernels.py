"""A cubin's kernels, with the attributes and relocations of each.

An info section is a sequence of records: format (u8), attribute (u8) and a u16, which in format 4
is the length of the data that follows. The module's info section holds (symbol, value) pairs. A
kernel's info section names its code section in `sh_info`.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sass_patch import elf, instructions
from sass_patch.cubin import Cubin
from sass_patch.errors import ImageError, get_slice

EXIT_OFFSETS, MBARRIER_OFFSETS, ENTRY_FRAGMENTS, REGISTER_RESIZE = 0x1C, 0x39, 0x4F, 0x54
_PARAMETERS, _FRAME_SIZE, _MIN_STACK_SIZE, _REGISTERS = 0x0A, 0x11, 0x12, 0x2F
# Sized attributes known to hold no offsets: block and cluster shapes, parameters, externs, masks,
# versions and workaround flags. Any number in any other may be the offset of an instruction.
_ATTRIBUTES_WITHOUT_OFFSETS = {0x05, 0x0A, 0x0F, 0x10, 0x17, 0x1E, 0x29, 0x36, 0x37, 0x3D, 0x45}

_SHT_INFO = 0x70000000
_ENTRY_POINT = 0x10
_RECORD = struct.Struct("<BBH")
_SIZED = 4


class Attribute(NamedTuple):
    id: int
    offset: int  # of `words` in the file
    words: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    name: str
    section: int
    text: memoryview
    registers: int
    stack_bytes: int
    attributes: list[Attribute]
    pinned: set[int]  # instructions that a relocation or an attribute may refer to, EXITs aside

    def has_attribute(self, *ids: int) -> bool:
        return any(attribute.id in ids for attribute in self.attributes)

    @property
    def parameters(self) -> range:
        """The offsets of the parameters in constant bank 0."""
        for attribute in self.attributes:
            if attribute.id == _PARAMETERS and len(attribute.words) == 2:
                size, start = divmod(attribute.words[1], 1 << 16)
                return range(start, start + size)
        return range(0)


def read_kernels(cubin: Cubin) -> Iterator[Kernel]:
    symbols = cubin.symbols
    is_kernel = (symbols["info"] & 15 == elf.STT_FUNC) & (symbols["other"] & _ENTRY_POINT != 0)
    defined = np.flatnonzero(is_kernel & (cubin.symbol_sections != 0)).tolist()
    symbol_by_section = {int(cubin.symbol_sections[symbol]): symbol for symbol in defined}
    info_sections = cubin.find_sections(_SHT_INFO)
    relocations = cubin.find_sections(elf.SHT_REL) + cubin.find_sections(elf.SHT_RELA)
    cubin.require_disjoint([*symbol_by_section, *info_sections, *relocations])

    attributes: dict[int, list[Attribute]] = defaultdict(list)
    for index in info_sections:
        attributes[int(cubin.get_section(index)["info"])] += _read_attributes(cubin, index)
    values = {(a.words[0], a.id): a.words[1] for a in attributes[0] if len(a.words) == 2}
    pinned: dict[int, set[int]] = defaultdict(set)
    for index in relocations:
        section = cubin.get_section(index)
        if int(section["info"]) in symbol_by_section:
            table = cubin.read_records(
                index, elf.REL if section["type"] == elf.SHT_REL else elf.RELA
            )
            size = instructions.SIZE
            pinned[int(section["info"])].update((table["offset"] // size * size).tolist())

    for index, symbol in symbol_by_section.items():
        text = cubin.get_contents(index)
        if not text or len(text) % instructions.SIZE or symbols["value"][symbol]:
            raise ImageError("a kernel does not fill its section", cubin.get_offset(index))
        for attribute in attributes[index]:
            if attribute.id not in _ATTRIBUTES_WITHOUT_OFFSETS and attribute.id != EXIT_OFFSETS:
                pinned[index].update(filter(None, attribute.words))  # 0 is filler, not the entry
        yield Kernel(
            name=cubin.get_symbol_name(symbol),
            section=index,
            text=text,
            registers=values.get((symbol, _REGISTERS), 0),
            stack_bytes=max(values.get((symbol, id), 0) for id in (_FRAME_SIZE, _MIN_STACK_SIZE)),
            attributes=attributes[index],
            pinned=pinned[index],
        )


def _read_attributes(cubin: Cubin, index: int) -> Iterator[Attribute]:
    offset = cubin.get_offset(index)
    data = memoryview(cubin.data)[: offset + len(cubin.get_contents(index))]
    while offset < len(data):
        record_format, attribute, value = _RECORD.unpack(
            get_slice(data, offset, _RECORD.size, "attribute")
        )
        offset += _RECORD.size
        contents = get_slice(data, offset, value if record_format == _SIZED else 0, "attribute")
        yield Attribute(attribute, offset, struct.unpack_from(f"<{len(contents) // 4}I", contents))
        offset += len(contents)
