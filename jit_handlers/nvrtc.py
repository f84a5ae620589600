"""Loads the NVRTC that suits the installed cuda-bindings, and checks it against the driver."""

import ctypes
import functools
from importlib.metadata import distributions

from cuda import bindings
from cuda.bindings import nvrtc

from jit_handlers.device import DriverError, check, cu

__all__ = ["get_nvrtc_version", "nvrtc", "require_compatible_driver"]


@functools.cache
def get_nvrtc_version() -> tuple[int, int]:
    """Call it before any other function of `nvrtc`.

    cuda-bindings takes a library that is already loaded, else the newest. With the cu12 extra both
    major versions are installed, and a CUDA 12 driver cannot load the output of NVRTC 13.
    """
    if bindings.__version__.startswith("12."):
        for wheel in distributions(name="nvidia-cuda-nvrtc-cu12"):
            ctypes.CDLL(str(wheel.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
            break
    major, minor = check(nvrtc.nvrtcVersion())
    return major, minor


def require_compatible_driver() -> None:
    driver_major, nvrtc_major = check(cu.cuDriverGetVersion()) // 1000, get_nvrtc_version()[0]
    if driver_major < nvrtc_major:
        raise DriverError(
            f"a CUDA {driver_major} driver cannot load code from NVRTC {nvrtc_major}: "
            "install Concordia with its cu12 extra, or update the driver"
        )
