"""The functions that the shim exports for adapters (interpose/shim/api/step_retry.c)."""

import ctypes
import os
from collections.abc import Sequence
from itertools import chain
from typing import Any

from .errors import UnsupportedError

FAULT_PENDING, BASELINE_STALE, PROTECTION_ENDED, LOG_FULL = 1, 2, 4, 8

_library = ctypes.CDLL(None)
# For the calls of every step. Releasing the GIL would let another thread keep it for 5 ms.
quick_library = ctypes.PyDLL(None)


def is_loaded() -> bool:
    return hasattr(_library, "concordia_enable_step_retry")


def enable_step_retry() -> None:
    _library.concordia_enable_step_retry()


def disable_step_retry(reason: str) -> None:
    _library.concordia_disable_step_retry(reason.encode())


def open_gap(reason: str) -> None:
    _library.concordia_open_gap(reason.encode())


def get_step_status() -> int:
    return int(quick_library.concordia_get_step_status())


def is_standby_pending() -> bool:
    """Whether a fault would now wait for a rebuild. False if there will be no standby."""
    function = quick_library.concordia_is_standby_pending
    function.restype = ctypes.c_bool
    return bool(function())


def acknowledge_faults() -> int:
    """Returns the number of recoveries so far."""
    function = _library.concordia_acknowledge_faults
    function.restype = ctypes.c_uint64
    return int(function())


def report_retry(duration_ns: int, request_count: int, damaged_block_count: int) -> None:
    values = duration_ns, request_count, damaged_block_count
    _library.concordia_report_retry(*map(ctypes.c_uint64, values))


def refuse_retry(reason: str) -> None:
    _library.concordia_refuse_retry(reason.encode())


def start_repair(description: str) -> None:
    """Recovers as from a fault. `description` names the memory that is corrupted."""
    _library.concordia_start_repair(f"silent corruption in {description}".encode())


def get_allocated_bytes() -> int:
    function = quick_library.concordia_get_allocated_bytes
    function.restype = ctypes.c_uint64
    return int(function())


def compile_kv_handler(macros_json: str) -> bytes:
    error = ctypes.create_string_buffer(256)
    fd = _library.concordia_compile_kv_handler(macros_json.encode(), error)
    if fd < 0:
        reason = error.value.decode(errors="replace")
        raise UnsupportedError(f"the KV handler cannot be compiled: {reason}")
    try:
        return os.pread(fd, os.fstat(fd).st_size, 0)
    finally:
        os.close(fd)


def save_baseline(excluded_ranges: Sequence[tuple[int, int]]) -> bool:
    """Each range is an address and a size. Returns whether the baseline was committed."""
    ranges = (ctypes.c_uint64 * (2 * len(excluded_ranges)))(*chain(*excluded_ranges))
    function = _library.concordia_save_baseline
    function.restype = ctypes.c_bool
    return bool(function(ranges, ctypes.c_size_t(len(excluded_ranges))))


def _check_driver_result(result: Any, function: Any, _arguments: object) -> Any:
    if result:
        raise RuntimeError(f"{function.__name__} failed with CUDA error {result}")


def get_driver_function(name: str) -> Any:
    """The shim's wrapper of a driver function. It raises RuntimeError on failure."""
    # Not the global scope: the shim hides its exports there unless the driver is in it too.
    function = ctypes.PyDLL("libcuda.so.1")[name]
    function.errcheck = _check_driver_result
    return function
