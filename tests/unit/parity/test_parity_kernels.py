"""The GPU's kernels without a GPU: NVRTC compiles them, and their source runs on the host."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from concordia.parity import Code
from concordia.parity.codes import gpu, host, programs
from concordia.parity.operators import Operator
from concordia.parity.store import fingerprint
from jit_handlers.compiler import compile_operator, compile_source
from sass_patch.cubin import Cubin
from sass_patch.kernels import read_kernels
from tests.support.shards import create_random_shards, erase_shards, list_loss_patterns

SIZE = 21 * programs.CELL + 37
EXHAUSTIVE_CODES = [Code(8, 2), Code(4, 1, "xor"), Code(4, 2, "rdp")]
LOSSES = {code: list_loss_patterns(code) for code in EXHAUSTIVE_CODES} | {
    Code(8, 2, "rdp"): [(1, 6), (3, 8)],  # from here on, some vectors are narrower than 16 bytes
    Code(8, 4): [(0, 2, 5, 7), (1, 4, 8, 10)],
    Code(8, 7): [range(7)],
}


def list_programs(code):
    encoding = range(code.data, code.data + code.parity)
    loss_patterns = [encoding, *(lost for lost in LOSSES[code] if lost and lost[0] < code.data)]
    plans = (
        programs.plan_parts(code.scheme, code.data, code.parity, tuple(n), SIZE)
        for n in loss_patterns
    )
    return list(dict.fromkeys(part.program for plan_parts in plans for part in plan_parts))


def build_for_host(source, directory):
    (directory / "all.cpp").write_text(source)
    harness = Path(__file__).with_name("parity_harness.hpp")
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-include", harness, "all.cpp", "-oall.so"]
    subprocess.run(command, cwd=directory, check=True)
    return ctypes.CDLL(directory / "all.so")


@pytest.fixture(scope="module")
def launchers(tmp_path_factory):
    all_programs = list(
        dict.fromkeys(program for code in LOSSES for program in list_programs(code))
    )
    source = "".join(
        f"#define combine combine{n}\nnamespace program{n} {{\n{gpu.generate_source(program)}"
        f"LAUNCHER(launch{n}, combine)\n}}\n#undef combine\n"
        for n, program in enumerate(all_programs)
    )
    library = build_for_host(source, tmp_path_factory.mktemp("parity"))
    return {program: library[f"launch{n}"] for n, program in enumerate(all_programs)}


@pytest.fixture
def use_kernels(launchers, monkeypatch):
    """Returns a function that routes host shards through `gpu.run` to the compiled harness."""
    vector_counts = []

    def launch(kernel, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, arguments, _extra):
        kernel(blocks, threads, ctypes.c_void_p(arguments))
        vectors = ctypes.POINTER(ctypes.c_uint64 * 1)
        vector_counts.append((vectors * 2).from_address(arguments)[1].contents[0])
        return (0,)

    def enable_kernels():
        driver = SimpleNamespace(
            cuLaunchKernel=launch, cuCtxPushCurrent=lambda _: (0,), cuCtxPopCurrent=lambda: (0,)
        )
        monkeypatch.setattr(gpu, "cu", driver)
        monkeypatch.setattr(gpu, "_retain_context", lambda device: None)
        monkeypatch.setattr(gpu, "_load_program", lambda program, device: launchers[program])
        monkeypatch.setattr(host, "run", lambda part, addresses: gpu.run(part, addresses, 0, 0))
        return vector_counts

    return enable_kernels


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("code", LOSSES, ids=str)
def test_kernels_agree_with_the_host(code, shift, use_kernels):
    data = [shard.copy() for shard in create_random_shards(code.data, SIZE)]
    parity = code.encode(data)
    vectors = use_kernels()

    def check_outputs(method, shards, count, expected):
        guarded = np.full((count, SIZE + 43), 0xAA, np.uint8)  # each row is aligned to 16
        interior = slice(16 + shift, 16 + shift + SIZE)
        assert np.array_equal(method(shards, list(guarded[:, interior])), expected)
        guarded[:, interior] = 0xAA
        assert (guarded == 0xAA).all()

    check_outputs(code.encode, data, code.parity, parity)
    for lost in LOSSES[code]:
        count = sum(index < code.data for index in lost)
        check_outputs(code.reconstruct, erase_shards(data + parity, lost), count, data)
    assert {count > 0 for count in vectors} == {shift == 0}


@pytest.mark.parametrize("code", LOSSES, ids=str)
def test_nvrtc_compiles_every_kernel_without_spilling(code, tmp_path):
    path = tmp_path / "parity.cu"
    for program in list_programs(code):
        path.write_text(gpu.generate_source(program))
        (kernel,) = read_kernels(Cubin(compile_source(path, 90)))
        assert (kernel.name, kernel.stack_bytes) == ("combine", 0)
        if code == Code(8, 2):
            # Half of an SM's threads, each with eight loads in flight.
            assert kernel.registers <= 64


@pytest.mark.parametrize(
    ("code", "lost"),
    [
        (Code(8, 2), None),
        (Code(8, 2), (6, 2)),
        (Code(4, 1, "xor"), (1,)),
        (Code(4, 2, "rdp"), None),
        (Code(4, 2, "rdp"), (0, 3)),
        (Code(4, 2, "rdp"), (1, 4)),
    ],
    ids=str,
)
def test_operators_fit_the_worker_and_agree_with_the_host(code, lost, tmp_path):
    operator = Operator(code, "work", lost)
    assert compile_operator(operator.source, operator.name, 90)
    work = build_for_host(operator.source, tmp_path).work
    output_indices = range(code.data, code.data + code.parity)
    if lost:
        output_indices = [index for index in lost if index < code.data]
    for size, start in (SIZE, 16), (SIZE, 17), (5, 16), (8 * programs.CELL, 16):
        guarded = np.full((code.data + code.parity, SIZE + 43), 0xAA, np.uint8)
        shards = guarded[:, start : start + size]
        shards[: code.data] = create_random_shards(code.data, size)
        code.encode(shards[: code.data], shards[code.data :])
        expected = guarded.copy()
        shards[list(output_indices)] = 0
        task = np.array(operator.task(shards), np.uint64)
        work(ctypes.c_uint64(task.ctypes.data))
        assert np.array_equal(guarded, expected)


def test_operator_rejects_invalid_input():
    for lost in [], [0, 1, 2], [-1], [0, 6], [4]:
        with pytest.raises(ValueError, match="lost"):
            Operator(Code(4, 2), "work", lost)
    operator, row = Operator(Code(1, 1), "work"), np.zeros(8, np.uint8)
    for shards in [row], [row, row], [row, row[:4].copy()], [row, bytes(8)]:
        with pytest.raises(ValueError, match="shards"):
            operator.task(shards)


def test_nvrtc_compiles_the_fingerprint_without_spilling():
    (kernel,) = read_kernels(
        Cubin(compile_source(Path(fingerprint.__file__).with_suffix(".cu"), 90))
    )
    assert (kernel.name, kernel.stack_bytes) == ("hash_rows", 0)
