"""Cubins: ELF files of machine code for one architecture.

ABI 7 (CUDA 12, up to sm_90) and ABI 8 (everything later) differ here only in where the header keeps
the architecture.
"""

import functools
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sass_patch import elf
from sass_patch.errors import Buffer, ImageError

_ARCH_SHIFT_BY_ABI = {7: 0, 8: 8}
_ABI_OFFSET = 8
_CODE_ALIGNMENT = 128


class Cubin(elf.Elf):
    def __init__(self, data: Buffer) -> None:
        super().__init__(data)
        if self.header.machine != elf.EM_CUDA:
            raise ImageError("an ELF file, but not a cubin", 0)
        self.abi = self.header.ident[_ABI_OFFSET]
        if self.abi not in _ARCH_SHIFT_BY_ABI:
            raise ImageError(f"cubin ABI {self.abi} is not known", _ABI_OFFSET)
        self.arch = self.header.flags >> _ARCH_SHIFT_BY_ABI[self.abi] & 0xFF

        tables = self.find_sections(elf.SHT_SYMTAB)
        if len(tables) != 1:
            raise ImageError(
                f"expected 1 symbol table, found {len(tables)}", self.header.sections_offset
            )
        self._symbols_offset = self.get_offset(tables[0])
        self.symbols = self.read_records(tables[0], elf.SYMBOL)
        self._symbol_names = self.read_strings(int(self.get_section(tables[0])["link"]))
        self.symbol_sections = self.symbols["section"].astype(np.uint32)
        for index in self.find_sections(elf.SHT_SYMTAB_SHNDX)[:1]:
            extended = self.symbol_sections == elf.SHN_XINDEX
            extended_indices = self.read_records(index, elf.SECTION_INDEX)["section"]
            if extended.any():
                if len(extended_indices) != len(self.symbols):
                    raise ImageError(
                        "the section index table and the symbol table differ in length",
                        self.get_offset(index),
                    )
                self.symbol_sections[extended] = extended_indices[extended]

    def get_symbol_name(self, index: int) -> str:
        return self._symbol_names.get_string(int(self.symbols["name"][index]))

    def get_function_symbols(self) -> dict[str, int]:
        """The symbol of each function that is defined here, by name."""
        defined = (self.symbols["info"] & 15 == elf.STT_FUNC) & (self.symbol_sections != 0)
        return {self.get_symbol_name(symbol): symbol for symbol in np.flatnonzero(defined).tolist()}

    def extend_sections(self, edited: bytearray, tails: Mapping[int, bytes]) -> bytes:
        """Appends each of `tails` to the section with that index in `edited`, a copy of this file.

        Later data is shifted. The layout is not recomputed, because from sm_100 on some sections
        share their bytes.
        """
        assert all(len(tail) % _CODE_ALIGNMENT == 0 for tail in tails.values())
        if not tails:
            return bytes(edited)
        indices = sorted(tails, key=self.get_offset)
        section_ends = [self.get_offset(index) + len(self.get_contents(index)) for index in indices]
        inserted = np.cumsum([0, *(len(tails[index]) for index in indices)], dtype=np.uint64)

        def shift_offsets(offsets: ArrayLike) -> NDArray[np.uint64]:
            before = np.asarray(offsets, np.uint64)
            return (
                before
                + inserted[np.searchsorted(np.array(section_ends, np.uint64), before, "right")]
            )

        read_table = functools.partial(elf.read_table, edited)
        header = self.header
        sections = read_table(
            header.sections_offset, len(self.sections), elf.SECTION, "section table"
        )
        growth = np.zeros(len(sections), np.uint64)
        growth[indices] = np.diff(inserted)

        # A kernel's symbol spans its section, and the last function inside it ends with it.
        symbols = read_table(self._symbols_offset, len(self.symbols), elf.SYMBOL, "symbol table")
        symbol_sections = np.where(self.symbol_sections < len(sections), self.symbol_sections, 0)
        at_end = symbols["value"] + symbols["size"] == sections["size"][symbol_sections]
        symbols["size"] += growth[symbol_sections] * (
            at_end & (symbols["info"] & 15 == elf.STT_FUNC)
        )

        sections["offset"] = shift_offsets(sections["offset"])
        sections["size"] += growth

        segments = read_table(
            header.segments_offset, header.segment_count, elf.SEGMENT, "segment table"
        )
        starts = shift_offsets(segments["offset"])
        sizes = shift_offsets(segments["offset"] + segments["file_size"]) - starts
        segments["memory_size"] += sizes - segments["file_size"]
        segments["offset"], segments["file_size"] = starts, sizes

        segments_offset, sections_offset = shift_offsets(
            [header.segments_offset, header.sections_offset]
        ).tolist()
        header = header._replace(segments_offset=segments_offset, sections_offset=sections_offset)
        elf.HEADER.pack_into(edited, 0, *header)

        image = memoryview(edited)
        pieces: list[Buffer] = []
        for index, start, end in zip(indices, [0, *section_ends], section_ends, strict=False):
            pieces += [image[start:end], tails[index]]
        return b"".join([*pieces, image[section_ends[-1] :]])
