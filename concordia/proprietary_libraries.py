"""Recognises code from NVIDIA's closed libraries, whose licence forbids disassembling or patching.

A binary does not record its licence, so detection uses names: of the file, of the library that it
was linked as, of the functions that it defines and of its kernels. Code that only calls such a
library is accepted.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from concordia.errors import RequestRejectedError
from sass_patch import elf

_LIBRARY = re.compile(
    r"lib(?:cu(?:blas|dnn|fft|rand|solver|sparse|tensor|dss|statevec|densitymat|pti|file)"
    r"|cuda(?:rt|devrt|\b)|npp(?:[cs]|i[a-z]{1,3})(?:\b|_static)"
    r"|nv(?:blas|jpeg|comp|infer|rtc|JitLink|optix|cuvid|idia-))"
)
_ENTRY_POINT = re.compile(
    rb"\0((?:cublas(?:Lt)?|cudnn|cufft|cusolver(?:Dn|Sp)|cusparse|cutensor|cudss|nvjpeg)Create"
    rb"(?:_v2)?|cusparseLtInit|curandCreateGenerator)(?=\0)"
)
# The namespaces and prefixes that a profiler shows for these libraries' kernels.
_KERNEL = re.compile(
    r"_ZN(?:6cublas|8cublasLt|5cudnn|5cufft|8cusolver|8cusparse|8cutensor|\d+(?:cask|xmma)_cudnn)"
    r"|nvjet_|sm\d+_xmma_|cudnn_generated_"
    r"|(?:maxwell|volta|turing|ampere)_(?:\w+_)?(?:[scdz]|[hsi]\d+)(?:gemm|cudnn)\w*_\d+x\d+"
)
_SHT_DYNAMIC, _SHT_DYNSYM, _DT_SONAME = 6, 11, 14


def _create_rejection(evidence: str) -> RequestRejectedError:
    return RequestRejectedError(
        f"this is code from one of NVIDIA's closed libraries ({evidence}). Their licence forbids "
        "disassembling or changing it, so Concordia neither shows nor hooks it"
    )


def check_name(name: str) -> None:
    if _LIBRARY.match(name):
        raise _create_rejection(f"it is named {name}")


def check_path(path: Path) -> None:
    check_name(path.name)
    check_name(path.resolve().name)


def check_binary(binary: elf.Elf) -> None:
    """Catches a library that has been renamed, or linked statically."""
    for index in binary.find_sections(_SHT_DYNAMIC)[:1]:
        names = binary.read_strings(int(binary.get_section(index)["link"]))
        tags = binary.read_records(index, elf.REL)  # pairs of words too: a tag and its value
        for start in tags["info"][tags["offset"] == _DT_SONAME][:1].tolist():
            if _LIBRARY.match(names.get_string(start)):
                raise _create_rejection(f"it was linked as {names.get_string(start)}")
    for kind in (elf.SHT_SYMTAB, _SHT_DYNSYM):
        for index in binary.find_sections(kind)[:1]:
            symbols = binary.read_records(index, elf.SYMBOL)
            defined = set(symbols["name"][symbols["section"] != 0].tolist())
            strings = binary.get_contents(int(binary.get_section(index)["link"]))
            for match in _ENTRY_POINT.finditer(strings):
                if match.start(1) in defined:
                    raise _create_rejection(f"it defines {match[1].decode()}")


def check_kernels(names: Iterable[str]) -> None:
    for name in names:
        if _KERNEL.match(name):
            raise _create_rejection(f"it holds the kernel {name[:80]}")
