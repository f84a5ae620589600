"""Finds the modules in a file: PTX text, a cubin, a fatbin, or a host binary that holds fatbins."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from concordia import proprietary_libraries
from concordia.errors import RequestRejectedError
from ptx_rewriter import PtxError, parse
from ptx_rewriter.parser import check_size
from sass_patch import elf, fatbin
from sass_patch.cubin import Cubin
from sass_patch.errors import ImageError
from sass_patch.host import find_fatbins

Form = Literal["ptx", "cubin"]

_FORMS: dict[int, Form] = {fatbin.PTX: "ptx", fatbin.CUBIN: "cubin"}
_ARCHIVES = (b"!<ar", b"PK\3\4")


@dataclass(frozen=True)
class Module:
    """One PTX text or cubin. It stays compressed, since a library can hold gigabytes of them."""

    form: Form
    arch: int
    functions: list[str]
    container: memoryview  # the fatbin, or the module itself
    entry: fatbin.Entry | None
    container_offset: int

    @property
    def offset(self) -> int:
        return self.container_offset + (self.entry.offset if self.entry else 0)

    def read(self) -> bytes:
        return _read_image(self.container, self.entry)


@contextmanager
def locate_errors(part: str, offset: int) -> Iterator[None]:
    """Adds the `part` of the file, and its `offset`, to the message of an input error."""
    try:
        yield
    except (ImageError, PtxError) as error:
        raise RequestRejectedError(
            f"in the {part} at {offset:#x}, {error}" if offset else str(error)
        ) from None


def find_modules(path: Path, arch: int | None) -> list[Module]:
    """Every module, or those that a GPU of `arch` would load. None is from a closed library."""
    proprietary_libraries.check_path(path)
    data = _map_file(path)
    if data[:4] == fatbin.MAGIC:
        modules = _find_fatbin_modules(data, 0, arch)
    elif data[:4] in _ARCHIVES:
        raise RequestRejectedError("this is an archive: unpack it, and give one of its files")
    elif data[:4] != elf.MAGIC:
        modules = [_create_module("ptx", data, None, 0)]
    elif (binary := elf.Elf(data)).header.machine == elf.EM_CUDA:
        modules = [_create_module("cubin", data, None, 0)]
    else:
        proprietary_libraries.check_binary(binary)
        modules = [
            module
            for offset, image in find_fatbins(data)
            for module in _find_fatbin_modules(image, offset, arch)
        ]
    modules = [module for module in modules if arch is None or _runs_on(module, arch)]
    if not modules:
        raise RequestRejectedError(
            "it holds no PTX or cubin" + (f" that runs on sm_{arch}" if arch else "")
        )
    return modules


def rebuild_container(hooked: list[tuple[Module, bytes]]) -> bytes:
    """The container that these modules share, with their new images."""
    first, image = hooked[0]
    if not first.entry:
        return image
    # The driver reads PTX as a C string.
    payloads = {
        module.entry.offset: image + b"\0" * (module.form == "ptx")
        for module, image in hooked
        if module.entry
    }
    return fatbin.replace_payloads(first.container, payloads)


def _map_file(path: Path) -> memoryview:
    size = path.stat().st_size
    if not path.is_file():
        raise RequestRejectedError("this is not a regular file")
    if not size:
        raise RequestRejectedError("the file is empty")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _read_image(container: memoryview, entry: fatbin.Entry | None) -> bytes:
    if not entry:
        return bytes(container)
    with entry.open_payload() as payload:
        return payload


def _runs_on(module: Module, arch: int) -> bool:
    same_family = module.arch // 10 == arch // 10
    return module.arch <= arch and (module.form == "ptx" or same_family)


def _find_fatbin_modules(image: memoryview, offset: int, arch: int | None) -> list[Module]:
    with locate_errors("fatbin", offset):
        entries = fatbin.list_entries(image)
        return [
            _create_module(_FORMS[entry.header.kind], image, entry, offset)
            for entry in (entries if arch is None else fatbin.select_entries(entries, arch))
            if entry.header.kind in _FORMS
        ]


def _create_module(
    form: Form, container: memoryview, entry: fatbin.Entry | None, offset: int
) -> Module:
    location = offset + entry.offset if entry else 0
    if form == "ptx":
        with locate_errors(form, location):
            check_size(entry.header.unpacked_size if entry else len(container))
    image = _read_image(container, entry)
    with locate_errors(form, location):
        if form == "ptx":
            text = parse(image)
            arch, names = text.architecture, [function.name for function in text.functions]
        else:
            cubin = Cubin(image)
            arch, names = cubin.arch, list(cubin.get_function_symbols())
    proprietary_libraries.check_kernels(names)
    return Module(form, arch, names, container, entry, offset)
