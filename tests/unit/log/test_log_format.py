"""A state directory of the first released format. It is never written again: each release must
restore it, and a new format gets a new directory beside it.
"""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from concordia import Session
from concordia.log import StateDirectory

RELEASED_STATE = Path(__file__).parents[2] / "states" / "format-1"
META = {"step": 7, "loss": float("inf"), "text": "é\n", "nested": [None, {"big": 2**80}]}


def create_arrays():
    sparse = (np.arange(3 * 4096 + 5) % 251).astype(np.uint8)
    sparse[4096:8192] = 0
    return {
        "holed": sparse,
        "kv/é": torch.arange(30, dtype=torch.bfloat16).view(2, 3, 5),
        "record": np.array([(1, 2.5)], [("a", ">i2"), ("b", "<f8")]),
        "scalar": torch.tensor(7),
        "empty": np.zeros((0, 4), np.float32),
    }


def as_bytes(array):
    return bytes(array.untyped_storage()) if torch.is_tensor(array) else array.tobytes()


def get_contents(regions):
    return {name: as_bytes(array) for name, array in regions.items()}


def restore_arrays(session):
    arrays = create_arrays()
    for name, array in arrays.items():
        array[...] = 1
        session.register(name, array)
    return session.restore(), arrays


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(RELEASED_STATE, tmp_path / "state")


def test_released_state_restores_and_accepts_checkpoints(directory):
    with Session(directory) as session:
        meta, arrays = restore_arrays(session)
        assert (meta, get_contents(arrays)) == (META, get_contents(create_arrays()))
        arrays["holed"][5000] = 9
        assert session.checkpoint({"step": 8}).wait().dirty == {"holed": 4096}
    with StateDirectory(directory) as state:
        while state.get_writer().compact(thorough=True):
            pass
    with Session(directory) as session:
        meta, restored = restore_arrays(session)
        assert (meta, get_contents(restored)) == ({"step": 8}, get_contents(arrays))


def read_as_documented(file):
    """Follows docs/log-format.md, with none of the product's code."""
    magic, version, size, seed, _, segment, start, chain, end, end_chain = struct.unpack_from(
        "<8s9Q", file
    )
    assert (magic, version, file[2048:2168]) == (b"CONCLOG\n", 1, file[:120])
    assert file[112:120] == struct.pack("<Q", xxh3_64_intdigest(file[:112]))
    stream, skip = b"", start % (size - 8)
    while len(stream) < skip + end - start:
        segment_data = file[segment * size : (segment + 1) * size]
        stream += segment_data[:-8]
        segment, complement = struct.unpack("<II", segment_data[-8:])
        assert len(stream) >= skip + end - start or segment ^ complement == 0xFFFFFFFF
    stream, pages, kinds = stream[skip : skip + end - start], {}, set()
    while stream:
        kind, length = struct.unpack_from("<QQ", stream)
        body = stream[16 : 16 + length]
        chain = xxh3_64_intdigest(body, xxh3_64_intdigest(stream[:16], chain))
        assert struct.unpack_from("<Q", stream, 16 + length) == (chain,)
        stream = stream[24 + length :]
        kinds.add(kind)
        if kind == 1:
            count = length // 24
            numbers = struct.unpack_from(f"<{2 * count}I", body, 16 * count)
            for index in range(count):
                pages[numbers[index]] = numbers[count + index], body[16 * index : 16 * index + 16]
        elif kind == 4:
            manifest = json.loads(body[8:].decode("ascii"))
        else:
            numbers = struct.unpack(f"<{length // 4}I" if kind == 2 else "<QQ", body)
            for page in numbers if kind == 2 else range(numbers[0], sum(numbers)):
                pages.pop(page, None)
    assert (chain, manifest["format"]) == (end_chain, 1)

    def read_payload(page):
        if page not in pages:
            return bytes(4096)
        slot, expected = pages[page]
        data = file[slot * 4096 : (slot + 1) * 4096]
        assert xxh3_128_intdigest(data, seed).to_bytes(16, "little") == expected
        return data

    regions = {}
    for region in manifest["regions"]:
        first, size = region["first_page"], region["size"]
        data = b"".join(map(read_payload, range(first, first + -(-size // 4096))))
        regions[region["name"]] = data[:size]
    return manifest["meta"], regions, kinds


def test_documented_reader_reads_released_and_new_commits(directory):
    log = directory / "concordia.log"
    assert read_as_documented(log.read_bytes()) == (
        META,
        get_contents(create_arrays()),
        {1, 2, 3, 4},
    )
    with Session(directory) as session:
        _, arrays = restore_arrays(session)
        arrays["scalar"] += 1
        session.checkpoint({"step": 8})
    assert read_as_documented(log.read_bytes())[:2] == ({"step": 8}, get_contents(arrays))
