import array
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from concordia.parity import Code
from concordia.parity.codes import host
from concordia.parity.codes.code import MAX_DATA_SHARDS, MAX_PARITY_SHARDS
from concordia.parity.codes.programs import CELL
from tests.conftest import ROOT
from tests.support.shards import create_random_shards, erase_shards, list_loss_patterns
from tests.support.toolkit import seeded

CODES = [
    *(Code(data, 1, "xor") for data in (1, 2, 8)),
    *(Code(data, 2, "rdp") for data in (1, 2, 3, 4, 6, 7, 8, 16)),
    *(Code(*shape) for shape in [(1, 1), (1, 3), (2, 2), (3, 5), (8, 2), (8, 4), (16, 3)]),
]


def multiply_in_field(coefficient, values):
    """Schoolbook multiplication in GF(256)."""
    product = np.zeros_like(values, np.uint16)
    for bit in range(8):
        product ^= (values.astype(np.uint16) << bit) * (coefficient >> bit & 1)
    for bit in range(14, 7, -1):
        product ^= (product >> bit & 1) * (0x11D << bit - 8)
    return product.astype(np.uint8)


@pytest.mark.parametrize("code", CODES, ids=str)
def test_every_pattern_of_losses_is_rebuilt(code):
    data = create_random_shards(code.data, 33 * CELL + 77)
    shards = data + code.encode(data)
    for lost in list_loss_patterns(code):
        assert np.array_equal(code.reconstruct(erase_shards(shards, lost)), data), lost


@seeded(max_examples=60)
@given(st.data())
def test_any_code_at_any_length(draws):
    draw = draws.draw
    scheme = draw(st.sampled_from(["xor", "rdp", "rs"]))
    parity = {"xor": 1, "rdp": 2}.get(scheme) or draw(st.integers(1, MAX_PARITY_SHARDS))
    code = Code(draw(st.integers(1, MAX_DATA_SHARDS)), parity, scheme)
    data = create_random_shards(
        code.data, max(0, draw(st.integers(0, 80)) * CELL + draw(st.integers(-2, 2)))
    )
    lost = draw(st.permutations(range(code.data + parity)))[:parity]
    assert np.array_equal(code.reconstruct(erase_shards(data + code.encode(data), lost)), data)


def test_reed_solomon_parity_is_as_documented():
    data = create_random_shards(8, 1000)
    elements = np.arange(256, dtype=np.uint8)
    inverse = {a: int(np.argmax(multiply_in_field(a, elements) == 1)) for a in range(1, 256)}
    ys = [inverse[index + 1] for index in range(8)]
    rows = [[1] * 8, range(1, 9), *([inverse[x ^ y] for y in ys] for x in (2, 3))]
    expected = [np.bitwise_xor.reduce(list(map(multiply_in_field, row, data))) for row in rows]
    assert np.array_equal(Code(8, 4).encode(data), expected)
    assert np.array_equal(Code(8, 1, "xor").encode(data), expected[:1])


def test_row_diagonal_parity_is_as_documented():
    stripe = 4 * CELL  # p is 5
    data = create_random_shards(3, stripe + 100)
    row, diagonal = Code(3, 2, "rdp").encode(data)
    assert np.array_equal(row, np.bitwise_xor.reduce(data))
    expected = np.zeros((5, CELL), np.uint8)
    for column, shard in [*enumerate(data), (4, row)]:
        expected[(np.arange(4) + column) % 5] ^= shard[:stripe].reshape(4, CELL)
    assert np.array_equal(diagonal[:stripe], expected[:4].ravel())
    assert np.array_equal(diagonal[stripe:], Code(3, 2).encode(data)[1][stripe:])


@pytest.mark.parametrize("scheme", ["rdp", "rs"])
def test_threads_give_the_same_parity(monkeypatch, scheme):
    code, data = Code(4, 2, scheme), create_random_shards(4, 100_001)
    single_threaded = code.encode(data)
    monkeypatch.setattr(host, "_MIN_BYTES_PER_THREAD", 1000)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(7))
    assert np.array_equal(code.encode(data), single_threaded)


@pytest.mark.parametrize("size", [0, 1, 300])
def test_bytes_give_bytes(size):
    data = [shard.tobytes() for shard in create_random_shards(4, size)]
    buffers = [data[0], bytearray(data[1]), memoryview(data[2]), array.array("B", data[3])]
    parity = Code(4).encode(buffers)
    assert parity == [shard.tobytes() for shard in Code(4).encode(create_random_shards(4, size))]
    assert Code(4).reconstruct(erase_shards(data + parity, (0, 3))) == data
    assert [bytes([value])[0] for value in range(256)] == list(range(256))  # shared, and intact


