"""Compiles and launches the kernels that exercise the PTX and SASS hooks."""

import ctypes
import time
from typing import Any

import numpy as np
from cuda.bindings import nvrtc
from numpy.typing import NDArray

from jit_handlers.device import check, cu, get_architecture, get_attribute

THREAD_COUNT = 256  # of a block


def _compile(source: str, target: str, output_kind: str) -> bytes:
    program = check(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    check(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch={target}".encode()]))
    output = bytearray(check(getattr(nvrtc, f"nvrtcGet{output_kind}Size")(program)))
    check(getattr(nvrtc, f"nvrtcGet{output_kind}")(program, output))
    return bytes(output)


def compile_cubin(source: str, architecture: int) -> bytes:
    return _compile(source, f"sm_{architecture}", "CUBIN")


def compile_ptx(source: str, architecture: int) -> str:
    return _compile(source, f"compute_{architecture}", "PTX").rstrip(b"\0").decode()


class Gpu:
    """Kernels run on `stream`. Copies and writes use `side_stream`, so they work beside them."""

    def __init__(self) -> None:
        check(cu.cuInit(0))
        device = check(cu.cuDeviceGet(0))
        check(cu.cuCtxSetCurrent(check(cu.cuDevicePrimaryCtxRetain(device))))
        self.architecture = get_architecture(device)
        self.sm_count = get_attribute(device, "MULTIPROCESSOR_COUNT")
        self.stream, self.side_stream = (check(cu.cuStreamCreate(1)) for _ in "12")  # non-blocking
        self.control_address = self.allocate(4)

    def load(self, image: str | bytes, name: str) -> Any:
        module = check(cu.cuModuleLoadData(image.encode() if isinstance(image, str) else image))
        return check(cu.cuModuleGetFunction(module, name.encode()))

    def allocate(self, size: int) -> int:
        """The memory is zeroed."""
        address = int(check(cu.cuMemAlloc(size)))
        check(cu.cuMemsetD8(address, 0, size))
        check(cu.cuCtxSynchronize())
        return address

    def upload(self, data: bytes) -> int:
        address = int(check(cu.cuMemAlloc(len(data))))
        check(cu.cuMemcpyHtoDAsync(address, data, len(data), self.side_stream))
        check(cu.cuStreamSynchronize(self.side_stream))
        return address

    def download(self, address: int, size: int) -> bytes:
        """Does not wait for kernels."""
        data = np.empty(size, np.uint8)
        check(cu.cuMemcpyDtoHAsync(data.ctypes.data, address, size, self.side_stream))
        check(cu.cuStreamSynchronize(self.side_stream))
        return data.tobytes()

    def read_results(self, address: int, count: int, dtype: type = np.uint32) -> NDArray[Any]:
        """Waits for all kernels."""
        values: NDArray[Any] = np.empty(count, dtype)
        check(cu.cuCtxSynchronize())
        check(cu.cuMemcpyDtoH(values.ctypes.data, address, values.nbytes))
        return values

    def write_word(self, address: int, value: int) -> None:
        check(cu.cuStreamWriteValue32(self.side_stream, address, int(value), 0))
        check(cu.cuStreamSynchronize(self.side_stream))

    def launch(
        self,
        kernel: Any,
        block_count: int,
        *arguments: int,
        thread_count: int = THREAD_COUNT,
        shared_bytes: int = 0,
        stream: Any = None,
    ) -> None:
        shape = block_count, 1, 1, thread_count, 1, 1, shared_bytes
        typed_arguments = arguments, (ctypes.c_ulonglong,) * len(arguments)
        stream = self.stream if stream is None else stream
        check(cu.cuLaunchKernel(kernel, *shape, stream, typed_arguments, 0))

    def synchronize(self) -> None:
        check(cu.cuCtxSynchronize())

    def is_running(self) -> bool:
        return bool(cu.cuStreamQuery(self.stream)[0] == cu.CUresult.CUDA_ERROR_NOT_READY)

    def time_kernel(
        self, kernel: Any, *launch: int, count: int = 1, shared_bytes: int = 0
    ) -> float:
        """Seconds per launch."""
        start_time = time.perf_counter()
        for _ in range(count):
            self.launch(kernel, *launch, shared_bytes=shared_bytes)
        self.synchronize()
        return (time.perf_counter() - start_time) / count

    def calibrate_rounds(self, seconds: float, kernel: Any, *launch: int) -> int:
        """The last argument that makes `kernel` run for `seconds`."""
        return int(seconds / min(self.time_kernel(kernel, *launch, 100_000) for _ in "123") * 1e5)

    def end_hang(self, command: int) -> None:
        """Writes `command` to the control word, and requires the running kernel to trap."""
        time.sleep(0.1)
        assert self.is_running(), "the kernel did not hang"
        cu.cuStreamWriteValue32(self.side_stream, self.control_address, int(command), 0)
        (status,) = cu.cuStreamSynchronize(self.stream)
        assert status == cu.CUresult.CUDA_ERROR_LAUNCH_FAILED, f"it ended with {status.name}"
