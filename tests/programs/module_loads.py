"""Imported into a console: the ways to load an image, and a check for hooks."""

import ctypes
from pathlib import Path

from tests.programs.console import buffer, cuda

cuda.start()
_result_address, _keep_alive = buffer(1), []


def has_hooks(handle, is_library=False):
    get_function = "cuLibraryGetKernel" if is_library else "cuModuleGetFunction"
    cuda._functions["has_hooks", False] = cuda.new(get_function, handle, b"has_hooks")
    cuda.launch("has_hooks", _result_address)
    return cuda.read(_result_address, 4)[0] == 1


def load_module(path):
    return cuda.new("cuModuleLoadData", Path(path).read_bytes())


def load_library(image):
    return cuda.new("cuLibraryLoadData", image, None, None, 0, None, None, 0)


def load_wrapped_library(path):
    """Through a fatbin wrapper, as the CUDA runtime does."""
    fatbin = ctypes.create_string_buffer(Path(path).read_bytes())
    wrapper = (ctypes.c_uint64 * 3)(0x1_466243B1, ctypes.addressof(fatbin), 0)
    _keep_alive.extend([fatbin, wrapper])
    return load_library(wrapper)


def link_module(path):
    link, image = ctypes.c_void_p(), ctypes.c_void_p()
    cuda.cuLinkCreate(0, None, None, ctypes.byref(link))
    cuda.cuLinkAddFile(link, 0, path, 0, None, None)
    cuda.cuLinkComplete(link, ctypes.byref(image), None)
    module = cuda.new("cuModuleLoadData", image)
    cuda.cuLinkDestroy(link)
    return module
