"""The codes, as programs that both the host and the GPU run.

Shards are numbered with the data first. A program divides each shard into stripes of `rows` cells,
and runs its steps on every stripe. A step computes one cell of a missing shard as a linear
combination of other cells over GF(256), including cells that earlier steps computed.

A combination is evaluated by Horner's rule over the bits of its coefficients: add the cells whose
coefficient has the top bit, multiply by 2, add those with the next bit, and so on. That takes at
most seven multiplications for any number of cells, and no lookup table.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from concordia.parity.codes import field

Scheme = Literal["xor", "rdp", "rs"]

CELL = 256  # bytes


class Cell(NamedTuple):
    shard: int
    row: int = 0


class Step(NamedTuple):
    target: Cell
    planes: tuple[tuple[Cell, ...], ...]  # the cells whose coefficient has each bit, from the top


@dataclass(frozen=True, eq=False)  # each is created once, so caches can key on identity
class Program:
    shards: int
    rows: int
    steps: tuple[Step, ...]


class ProgramRange(NamedTuple):
    """A range of bytes in every shard. It is whole stripes, unless the program has one row."""

    program: Program
    start: int
    size: int


def list_programs(
    scheme: Scheme, data: int, parity: int, missing: tuple[int, ...]
) -> list[Program]:
    """Returns the programs for the parity if only parity is `missing`, else for the missing data.

    Each program processes as many whole stripes as fit in the bytes that earlier ones left.
    """
    reed_solomon = _create_reed_solomon(data, parity, missing)
    # One lost data shard, where the first parity survives, is the same XOR in every scheme.
    if scheme == "rdp" and len(missing) == 2 and not missing[0] < data < missing[1]:
        # RDP cannot code part of a stripe without making its parity longer than the data.
        return [_create_row_diagonal(data, missing), reed_solomon]
    return [reed_solomon]


def plan_parts(
    scheme: Scheme, data: int, parity: int, missing: tuple[int, ...], size: int
) -> list[ProgramRange]:
    parts, start = [], 0
    for program in list_programs(scheme, data, parity, missing):
        stop = size if program.rows == 1 else size - size % (program.rows * CELL)
        parts.append(ProgramRange(program, start, stop - start))
        start = stop
    return [part for part in parts if part.size]


def _create_step(target: Cell, terms: dict[Cell, int]) -> Step:
    bits = reversed(range(max(terms.values()).bit_length()))
    return Step(target, tuple(tuple(c for c in terms if terms[c] >> bit & 1) for bit in bits))


def _compute_coefficients(data: int, parity: int) -> list[list[int]]:
    """A row of ones above the Cauchy matrix 1 / (x[j] + y[i]), which keeps every square submatrix
    invertible. With x[0] = 0 and y[i] = 1 / (i + 1), the next row is 1, 2, 3...: few doublings.
    """
    ys = [field.invert(index + 1) for index in range(data)]
    xs = [x for x in range(256) if x not in ys][: parity - 1]
    return [[1] * data, *([field.invert(x ^ y) for y in ys] for x in xs)]


@functools.cache
def _create_reed_solomon(data: int, parity: int, missing: tuple[int, ...]) -> Program:
    # Each equation holds a parity shard and the data, and sums to zero.
    equations = [
        row + [int(other == index) for other in range(parity)]
        for index, row in enumerate(_compute_coefficients(data, parity))
    ]
    targets = [shard for shard in missing if shard < data]
    if targets:
        surviving_equations = [
            row for shard, row in enumerate(equations, data) if shard not in missing
        ]
        equations = field.eliminate_columns(surviving_equations[: len(targets)], targets)
        if data not in missing:
            equations[-1] = surviving_equations[0]  # with the others known, the last is a plain XOR
    steps = (
        _create_step(Cell(target), {Cell(s): value for s, value in enumerate(row) if s != target})
        for target, row in zip(targets or missing, equations, strict=True)
    )
    return Program(data + parity, 1, tuple(steps))


@functools.cache
def _create_row_diagonal(data: int, missing: tuple[int, ...]) -> Program:
    """RDP over the smallest prime p above `data`: p - 1 rows, with the row parity as column p - 1.

    Columns past the data are zero. Diagonal d holds the cells whose row and column sum to d,
    modulo p, and the last diagonal is not stored.
    """
    p = next(n for n in itertools.count(data + 1) if all(n % k for k in range(2, n)))
    rows = [{Cell(shard, row) for shard in range(data + 1)} for row in range(p - 1)]
    diagonals = [{Cell(data + 1, row)} for row in range(p - 1)] + [set()]
    for cell in itertools.chain(*rows):
        diagonals[(cell.row + (p - 1 if cell.shard == data else cell.shard)) % p].add(cell)
    equations = rows + diagonals[:-1]
    if missing[0] < data == missing[1]:  # the row parity is not requested: substitute its row
        equations = [
            diagonal ^ rows[row + 1] if row + 1 < len(rows) else diagonal
            for row, diagonal in enumerate(diagonals[:-1])
        ]
        missing = missing[:1]

    unknown = {Cell(shard, row) for shard in missing for row in range(p - 1)}
    steps = []
    while unknown:
        equation = next(cells for cells in equations if len(cells & unknown) == 1)
        (target,) = equation & unknown
        unknown.remove(target)
        steps.append(_create_step(target, dict.fromkeys(sorted(equation - {target}), 1)))
    return Program(data + 2, p - 1, tuple(steps))
