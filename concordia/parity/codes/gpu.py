"""Runs a program on a GPU, as one kernel that NVRTC compiles for that program alone."""

import ctypes
import functools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from concordia.parity.codes.field import REDUCTION_POLYNOMIAL
from concordia.parity.codes.programs import CELL, Cell, Program, ProgramRange
from concordia.scratch import get_scratch_root
from jit_handlers.compiler import load_module
from jit_handlers.device import check, cu, get_architecture

_BLOCK_THREADS = 256
_MAX_SUM_REGISTERS = 76  # of the 128 that the compiler allows a thread
_HEADER_PATH = Path(__file__).with_name("combine.cuh")


@functools.cache
def _count_lanes(program: Program) -> int:
    """Returns a thread's 32-bit words per cell: four, or fewer if its sums would spill."""
    sum_count = sum(bool(plane) for step in program.steps for plane in step.planes)
    return next((lanes for lanes in (4, 2) if lanes * sum_count <= _MAX_SUM_REGISTERS), 1)


def generate_source(program: Program, entry: str = "kernel") -> str:
    """`entry` selects the entry point: "kernel" or "operator"."""
    constants = {
        "SHARDS": program.shards,
        "ROWS": program.rows,
        "CELL": CELL,
        "LANES": _count_lanes(program),
        "REDUCTION_POLYNOMIAL": REDUCTION_POLYNOMIAL,
    }
    return "\n".join(
        [
            *(f"constexpr unsigned {name} = {value};" for name, value in constants.items()),
            _HEADER_PATH.read_text(),
            "template <class Word>",
            "__device__ __forceinline__ void program(const Cells<Word> cell) {",
            *(f"  {statement}" for statement in _generate_statements(program)),
            "}",
            _HEADER_PATH.with_name(f"as_{entry}.cuh").read_text(),
        ]
    )


def _generate_statements(program: Program) -> Iterator[str]:
    """Adds each cell to all its sums as soon as it is loaded or computed, to free its registers."""
    sums: dict[Cell, list[str]] = defaultdict(list)
    for index, step in enumerate(program.steps):
        for bit, plane in enumerate(step.planes):
            yield f"Word sum{index}_{bit}{{}};"
            for cell in plane:
                sums[cell].append(f"sum{index}_{bit}")

    def format_additions(cell: Cell) -> str:
        return "".join(f" {name} ^= word;" for name in sums[cell])

    yield "Word word;"
    for cell in sorted(sums.keys() - {step.target for step in program.steps}):
        yield f"word = cell({cell.shard}, {cell.row});{format_additions(cell)}"
    for index, (target, planes) in enumerate(program.steps):
        yield f"word = sum{index}_0;"
        for bit in range(1, len(planes)):
            yield f"word = word.multiply_by_two(); word ^= sum{index}_{bit};"
        yield f"cell({target.shard}, {target.row}) = word;{format_additions(target)}"


def _compute_arguments(part: ProgramRange, addresses: Sequence[int]) -> tuple[list[int], int, int]:
    """Returns the arguments of the `combine` kernel."""
    start_addresses = [address + part.start for address in addresses]
    column_count = part.size // part.program.rows
    vector_bytes = 4 * _count_lanes(part.program)
    vector_count = (
        0
        if any(start % vector_bytes for start in start_addresses)
        else column_count // vector_bytes
    )
    return start_addresses, vector_count, column_count - vector_count * (vector_bytes - 1)


def run(part: ProgramRange, addresses: Sequence[int], gpu: int, stream: int) -> None:
    """Only queues a kernel, with its pointers as arguments, so a stream capture can record it."""
    start_addresses, vector_count, thread_count = _compute_arguments(part, addresses)
    launch_kernel(
        _load_program(part.program, gpu),
        gpu,
        stream,
        thread_count,
        [start_addresses, [vector_count], [thread_count]],
    )


def launch_kernel(
    kernel: Any, gpu: int, stream: int, thread_count: int, parameters: Sequence[Sequence[int]]
) -> None:
    """Each item of `parameters` is one kernel parameter, as 64-bit words."""
    values = [(ctypes.c_uint64 * len(words))(*words) for words in parameters]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    shape = -(-thread_count // _BLOCK_THREADS), 1, 1, _BLOCK_THREADS, 1, 1
    with _use_context(gpu):
        check(cu.cuLaunchKernel(kernel, *shape, 0, stream, ctypes.addressof(pointers), 0))


@functools.cache  # never unloaded: a graph may hold the kernel
def load_kernel(source: str, name: str, gpu: int) -> Any:
    architecture = get_architecture(check(cu.cuDeviceGet(gpu)))
    with tempfile.TemporaryDirectory(dir=get_scratch_root()) as directory, _use_context(gpu):
        path = Path(directory, "parity.cu")
        path.write_text(source)
        return check(cu.cuModuleGetFunction(load_module(path, architecture), name.encode()))


@functools.cache
def _load_program(program: Program, gpu: int) -> Any:
    return load_kernel(generate_source(program), "combine", gpu)


@contextmanager
def _use_context(gpu: int) -> Iterator[None]:
    check(cu.cuCtxPushCurrent(_retain_context(gpu)))
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@functools.cache
def _retain_context(gpu: int) -> Any:
    return check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(gpu))))
