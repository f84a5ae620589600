"""Arithmetic on coefficients in GF(256), modulo x^8 + x^4 + x^3 + x^2 + 1."""

from itertools import accumulate

REDUCTION_POLYNOMIAL = 0x1D  # without its x^8 term

_POWERS = list(
    accumulate(
        range(254), lambda a, _: (a << 1 & 0xFF) ^ REDUCTION_POLYNOMIAL * (a >> 7), initial=1
    )
)
_LOGARITHMS = {power: exponent for exponent, power in enumerate(_POWERS)}


def multiply(a: int, b: int) -> int:
    return a and b and _POWERS[(_LOGARITHMS[a] + _LOGARITHMS[b]) % 255]


def invert(a: int) -> int:
    return _POWERS[-_LOGARITHMS[a]]


def eliminate_columns(rows: list[list[int]], columns: list[int]) -> list[list[int]]:
    """Gauss-Jordan, so that row i alone has `columns[i]`, with coefficient 1.

    Rows are never swapped: every square submatrix of a Cauchy matrix is invertible, so no pivot
    is zero.
    """
    for index, column in enumerate(columns):
        scale = invert(rows[index][column])
        pivot = [multiply(scale, value) for value in rows[index]]
        rows = [
            [a ^ multiply(row[column], b) for a, b in zip(row, pivot, strict=True)] for row in rows
        ]
        rows[index] = pivot
    return rows
