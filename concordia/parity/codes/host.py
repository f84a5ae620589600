"""Runs a program in host memory.

One numba kernel interprets every program, so a new loss pattern compiles nothing. Its accumulator
is a whole cell, as an LLVM vector that stays in the processor's widest registers.
"""

# mypy: disable-error-code="no-untyped-call, import-untyped, untyped-decorator"

import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from concordia.parity.codes.field import REDUCTION_POLYNOMIAL
from concordia.parity.codes.programs import CELL, Program, ProgramRange

Numbers = NDArray[np.int64]

_DOUBLE_OPCODE = 0  # replaces a term's address, and means: multiply the sum by 2
_MAX_THREADS = 16  # more add no memory bandwidth
_MIN_BYTES_PER_THREAD = 8 << 20  # less does not amortize starting a thread
_I64 = ir.IntType(64)


def _create_sum_intrinsic(width: int) -> Any:
    """`(terms, end, offset)`: stores in the last term the sum of `width` bytes of the others."""
    vector = ir.VectorType(ir.IntType(8), width)

    def create_splat(value: int) -> Any:
        return ir.Constant(vector, [value] * width)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        terms, end, offset = arguments

        def load_address(term: Any) -> Any:
            return builder.load(builder.inttoptr(term, _I64.as_pointer()))

        def get_pointer(start: Any) -> Any:
            return builder.inttoptr(builder.add(start, offset), vector.as_pointer())

        last = builder.sub(end, _I64(8))
        total = cgutils.alloca_once_value(builder, create_splat(0))
        with cgutils.for_range_slice(builder, terms, last, _I64(8)) as (term, _):
            start, value = load_address(term), builder.load(total)
            with builder.if_else(builder.icmp_unsigned("==", start, _I64(_DOUBLE_OPCODE))) as (
                double,
                add,
            ):
                with double:
                    overflow = builder.and_(
                        builder.ashr(value, create_splat(7)), create_splat(REDUCTION_POLYNOMIAL)
                    )
                    builder.store(builder.xor(builder.add(value, value), overflow), total)
                with add:
                    builder.store(
                        builder.xor(value, builder.load(get_pointer(start), align=1)), total
                    )
        builder.store(builder.load(total), get_pointer(load_address(last)), align=1)
        return context.get_dummy_value()

    signature = types.void(types.int64, types.int64, types.int64)
    return intrinsic(lambda context, terms, end, offset: (signature, generate))


_sum_cell, _sum_byte = _create_sum_intrinsic(CELL), _create_sum_intrinsic(1)


@numba.njit(nogil=True)
def _interpret(bounds: Numbers, stripe_bytes: int, start: int, end: int) -> None:
    """The terms of step i lie between the addresses `bounds[i]` and `bounds[i + 1]`."""
    stripes_end = end - (end - start) % stripe_bytes
    for offset in range(start, stripes_end, stripe_bytes):
        for step in range(len(bounds) - 1):
            _sum_cell(bounds[step], bounds[step + 1], offset)
    for offset in range(stripes_end, end):
        for step in range(len(bounds) - 1):
            _sum_byte(bounds[step], bounds[step + 1], offset)


@functools.cache
def _flatten_program(program: Program) -> tuple[Numbers, Numbers, Numbers]:
    """Returns each term's shard and offset, and each step's first term. Shard -1 is a doubling."""
    terms: list[tuple[int, int]] = []
    bounds = [0]
    for target, planes in program.steps:
        terms += [term for plane in planes for term in [(-1, 0), *plane]][1:]
        terms.append(target)
        bounds.append(len(terms))
    shards, rows = np.array(terms).T
    return shards, rows * CELL, np.array(bounds)


def run(part: ProgramRange, addresses: Sequence[int]) -> None:
    program, end = part.program, part.start + part.size
    shards, offsets, bounds = _flatten_program(program)
    terms = np.array([*addresses, _DOUBLE_OPCODE])[shards] + offsets
    stripe_bytes = program.rows * CELL
    interpret_range = functools.partial(
        _interpret, terms.ctypes.data + terms.itemsize * bounds, stripe_bytes
    )

    thread_count = min(
        part.size * program.shards // _MIN_BYTES_PER_THREAD,
        len(os.sched_getaffinity(0)),
        _MAX_THREADS,
    )
    if thread_count < 2:
        interpret_range(part.start, end)
        return
    starts = range(part.start, end, -(-part.size // (stripe_bytes * thread_count)) * stripe_bytes)
    with ThreadPoolExecutor(thread_count, "concordia-parity") as pool:
        list(pool.map(interpret_range, starts, [*starts[1:], end]))
