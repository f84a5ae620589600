"""Stops a long kernel half-way, and finishes it in another process from another target's PTX.

    python examples/resume_kernel.py run
    python examples/resume_kernel.py save state.npz --arch 80
    python examples/resume_kernel.py resume state.npz --arch 90

The first and the last print the same digest. Needs a GPU of compute capability 9.0 or later.
"""

import argparse
import hashlib
import sys
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver, nvrtc

from ptx_rewriter import checkpointable

# Coupled logistic maps are chaotic, so one wrong bit anywhere changes the whole result.
SOURCE = """
extern "C" __global__ void chaos(float* out, unsigned rounds) {
  __shared__ float ring[256];
  float history[8] = {};
  out += blockIdx.x * 256 + threadIdx.x;
  float x = fmaf(blockIdx.x * 256 + threadIdx.x, 1e-6f, 0.1f);
  for (unsigned round = 0; round < rounds; ++round) {
    ring[threadIdx.x] = x;
    __syncthreads();
    float other = ring[(threadIdx.x + 1) % 256] + history[__float_as_uint(x) % 8];
    history[round % 8] = x;
    x = fmaf(0.01f, other, 3.88f * x * (1 - x));
    __syncthreads();
  }
  *out = x;
}
"""
BLOCKS, THREADS = 256, 256


def check_result(result: tuple[Any, ...]) -> Any:
    """cuda.bindings returns a status, then the call's outputs."""
    if result[0] != 0:
        raise RuntimeError(result[0].name)
    return result[-1]


def compile_ptx(source: str, architecture: int) -> str:
    program = check_result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    check_result(nvrtc.nvrtcCompileProgram(program, 1, [f"-arch=compute_{architecture}".encode()]))
    ptx = bytearray(check_result(nvrtc.nvrtcGetPTXSize(program)))
    check_result(nvrtc.nvrtcGetPTX(program, ptx))
    return ptx.rstrip(b"\0").decode()


class Gpu:
    """Kernels run on one stream. Copies and writes use another, so they overlap a kernel."""

    def __init__(self) -> None:
        check_result(driver.cuInit(0))
        self.device = check_result(driver.cuDeviceGet(0))
        check_result(
            driver.cuCtxSetCurrent(check_result(driver.cuDevicePrimaryCtxRetain(self.device)))
        )
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        self.stream, self.copy_stream = (
            check_result(driver.cuStreamCreate(flags)) for _ in range(2)
        )

    def load(self, ptx: str, name: str) -> Any:
        module = check_result(driver.cuModuleLoadData(ptx.encode() + b"\0"))
        return check_result(driver.cuModuleGetFunction(module, name.encode()))

    def upload(self, data: bytes) -> int:
        address = int(check_result(driver.cuMemAlloc(len(data))))
        check_result(driver.cuMemcpyHtoDAsync(address, data, len(data), self.copy_stream))
        check_result(driver.cuStreamSynchronize(self.copy_stream))
        return address

    def download(self, address: int, size: int) -> bytes:
        data = np.empty(size, np.uint8)
        check_result(driver.cuMemcpyDtoHAsync(data.ctypes.data, address, size, self.copy_stream))
        check_result(driver.cuStreamSynchronize(self.copy_stream))
        return data.tobytes()

    def write_word(self, address: int, value: int) -> None:
        check_result(driver.cuStreamWriteValue32(self.copy_stream, address, int(value), 0))
        check_result(driver.cuStreamSynchronize(self.copy_stream))

    def launch(self, kernel: Any, blocks: int, threads: int, *values: int, shared: int = 0) -> None:
        arguments = np.array(values, np.uint64)
        pointers = np.array([arguments.ctypes.data + 8 * i for i in range(len(values))], np.uint64)
        shape = (blocks, 1, 1, threads, 1, 1, shared)
        check_result(driver.cuLaunchKernel(kernel, *shape, self.stream, pointers.ctypes.data, 0))

    def wait(self) -> None:
        check_result(driver.cuStreamSynchronize(self.stream))


def run(gpu: Gpu, ptx: str, rounds: int) -> bytes:
    out = gpu.upload(bytes(4 * BLOCKS * THREADS))
    gpu.launch(gpu.load(ptx, "chaos"), BLOCKS, THREADS, out, rounds)
    gpu.wait()
    return gpu.download(out, 4 * BLOCKS * THREADS)


def save(gpu: Gpu, ptx: str, rounds: int, delay_seconds: float, path: Path) -> int:
    """Returns the number of blocks that were stopped."""
    program = checkpointable(ptx, "chaos")
    sizes = program.state_size(BLOCKS, THREADS), 4 * BLOCKS * THREADS, 4
    state, out, request = (gpu.upload(bytes(size)) for size in sizes)
    gpu.launch(gpu.load(program.ptx, program.kernel), BLOCKS, THREADS, out, rounds, state, request)
    time.sleep(delay_seconds)
    gpu.write_word(request, 1)
    gpu.wait()
    # Global memory is not part of the state: blocks that have finished left their results there.
    saved, results = gpu.download(state, sizes[0]), gpu.download(out, sizes[1])
    with path.open("wb") as file:
        np.savez(file, state=np.frombuffer(saved, "u1"), out=np.frombuffer(results, "u1"))
    return program.pending(saved)


def resume(gpu: Gpu, ptx: str, rounds: int, path: Path) -> bytes:
    program = checkpointable(ptx, "chaos")
    with np.load(path) as file:
        saved, results = file["state"].tobytes(), file["out"].tobytes()
    program.pending(saved)  # raises if the state is truncated or another kernel's
    out, state, request = map(gpu.upload, (results, saved, bytes(4)))
    kernel = gpu.load(program.ptx, program.resume_kernel)
    gpu.launch(kernel, BLOCKS, THREADS, out, rounds, state, request)
    gpu.wait()
    program.pending(gpu.download(state, len(saved)))  # raises if the kernel refused to resume
    return gpu.download(out, len(results))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("action", choices=["run", "save", "resume"])
    parser.add_argument("file", nargs="?", type=Path, default=Path("state.npz"))
    parser.add_argument("--arch", type=int, default=80, help="80 compiles for compute_80")
    parser.add_argument("--rounds", type=int, default=20_000_000)
    parser.add_argument("--after", type=float, default=1.0, help="seconds before the checkpoint")
    options = parser.parse_args()
    gpu, ptx = Gpu(), compile_ptx(SOURCE, options.arch)
    if options.action == "save":
        stopped_count = save(gpu, ptx, options.rounds, options.after, options.file)
        print(f"{stopped_count} of {BLOCKS} blocks stopped")
    elif options.action == "resume":
        print(hashlib.sha256(resume(gpu, ptx, options.rounds, options.file)).hexdigest())
    else:
        print(hashlib.sha256(run(gpu, ptx, options.rounds)).hexdigest())


if __name__ == "__main__":
    try:
        main()
    except (ValueError, RuntimeError, OSError, zipfile.BadZipFile) as error:
        sys.exit(f"resume_kernel: {error}")
