"""The handlers' inner loops for host memory, compiled by numba. They run without the GIL.

XXH3 is written as LLVM vectors, which become the widest that the processor has. numba's own
vectoriser leaves the same loop scalar.
"""

# mypy: disable-error-code="no-untyped-call, import-untyped"

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from jit_handlers.layout import PAGE_BYTES, SPAN_PAGES, ffi
from jit_handlers.scans import DATA, FINGERPRINT_BYTES, FINGERPRINTS, SHADOW, SIZE

CLEAN, CHANGED, ZEROED = range(3)
BY_FINGERPRINT, BY_SHADOW, ALWAYS, COMPARE_ONLY = range(4)

_PRIME32 = 0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D
_PRIME64 = (
    0x9E3779B185EBCA87,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x27D4EB2F165667C5,
)
_AVALANCHE = 0x165667919E3779F9
_STRIPES, _BLOCK_STRIPES = PAGE_BYTES // 64, 16
_PAGES_AHEAD = 8
_I64, _I128 = ir.IntType(64), ir.IntType(128)
_STRIPE = ir.VectorType(_I64, 8)


def _compile_kernel(function: Callable[..., Any]) -> Any:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no directory for the cache is writable
        return numba.njit(nogil=True)(function)


def _define_intrinsic(return_type: Any, argument_count: int) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)`, over 64-bit integers, a function that kernels can call."""

    def wrap(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *cgutils.unpack_tuple(builder, values[0]))
            return context.get_dummy_value() if result is None else result

        signature = return_type(types.UniTuple(types.int64, argument_count))
        return intrinsic(lambda context, values: (signature, generate))

    return wrap


def _create_pointer(builder: Any, address: Any, value_type: Any, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, _I64(offset)), value_type.as_pointer())


def _prefetch(builder: Any, page: Any, stripe: int) -> None:
    """Each page prefetches a slice of each of the next `_PAGES_AHEAD` pages.

    A core reads several streams faster than one. Prefetching an invalid address is harmless.
    """
    line, ahead = divmod(stripe, _PAGES_AHEAD)
    slice_offset = (_PAGES_AHEAD - 1 - ahead) * PAGE_BYTES // _PAGES_AHEAD
    pointer = _create_pointer(
        builder, page, ir.IntType(8), (1 + ahead) * PAGE_BYTES + slice_offset + 64 * line
    )
    word = ir.IntType(32)
    value_type = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, value_type, "llvm.prefetch.p0")
    builder.call(function, [pointer, word(0), word(2), word(1)])  # to read, into L2, as data


@_define_intrinsic(types.UniTuple(types.int64, 2), 2)
def _compute_fingerprint(builder: Any, page: Any, keys: Any) -> Any:
    """XXH3-128 of a page at any address, XORed with that of a page of zeros."""

    def load_key(field: str, word: int = 0, value_type: Any = _STRIPE) -> Any:
        return builder.load(
            _create_pointer(
                builder, keys, value_type, ffi.offsetof("struct keys", field) + 8 * word
            ),
            align=8,
        )

    def create_splat(value: int) -> Any:
        return ir.Constant(_STRIPE, [value] * 8)

    neighbours = ir.Constant(ir.VectorType(ir.IntType(32), 8), [lane ^ 1 for lane in range(8)])
    start = [_PRIME32[2], *_PRIME64[:4], _PRIME32[1], _PRIME64[4], _PRIME32[0]]
    total = ir.Constant(_STRIPE, start)
    for first in range(0, _STRIPES, _BLOCK_STRIPES):
        if first:
            mixed = builder.xor(
                builder.xor(total, builder.lshr(total, create_splat(47))), load_key("secret", 16)
            )
            total = builder.mul(mixed, create_splat(_PRIME32[0]))
        data_sum = create_splat(0)
        for stripe in range(first, first + _BLOCK_STRIPES):
            _prefetch(builder, page, stripe)
            data = builder.load(_create_pointer(builder, page, _STRIPE, 64 * stripe), align=1)
            secret = (
                load_key("last_secret")
                if stripe == _STRIPES - 1
                else load_key("secret", stripe - first)
            )
            keyed = builder.xor(data, secret)
            total = builder.add(
                total,
                builder.mul(
                    builder.and_(keyed, create_splat(2**32 - 1)),
                    builder.lshr(keyed, create_splat(32)),
                ),
            )
            data_sum = builder.add(data_sum, data)
        total = builder.add(total, builder.shuffle_vector(data_sum, data_sum, neighbours))

    def merge(field: str, start: int, word: int) -> Any:
        keyed, value = builder.xor(total, load_key(field)), _I64(start % 2**64)
        wide = [
            builder.zext(builder.extract_element(keyed, _I64(lane)), _I128) for lane in range(8)
        ]
        for left, right in zip(wide[::2], wide[1::2], strict=True):
            product = builder.mul(left, right)
            value = builder.add(
                value, builder.trunc(builder.xor(product, builder.lshr(product, _I128(64))), _I64)
            )
        value = builder.mul(builder.xor(value, builder.lshr(value, _I64(37))), _I64(_AVALANCHE))
        return builder.xor(
            builder.xor(value, builder.lshr(value, _I64(32))), load_key("zero", word, _I64)
        )

    low = merge("merge_low", PAGE_BYTES * _PRIME64[0], 0)
    return cgutils.pack_array(builder, [low, merge("merge_high", ~(PAGE_BYTES * _PRIME64[1]), 1)])


@_define_intrinsic(types.UniTuple(types.int64, 2), 1)
def _load_fingerprint(builder: Any, address: Any) -> Any:
    return builder.load(_create_pointer(builder, address, ir.ArrayType(_I64, 2)))


@_define_intrinsic(types.void, 3)
def _store_fingerprint(builder: Any, address: Any, low: Any, high: Any) -> None:
    builder.store(
        cgutils.pack_array(builder, [low, high]),
        _create_pointer(builder, address, ir.ArrayType(_I64, 2)),
    )


@_define_intrinsic(types.void, 3)
def _copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    byte = ir.IntType(8)
    cgutils.raw_memcpy(
        builder,
        _create_pointer(builder, target, byte),
        _create_pointer(builder, source, byte),
        size,
        1,
    )


@_define_intrinsic(types.int32, 3)
def _memcmp(builder: Any, left: Any, right: Any, size: Any) -> Any:
    value_type = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t, cgutils.voidptr_t, _I64])
    memcmp = cgutils.get_or_insert_function(builder.module, value_type, "memcmp")
    return builder.call(
        memcmp,
        [
            _create_pointer(builder, left, ir.IntType(8)),
            _create_pointer(builder, right, ir.IntType(8)),
            size,
        ],
    )


@_compile_kernel
def _locate_page(spans: Any, number: int) -> tuple[int, int, int, int]:
    """Returns a page's data address, fingerprint address, size and shadow address.

    The size is not positive past the end of a short span.
    """
    span, page = divmod(number, SPAN_PAGES)
    offset = page * PAGE_BYTES
    return (
        spans[span, DATA] + offset,
        spans[span, FINGERPRINTS] + page * FINGERPRINT_BYTES,
        min(PAGE_BYTES, spans[span, SIZE] - offset),
        spans[span, SHADOW] + offset,
    )


@_compile_kernel
def _copy_padded(row: Any, data: int, size: int) -> int:
    address = numba.int64(row.ctypes.data)
    _copy((address, data, size))
    row[size:] = 0
    return address  # type: ignore[no-any-return]


@_compile_kernel
def classify_pages(numbers: Any, page_states: Any, spans: Any, keys: int, mode: int) -> None:
    """Sets `page_states`. It updates the fingerprint only of a page that became all zeros."""
    scratch = np.empty(PAGE_BYTES, np.uint8)
    for index, number in enumerate(numbers):
        data, fingerprint_address, size, shadow = _locate_page(spans, number)
        if size <= 0:
            continue
        if mode == BY_SHADOW:
            if not _memcmp((shadow, data, size)):
                continue
            _copy((shadow, data, size))
        if mode in (BY_SHADOW, ALWAYS):
            page_states[index] = CHANGED
            continue
        fingerprint = _compute_fingerprint(
            (data if size == PAGE_BYTES else _copy_padded(scratch, data, size), keys)
        )
        if fingerprint != _load_fingerprint((fingerprint_address,)):
            is_zero_page = mode == BY_FINGERPRINT and fingerprint == (0, 0)
            page_states[index] = ZEROED if is_zero_page else CHANGED
            if is_zero_page:
                _store_fingerprint((fingerprint_address, 0, 0))
    scratch[0] = 0  # keeps `scratch` alive, since numba frees an array after its last use


@_compile_kernel
def stage_pages(numbers: Any, rows: Any, fingerprints: Any, spans: Any, keys: int) -> None:
    """Copies pages to `rows` and hashes the copies, so a fingerprint always matches the log."""
    for index, number in enumerate(numbers):
        data, fingerprint_address, size, _ = _locate_page(spans, number)
        low, high = _compute_fingerprint((_copy_padded(rows[index], data, size), keys))
        _store_fingerprint((fingerprint_address, low, high))
        fingerprints[index, 0], fingerprints[index, 1] = low, high


@_compile_kernel
def restore_pages(numbers: Any, sources: Any, mismatches: Any, spans: Any, keys: int) -> None:
    """Copies each page from its source, and flags sources that do not match the fingerprint."""
    for index, number in enumerate(numbers):
        data, fingerprint_address, size, _ = _locate_page(spans, number)
        _copy((data, sources[index], size))
        mismatches[index] = _compute_fingerprint((sources[index], keys)) != _load_fingerprint(
            (fingerprint_address,)
        )
