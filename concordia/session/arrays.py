"""The arrays that can be regions. Only libraries other than NumPy and torch go through DLPack.

DLPack lacks some of those two libraries' dtypes. It is read through ctypes because `cuda.core`
rejects its float8 types, and needs another package for bfloat16.
"""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jit_handlers.arrays import Array, describe_array, is_tensor

_HOST_DEVICES = {1, 3}  # DLPack's CPU and pinned memory
_CUDA_DEVICES = {2, 13}  # and its CUDA and managed memory
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def describe_region_array(source: Any) -> Array:
    """Raises TypeError or ValueError, with the reason, if `source` cannot be a region."""
    if isinstance(source, np.ma.MaskedArray):
        raise TypeError("its mask would be lost: register its data and its mask separately")
    if is_tensor(source) and (source.is_conj() or source.is_neg()):
        raise ValueError("it is a lazily conjugated or negated view")
    if is_tensor(source) or isinstance(source, np.ndarray):
        array = describe_array(source, "it")
    elif hasattr(source, "__dlpack__"):
        array = _describe_dlpack(source)
    else:
        raise TypeError(f"a {type(source).__name__} is not an array: it has no __dlpack__")
    if not array.is_writable:
        raise ValueError("it is read-only, so it could not be restored")
    if not array.is_contiguous:
        raise ValueError("it is not contiguous in C order: register the array that it is a view of")
    return array


def get_stream_handle(stream: Any) -> int:
    """Accepts a torch stream, a CuPy stream or a handle."""
    return int(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


def _describe_dlpack(source: Any) -> Array:
    try:
        capsule = source.__dlpack__()
    except BufferError as error:
        raise ValueError(f"it cannot be shared through DLPack: {error}") from None
    tensor = DLTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    if tensor.device_type not in _HOST_DEVICES | _CUDA_DEVICES:
        raise ValueError(f"it is on DLPack device type {tensor.device_type}, not a CPU or CUDA GPU")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    family = _FAMILIES.get(tensor.code, f"dlpack{tensor.code}_")
    dtype = _NAMED_TYPES.get(tensor.code, f"{family}{tensor.bits}")
    return Array(
        source=source,
        owner=capsule,
        address=tensor.data + tensor.byte_offset,
        size=-(-math.prod(shape) * tensor.bits * tensor.lanes // 8),
        dtype=dtype if tensor.lanes == 1 else f"{dtype}x{tensor.lanes}",
        shape=shape,
        gpu=tensor.device_id if tensor.device_type in _CUDA_DEVICES else None,
        is_contiguous=not tensor.strides or _is_c_order(shape, tensor.strides[: tensor.ndim]),
    )


def _is_c_order(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return 0 in shape or all(
        length == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (length, stride) in enumerate(zip(shape, strides, strict=True))
    )
