"""Describes and allocates shards: bytes-like objects, NumPy arrays and torch tensors."""

import ctypes
import sys
from typing import Any

import numpy as np

from jit_handlers.arrays import Array, describe_array, is_tensor

# With a null source, it returns a new, uninitialized bytes object that the caller may fill.
_allocate_bytes = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def describe_input(value: Any, name: str) -> Array:
    """Describes `value`, or a contiguous copy of it."""
    shard = _describe_shard(value, name)
    if shard.is_contiguous:
        return shard
    if is_tensor(value):
        return describe_array(value.resolve_conj().resolve_neg().contiguous(), name)
    return describe_array(np.asarray(shard.owner, order="C"), name)._replace(source=value)


def describe_output(value: Any, name: str) -> Array:
    shard = _describe_shard(value, name)
    if not (shard.is_contiguous and shard.is_writable):
        raise ValueError(f"{name} must be contiguous and writable")
    return shard


def allocate_like(template: Array, keep_type: bool) -> Array:
    """Allocates a shard of the same kind, size and device. It is flat uint8 unless `keep_type`."""
    source, shape = template.source, template.shape if keep_type else (template.size,)
    if is_tensor(source):
        dtype = source.dtype if keep_type else sys.modules["torch"].uint8
        value = source.new_empty(shape, dtype=dtype)
    elif isinstance(source, np.ndarray):
        value = np.empty(shape, source.dtype if keep_type else np.uint8)
    else:
        value = _allocate_bytes(None, template.size)
    return _describe_shard(value, "a result")


def have_same_type(shards: list[Array]) -> bool:
    """Returns whether there are shards, and all are of one kind, dtype and shape."""
    return len({(isinstance(s.source, np.ndarray), s.dtype, s.shape) for s in shards}) == 1


def _describe_shard(value: Any, name: str) -> Array:
    if is_tensor(value) or isinstance(value, np.ndarray):
        return describe_array(value, name)
    try:
        view = np.asarray(memoryview(value))
    except TypeError:
        kind = type(value).__name__
        raise TypeError(f"{name} is a {kind}, not bytes, a NumPy array or a torch tensor") from None
    return describe_array(view, name)._replace(source=value)
