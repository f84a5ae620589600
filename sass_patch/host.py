"""Finds the fatbins in an executable, a shared library or an object file."""

from collections.abc import Iterator

from sass_patch import elf, fatbin
from sass_patch.errors import Buffer

_SECTIONS = (".nv_fatbin", "__nv_relfatbin")


def find_fatbins(binary: Buffer) -> Iterator[tuple[int, memoryview]]:
    """Yields the file offset and the bytes of each fatbin in the sections where nvcc puts them."""
    host = elf.Elf(binary)
    for index in range(len(host.sections)):
        if host.get_section_name(index) not in _SECTIONS:
            continue
        offset = host.get_offset(index)
        data = memoryview(binary)[: offset + len(host.get_contents(index))]
        while offset < len(data):
            if data[offset] == 0:  # the linker's padding
                offset += 1
                continue
            size = fatbin.get_size_at(data, offset)
            yield offset, data[offset : offset + size]
            offset += size
