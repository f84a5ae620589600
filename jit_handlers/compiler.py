"""Compiles the worker and its operators with NVRTC, and keeps the results on disk."""

import ctypes
import functools
import graphlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jit_handlers.cache import FileCache
from jit_handlers.device import DriverError, check, cu
from jit_handlers.nvrtc import get_nvrtc_version, nvrtc, require_compatible_driver

REGISTERS = 128  # per worker thread, and so an operator's limit
STACK_BYTES = 512  # likewise; registers spill to it
SOURCES = Path(__file__).parent

_CACHE = FileCache("kernels", max_bytes=1 << 30)
_MAX_LOG_LENGTH = 4000
_MAX_SOURCE_LENGTH = 1 << 22
_UNSUPPORTED_PATTERNS = {  # patterns of PTX
    r"^\s*(\.\w+ )?\.shared ": "shared memory",
    r"^\s*(\.\w+ )?\.const ": "constant memory",
    r"^\.extern \.func": "an external function, such as printf, assert or malloc",
    r"^\s*(@!?%\w+\s+)?exit;": "the exit instruction",
    r"^\s*(@!?%\w+\s+)?bar(rier)?(\.cta)?\.(sync|arrive)(\.aligned)?\s+[^0\s]": "a named barrier",
}


class OperatorRefused(DriverError):
    """A source does not compile, or could not run inside the worker."""


class CompileResult(NamedTuple):
    cubin: bytes
    stack_bytes: float  # infinite if the code does not bound it


def _create_options(
    architecture: int, macros: Mapping[str, int], relocatable: bool = True
) -> list[str]:
    macros = {"REGISTERS": REGISTERS, "STACK_BYTES": STACK_BYTES, **macros}
    return [
        f"--gpu-architecture=sm_{architecture}",
        # A function pointer is valid across modules only in relocatable code.
        f"--relocatable-device-code={str(relocatable).lower()}",
        f"--maxrregcount={REGISTERS}",
        "--ptxas-options=--verbose",
        "--ptxas-options=--disable-optimizer-constants",  # a launch binds only its own constants
        # From 12.9 on NVRTC uses the driver's cache, and a hit has no ptxas report.
        *["--no-cache"] * (get_nvrtc_version() >= (12, 9)),
        *(f"--define-macro={name}={value:d}" for name, value in macros.items()),
    ]


def _compile(source: bytes, name: str, options: list[str]) -> tuple[bytes, str, str]:
    """Returns the cubin, its PTX and the compiler's log.

    `cuda.core.Program` would compile twice, since it returns only one of the first two.
    """
    program = check(nvrtc.nvrtcCreateProgram(source, name.encode(), 0, [], []))

    def get_output(part: str) -> bytes:
        output = bytes(check(getattr(nvrtc, f"nvrtcGet{part}Size")(program)))
        check(getattr(nvrtc, f"nvrtcGet{part}")(program, output))
        return output

    try:
        arguments = [os.fsencode(option) for option in (*options, f"--include-path={SOURCES}")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)
        log = get_output("ProgramLog")[:-1].decode(errors="replace")
        if status:
            raise OperatorRefused(f"{name} does not compile: {log[:_MAX_LOG_LENGTH]}")
        return get_output("CUBIN"), get_output("PTX").decode(errors="replace"), log
    finally:
        check(nvrtc.nvrtcDestroyProgram(program))


def _compute_stack_bytes(ptx: str, log: str) -> float:
    """Returns the maximum stack size of any call into this code, or infinity if it is unbounded."""
    frame_sizes = re.findall(r"Function properties for (\S+)\n\D*(\d+) bytes stack frame", log)
    stack_bytes = {function: int(size) for function, size in frame_sizes}
    bodies = re.findall(r"\.func\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{(.*?)^\}", ptx, re.M | re.S)
    callee = re.compile(r"\bcall(?:\.uni)?\s+(?:\([^)]*\),\s*)?([\w$%]+)")
    calls = {function: callee.findall(body) for function, body in bodies}
    if re.search(r"\balloca\.", ptx):
        return math.inf
    try:
        for function in graphlib.TopologicalSorter(calls).static_order():
            stack_bytes[function] += max(
                (stack_bytes[callee_name] for callee_name in calls.get(function, ())), default=0
            )
    except (graphlib.CycleError, KeyError):  # recursion, or a call through a pointer
        return math.inf
    return max(stack_bytes.values(), default=0)