def test_arrays_keep_their_dtype_shape_and_nan_payloads():
    all_float16_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    data = [all_float16_values, all_float16_values.T, all_float16_values[::-1]]
    parity = Code(3).encode(data)
    assert [(each.dtype, each.shape) for each in parity] == [(np.uint8, (1 << 17,))] * 2
    rebuilt = Code(3).reconstruct(erase_shards(data + parity, (0, 2)))
    assert rebuilt[1] is data[1]
    for actual, expected in zip(rebuilt, data, strict=True):
        assert (actual.dtype, actual.shape, actual.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )


def test_mixed_dtypes_are_rebuilt_as_uint8():
    data = [np.ones(2, np.float32), np.ones(4, np.float16), np.ones(1, np.int64)]
    rebuilt = Code(3).reconstruct(erase_shards(data + Code(3).encode(data), (2,)))
    assert (rebuilt[2].dtype, rebuilt[2].tobytes()) == (np.uint8, data[2].tobytes())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_tensors_are_rebuilt_bit_for_bit(dtype):
    torch = pytest.importorskip("torch")
    raw = [torch.from_numpy(shard).reshape(4, -1) for shard in create_random_shards(4, 4096)]
    data = [shard.view(getattr(torch, dtype)).T for shard in raw]
    parity = Code(4).encode(data)
    assert {each.dtype for each in parity} == {torch.uint8}
    rebuilt = Code(4).reconstruct(erase_shards(data + parity, (0, 1)))
    for actual, expected in zip(rebuilt, raw, strict=True):
        assert actual.dtype == data[0].dtype
        assert torch.equal(actual.T.contiguous().view(torch.uint8), expected)
    with pytest.raises(ValueError, match="meta device"):
        Code(4).encode([shard.to("meta") for shard in data])
    with pytest.raises(ValueError, match="contiguous"):
        Code(4).encode(data, out=[torch.empty_like(data[0]), parity[1]])


def test_out_is_written_in_place_and_within_bounds():
    code, data = Code(4, 2, "rdp"), create_random_shards(4, 3001)
    guarded = np.full((2, 3003), 0xAA, np.uint8)
    out = [guarded[0, 1:-1], guarded[1, 1:-1]]
    assert all(a is b for a, b in zip(code.encode(data, out), out, strict=True))
    assert np.array_equal(out, code.encode(data))
    assert (guarded[:, [0, -1]] == 0xAA).all()
    buffer = bytearray(3001)
    assert code.reconstruct(erase_shards(data + out, (1, 4)), out=[buffer])[1] is buffer
    assert buffer == data[1].tobytes()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((8, 2, "xor"), "needs parity=1"),
        ((8, 3, "rdp"), "needs parity=2"),
        ((8, 2, "raid"), "not 'raid'"),
        ((0, 2), "1 to 32 data"),
        ((8, 17), "1 to 16 parity"),
    ],
)
def test_invalid_code_is_rejected(arguments, reason):
    with pytest.raises(ValueError, match=reason):
        Code(*arguments)


def test_invalid_shards_are_rejected_before_any_write():
    code, (a, b, c, d) = Code(2), create_random_shards(4, 64)
    for error, reason, call in [
        (
            ValueError,
            r"shards \[0, 1, 3\] are lost",
            lambda: code.reconstruct([None, None, c, None]),
        ),
        (ValueError, "expected 4 shards", lambda: code.reconstruct([a, b, c])),
        (ValueError, "shard 3 has 63 bytes", lambda: code.reconstruct([a, b, c, d[1:]])),
        (ValueError, "shard 1 is None", lambda: code.encode([a, None])),
        (ValueError, "expected 2 buffers", lambda: code.encode([a, b], [c])),
        (ValueError, r"out\[1\] has 63 bytes", lambda: code.encode([a, b], [c, d[1:]])),
        (ValueError, r"out\[1\] overlaps", lambda: code.encode([a, b], [c, a])),
        (ValueError, r"out\[1\] overlaps", lambda: code.encode([a, b], [c, c])),
        (ValueError, "writable", lambda: code.encode([a, b], [c, bytes(64)])),
        (ValueError, "contiguous", lambda: code.encode([a, b], [c, d[::-1]])),
        (TypeError, "shard 0 is a str", lambda: code.encode(["a", "b"])),
        (TypeError, "holds pointers", lambda: code.encode([np.array([None])] * 2)),
    ]:
        with pytest.raises(error, match=reason):
            call()
    assert np.array_equal([a, b, c, d], create_random_shards(4, 64))


def test_importing_loads_no_compiler():
    script = (
        "import sys, concordia.parity; print({'numba', 'torch', 'cuda.bindings'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"set()\n"
