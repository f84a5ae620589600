"""Imported into a console: what programs do on GPUs that they do not compute on."""

import ctypes

from tests.programs.console import cuda

contexts = {}


def select_device(device):
    """Like cudaSetDevice."""
    cuda.cuInit(0)
    if device not in contexts:
        contexts[device] = cuda.new("cuDevicePrimaryCtxRetain", device)
    cuda.cuCtxSetCurrent(contexts[device])


def query_device(device):
    """Selects `device` and queries it, as llama.cpp does. Returns the driver's view of it."""
    select_device(device)
    cuda.new("cuMemGetInfo", ctypes.create_string_buffer(8))
    cuda.cuStreamSynchronize(2)  # the per-thread stream
    return describe_current_context()


def describe_current_context():
    device = cuda.new("cuCtxGetDevice")
    return device, cuda.new("cuCtxGetCurrent") == contexts.get(device)


def get_context_state(device):
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    cuda.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
    return flags.value, is_active.value