def compile_operator(source: str, name: str, architecture: int) -> bytes:
    """Compiles `OPERATOR(name)`, and refuses code that needs more than the worker has."""
    if not re.fullmatch(r"[A-Za-z_]\w{0,199}", name, re.ASCII):
        raise ValueError(f"an operator's name must be a C identifier, not {name[:200]!r}")
    if len(source) > _MAX_SOURCE_LENGTH or "\0" in source:
        raise OperatorRefused(f"{name} is not text of at most {_MAX_SOURCE_LENGTH} characters")
    text = '#include "operator.cuh"\n#line 1\n' + source.removeprefix("\N{BYTE ORDER MARK}")
    cubin, ptx, log = _compile(text.encode(), name, _create_options(architecture, {}))
    if not re.search(rf"\.u64 {name}_address = ", ptx):
        raise OperatorRefused(f"the source has no OPERATOR({name})")
    for pattern, feature in _UNSUPPORTED_PATTERNS.items():
        if re.search(pattern, ptx, re.M):
            raise OperatorRefused(f"{name} uses {feature}, which an operator cannot")
    if re.search(rb"\.nv\.constant[1-9]", cubin):
        raise OperatorRefused(f"{name} compiles to a table of constants, which an operator cannot")
    stack_bytes = _compute_stack_bytes(ptx, log)
    if stack_bytes == math.inf:
        raise OperatorRefused(
            f"{name} has recursion, alloca or an indirect call: its stack size is unbounded"
        )
    if stack_bytes > STACK_BYTES:
        raise OperatorRefused(
            f"{name} needs too many registers: beyond the worker's {REGISTERS} it takes "
            f"{stack_bytes} bytes of stack, and the worker has {STACK_BYTES}"
        )
    return cubin


def compile_cached(
    path: Path, architecture: int, macros: Mapping[str, int] | None = None, relocatable: bool = True
) -> CompileResult:
    """Compiles one of the project's own files, or returns the cached result.

    Code that is not `relocatable` loads without the linker.
    """
    source, options = path.read_bytes(), _create_options(architecture, macros or {}, relocatable)
    headers = [file.read_bytes() for file in sorted(SOURCES.glob("*.*h"))]
    key = source, headers, options, list(get_nvrtc_version())
    if cached := _CACHE.open(key):
        with cached.file as file:
            return CompileResult(file.read(cached.payload_size), cached.metadata["stack_bytes"])
    cubin, ptx, log = _compile(source, path.name, options)
    stack_bytes = _compute_stack_bytes(ptx, log)
    _CACHE.store(key, {"stack_bytes": stack_bytes}, cubin)
    return CompileResult(cubin, stack_bytes)


def compile_source(path: Path, architecture: int, macros: Mapping[str, int] | None = None) -> bytes:
    return compile_cached(path, architecture, macros).cubin


@functools.lru_cache(32)
def link_cubin(cubin: bytes) -> bytes:
    """Cached, because under concordia-run each use of the linker opens a gap."""
    require_compatible_driver()
    linker = check(cu.cuLinkCreate(0, [], []))
    try:
        kind = cu.CUjitInputType.CU_JIT_INPUT_CUBIN
        check(cu.cuLinkAddData(linker, kind, cubin, len(cubin), b"concordia", 0, [], []))
        address, size = check(cu.cuLinkComplete(linker))
        return ctypes.string_at(int(address), size)
    finally:
        check(cu.cuLinkDestroy(linker))


def load_module(path: Path, architecture: int, macros: Mapping[str, int] | None = None) -> Any:
    return check(cu.cuModuleLoadData(link_cubin(compile_source(path, architecture, macros))))
