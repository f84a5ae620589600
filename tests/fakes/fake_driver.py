"""Builds the fake `libcuda.so.1`, which serves driver-API programs without a GPU.

`FAKE_SEED` picks the order in which streams run, `FAKE_MEMORY` is the device's size in
bytes, and `FAKE_COMPUTE_MODE` is the compute mode that it reports. `FAKE_DEVICES` is the
number of GPUs, each of another model with `FAKE_MIXED_MODELS`; the first is lost once the file
that `FAKE_LOST` names exists. With `FAKE_HMM` kernels can reach pageable memory. It refuses to
register a range of `FAKE_UNPINNABLE_SIZE` bytes. It permits FABRIC handles only with
`FAKE_IMEX`. `FAKE_DRIVER_VERSION` is the CUDA version that it reports, such as 12080.
cuda_driver/leaks.c describes `FAKE_LEAKED_BYTES` and `FAKE_REFERENCE`. cuInit first reads the FIFO
that `FAKE_INIT_FILE` names, if it exists. The first `FAKE_SHARED_QUEUE_STREAMS` priority streams
wait for all earlier work, as if they shared its hardware queue.
"""

import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

from interpose.build import get_cuda_headers

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
FLAGS = [
    *("-D_GNU_SOURCE", "-O2", "-g", "-Wall", "-Wextra", "-Werror"),
    *("-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-z,defs"),
]
NAME = "libcuda.so.1"


def build() -> Path:
    """The directory to put on LD_LIBRARY_PATH."""
    return _build(NAME, HERE / "cuda_driver", "-Wl,-Bsymbolic")


def build_nccl(*flags: str) -> Path:
    return _build("libnccl.so.2", HERE / "nccl", *flags)


def build_leaking_nccl() -> list[Path]:
    """The directories of an NCCL with nccl/leaks.cc, and of its libibverbs."""
    verbs = _build("libibverbs.so.1", HERE / "verbs", "-Wl,--default-symver")
    return [build_nccl(str(HERE / "nccl/leaks.cc"), "-lstdc++"), verbs]


def build_nvml() -> Path:
    return _build("libnvidia-ml.so.1", HERE / "nvml")


def get_lock_delay_environment() -> dict[str, str]:
    return get_preload_environment("lock_delays")


def get_preload_environment(directory_name: str) -> dict[str, str]:
    """The variable that preloads the library in `directory_name`, after any sanitizer's runtime."""
    name = f"lib{directory_name}.so"
    library = _build(name, HERE / directory_name) / name
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')}:{library}".lstrip(":")}


@functools.cache
def _build(name: str, sources: Path, *more_flags: str) -> Path:
    flags = [*FLAGS, *more_flags, f"-Wl,-soname,{name}"]
    files = sorted(map(str, sources.glob("*.c")))
    command = ["cc", *flags, f"-isystem{get_cuda_headers()}", f"-I{ROOT}", *files]
    # Hashing the preprocessed text covers headers outside this directory too.
    source = subprocess.check_output([*command, "-E", "-P"])
    key = hashlib.sha256(repr(flags).encode() + source).hexdigest()[:16]
    directory = ROOT / "build" / "fake_driver" / key
    if not (directory / name).exists():
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            subprocess.run([*command, "-o", Path(scratch, name)], check=True)
            Path(scratch, name).replace(directory / name)
    return directory
