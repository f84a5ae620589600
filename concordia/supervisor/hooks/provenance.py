"""Checks the provenance of a file that contains a module, or is on the stack of a module load."""

import mmap
from pathlib import Path

from concordia import proprietary_libraries
from concordia.errors import RequestRejectedError
from sass_patch import elf


def check_provenance(name: str, file: Path, is_caller: bool) -> None:
    """Raises RequestRejectedError if `file`, loaded as `name`, must not be hooked."""
    names = (Path(name).name, file.resolve().name)
    if is_caller and all(file_name.startswith("libcudart") for file_name in names):
        return  # the CUDA runtime is on the stack of every program's loads
    if any(file_name.startswith("libnccl") for file_name in names):
        raise RequestRejectedError("hooks have not been tried in NCCL's kernels")
    for file_name in names:
        proprietary_libraries.check_name(file_name)
    with file.open("rb") as stream:
        if stream.read(len(elf.MAGIC)) == elf.MAGIC:
            data = mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ)
            proprietary_libraries.check_binary(elf.Elf(memoryview(data)))
