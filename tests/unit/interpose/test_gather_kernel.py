"""The PTX of the shim's gather kernel, which the fake driver replaces by C."""

import re
from itertools import product
from struct import pack

import pytest

from interpose.build import SOURCES
from tests.support.ptx_interpreter import Gpu, Launch
from tests.support.toolkit import assemble

PTX = "\n".join(re.findall(r'^ +"(.*)\\n";?$', (SOURCES[0] / "core/kernels.c").read_text(), re.M))
SIZES = 1, 15, 16, 17, 64, 203
RANGE_STRIDE = 256


@pytest.fixture
def vector_addresses(monkeypatch):
    """The address of each vector access. The interpreter checks only its lanes' alignment."""
    addresses, access_memory = [], Launch._access_memory

    def record_access(launch, thread, name, modifiers, operands):
        if "v2" in modifiers:
            addresses.append(launch._evaluate(thread, operands[name == "ld"]))
        access_memory(launch, thread, name, modifiers, operands)

    monkeypatch.setattr(Launch, "_access_memory", record_access)
    return addresses


@pytest.mark.parametrize("is_restore", [0, 1])
@pytest.mark.parametrize(("range_offset", "shadow_offset"), list(product([0, 1, 8, 16], repeat=2)))
def test_it_copies_exactly_its_ranges(vector_addresses, range_offset, shadow_offset, is_restore):
    gpu, buffer_size = Gpu(seed=0), RANGE_STRIDE * len(SIZES)
    variables, shadow = buffers = [gpu.allocate(buffer_size) for _ in range(2)]
    expected, ranges = [bytearray(gpu.read(each, buffer_size)) for each in buffers], b""
    for index, size in enumerate(SIZES):
        starts = [index * RANGE_STRIDE + offset for offset in (range_offset, shadow_offset)]
        ranges += pack("QII", variables + starts[0], size, starts[1])
        views = [
            memoryview(each)[start:][:size] for each, start in zip(expected, starts, strict=True)
        ]
        views[not is_restore][:] = views[is_restore]
    assert gpu.launch(PTX, "concordia_gather", [len(SIZES)], [4], shadow, is_restore, ranges).run()
    assert [gpu.read(each, buffer_size) for each in buffers] == expected
    is_aligned = range_offset % 16 == shadow_offset % 16 == 0
    assert len(vector_addresses) == is_aligned * 2 * sum(size // 16 for size in SIZES)
    assert all(address % 16 == 0 for address in vector_addresses)


@pytest.mark.parametrize(
    ("architecture", "wheel"), [("sm_50", "nvidia-cuda-nvcc-cu12"), ("sm_90", "nvidia-cuda-nvcc")]
)
def test_ptxas_accepts_it(architecture, wheel):
    assert b"concordia_gather" in assemble(PTX, architecture, wheel)
