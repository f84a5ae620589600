import sys
from pathlib import Path

import pytest

from sass_patch.cubin import Cubin
from sass_patch.errors import ImageError
from tests.support.toolkit import assemble_with_cuda12, compile_file


@pytest.mark.parametrize("arch", [80, 90])
def test_both_abis_are_read(arch):
    text, binary = compile_file("sass_variables.cu", arch)
    for abi, image in ((7, assemble_with_cuda12(text, arch)), (8, binary)):
        cubin = Cubin(image)
        assert (cubin.abi, cubin.arch) == (abi, arch)
        names = [cubin.get_symbol_name(index) for index in range(len(cubin.symbols))]
        assert cubin.get_section_name(cubin.symbol_sections[names.index("touch")]) == ".text.touch"


def test_a_host_program_is_not_a_cubin():
    with pytest.raises(ImageError, match="not a cubin"):
        Cubin(Path(sys.executable).read_bytes())


def test_a_truncated_section_table_is_refused_at_its_offset():
    binary = compile_file("sass_variables.cu")[1]
    table = Cubin(binary).header.sections_offset
    with pytest.raises(ImageError, match=f"offset {table:#x}: section table"):
        Cubin(binary[: table + 100])
