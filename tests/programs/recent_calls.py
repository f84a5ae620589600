"""Imported into a console: helpers for the calls of CUDA 12.9 to 13.5."""

import ctypes
from struct import pack

from tests.programs.console import cuda
from tests.programs.script import generate_random_bytes

SIZE, FABRIC = 4096, 8
log_callback = ctypes.CFUNCTYPE(None)(lambda: None)
_keep_alive = []


def allocate_host(kind, seed=0):
    if kind == "pinned":
        address = cuda.new("cuMemHostAlloc", SIZE, 0)
    else:
        _keep_alive.append(ctypes.create_string_buffer(SIZE))
        address = ctypes.addressof(_keep_alive[-1])
    ctypes.memmove(address, generate_random_bytes(seed, SIZE), SIZE)
    return address


def copy_async(stream, destination, source, access_order=1):
    cuda.cuMemcpyWithAttributesAsync(destination, source, SIZE, pack("i20x", access_order), stream)


def create_fabric_memory():
    return cuda.new("cuMemCreate", 2 << 20, pack("4i16x", 1, FABRIC, 1, 0), 0)


def register_log_callback():
    handle = ctypes.c_uint64()
    cuda.cuLogsRegisterCallback(log_callback, None, ctypes.byref(handle))
    return handle.value
