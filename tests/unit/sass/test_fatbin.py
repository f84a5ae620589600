import struct

import pytest
import zstandard

from sass_patch import fatbin
from sass_patch.errors import ImageError
from sass_patch.host import find_fatbins
from tests.support.toolkit import PACKINGS, build_library, compile_file, pack_images

FIRST_ENTRY_OFFSET = 16


def compile_module(arch=90):
    return compile_file("sass_variables.cu", arch)


def create_fatbin(packing="zstd"):
    return bytearray(pack_images([(90, compile_module()[1])], packing))


def read_payload(entry):
    with entry.open_payload() as data:
        return data


@pytest.mark.parametrize("packing", PACKINGS)
def test_entries_unpack_to_what_was_packed(packing):
    text, binary = compile_module()
    image = pack_images([(90, binary), (90, text)], packing)
    cubin, ptx = fatbin.list_entries(image)
    assert cubin.header.flags & 0xA000 == {"plain": 0, "lz4": 0x2000, "zstd": 0x8000}[packing]
    assert read_payload(cubin).rstrip(b"\0") == binary.rstrip(b"\0")
    assert b".entry touch" in read_payload(ptx)


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        (75, []),
        (80, [(fatbin.CUBIN, 80)]),
        (89, [(fatbin.CUBIN, 86)]),
        (90, [(fatbin.CUBIN, 90)]),
        (100, [(fatbin.PTX, 86)]),
    ],
)
def test_entry_selection_follows_the_compatibility_rules(device, expected):
    cubins = [(arch, compile_module(arch)[1]) for arch in (86, 80, "90a")]
    image = pack_images([*cubins, *((arch, compile_module(arch)[0]) for arch in (80, 86, "90a"))])
    selected = fatbin.select_entries(fatbin.list_entries(image), device)
    assert [(entry.header.kind, entry.header.arch) for entry in selected] == expected


def test_every_truncation_is_refused():
    image = create_fatbin()
    for length in range(len(image)):
        with pytest.raises(ImageError, match="offset 0x0"):
            fatbin.list_entries(image[:length])


@pytest.mark.parametrize("packing", ["lz4", "zstd"])
@pytest.mark.parametrize("size", [0, 100, 1 << 20, 1 << 40])
def test_a_wrong_unpacked_size_is_refused(packing, size):
    image = create_fatbin(packing)
    struct.pack_into("<Q", image, FIRST_ENTRY_OFFSET + 56, size)
    with pytest.raises(ImageError, match=r"offset 0x10: entry .*unpack"):
        read_payload(fatbin.list_entries(image)[0])


def test_a_frame_that_declares_a_huge_size_is_refused():
    image = create_fatbin()
    start = image.index(zstandard.FRAME_HEADER)
    image[start + 4 : start + 14] = b"\xc0\x00" + struct.pack("<Q", 1 << 50)
    with pytest.raises(ImageError, match="offset 0x10"):
        read_payload(fatbin.list_entries(image)[0])


def test_a_zero_length_entry_is_refused():
    image = create_fatbin()
    struct.pack_into("<IQ", image, FIRST_ENTRY_OFFSET + 4, 0, 0)
    with pytest.raises(ImageError, match="offset 0x10: entry header"):
        fatbin.list_entries(image)


def test_fatbins_are_found_in_a_host_binary(tmp_path):
    images = [create_fatbin(packing) for packing in PACKINGS]
    padded = [image + bytes(256 - len(image) % 256) for image in images]
    binary = build_library(tmp_path, padded).read_bytes()
    assert list(find_fatbins(binary)) == [(binary.index(image), image) for image in images]
