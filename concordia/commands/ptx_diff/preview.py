"""Hooks one module, and describes the changes to each kernel in one form for PTX and SASS."""

import string
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from concordia.commands.ptx_diff import inputs, toolkit
from ptx_rewriter import instrument, parse
from ptx_rewriter.hooks import Level
from ptx_rewriter.lexer import Lexer
from ptx_rewriter.syntax import sanitize_text
from sass_patch import hooks
from sass_patch import instructions as isa
from sass_patch.cubin import Cubin
from sass_patch.kernels import read_kernels

_MIN_TARGET = 75  # of ptxas 13


@dataclass(frozen=True)
class Request:
    glob: str
    arch: int | None
    level: Level
    control_address: int
    diff: bool

    def matches_kernel(self, name: str) -> bool:
        return fnmatchcase(name, self.glob)


@dataclass(frozen=True)
class Listing:
    """A function's lines. Each is (location, text). A line that a hook adds may have an empty
    location.
    """

    function: str
    lines: list[tuple[str, str]]
    replaced: dict[int, list[tuple[str, str]]]  # by index in `lines`


@dataclass
class Kernel:
    name: str
    sites: list[dict[str, Any]]  # hooked
    declined: list[dict[str, Any]]
    registers_before: int | None
    registers_after: int | None
    listings: list[Listing] = field(default_factory=list)


@dataclass(frozen=True)
class Preview:
    module: inputs.Module
    image: bytes
    kernels: list[Kernel]  # those that match the request
    notes: list[str]


def preview_module(module: inputs.Module, request: Request) -> Preview:
    with inputs.locate_errors(module.form, module.offset):
        return (_preview_ptx if module.form == "ptx" else _preview_cubin)(module, request)


def _create_kernel(report: Any, before: int | None, after: int | None) -> Kernel:
    sites, declined = (list(map(asdict, group)) for group in (report.sites, report.declined))
    return Kernel(report.name, sites, declined, before, after)


def _preview_ptx(module: inputs.Module, request: Request) -> Preview:
    parsed = parse(module.read())
    lines = sanitize_text(parsed.text).replace("\r\n", "\n").split("\n")
    # Hooks end their lines with LF alone. So if the input's all end with CRLF, the output splits
    # into the rewritten text of each input line: an exact diff in linear time.
    hooked = instrument("\r\n".join(lines), request.control_address, request.level)
    rewritten_lines = hooked.ptx.split("\r\n")
    image = "\n".join(rewritten_lines).encode()
    reports = [report for report in hooked.kernels if request.matches_kernel(report.name)]

    notes, before, after = [], {}, {}
    if reports:
        target = _choose_target(parsed.text, parsed.architecture, request.arch)
        try:
            before = toolkit.count_registers("\n".join(lines).encode(), target)
            after = toolkit.count_registers(image, target)
            notes.append(f"registers are those that ptxas allocates for {target}")
        except toolkit.ToolError as error:
            qualifier = "after hooks " if before else ""
            notes.append(f"registers {qualifier}are not known: {error}")

    line_numbers = parsed.get_line_numbers(
        offset for function in parsed.functions for offset in (function.start, function.end)
    )
    unlisted = {
        f.name: range(line_numbers[f.start] - 1, line_numbers[f.end]) for f in parsed.functions
    }
    previews = []
    for report in reports:
        previews.append(_create_kernel(report, before.get(report.name), after.get(report.name)))
        for site in report.sites if request.diff else ():
            if span := unlisted.pop(site.function, None):
                replaced = {
                    index: [("", line) for line in rewritten_lines[line_index].split("\n")]
                    for index, line_index in enumerate(span)
                    if rewritten_lines[line_index] != lines[line_index]
                }
                numbered = [(str(line_index + 1), lines[line_index]) for line_index in span]
                previews[-1].listings.append(Listing(site.function, numbered, replaced))
    return Preview(module, image, previews, notes)


def _choose_target(
    text: str, declared_architecture: int, requested_architecture: int | None
) -> str:
    """The target for ptxas. The suffix of sm_90a or sm_100f is kept, as such code requires."""
    tokens = Lexer(text)
    while not tokens.token.startswith(("sm_", "compute_")) and tokens.consume():
        pass
    suffix = tokens.token.partition("_")[2].lstrip(string.digits)
    return f"sm_{max(requested_architecture or declared_architecture, _MIN_TARGET)}{suffix}"


def _preview_cubin(module: inputs.Module, request: Request) -> Preview:
    image, arch = module.read(), request.arch or module.arch
    patched = hooks.patch(image, arch, request.control_address, request.level, untried=True)
    previews = [
        _create_kernel(report, report.registers_before, report.registers_after)
        for report in patched.kernels
        if request.matches_kernel(report.name)
    ]
    changed = {kernel.name: kernel for kernel in previews if kernel.sites}
    notes = []
    if changed and not {arch, module.arch} <= hooks.TESTED_ARCHITECTURES:
        notes.append(f"hooks have not been tried on sm_{arch}, so they are off there by default")
    if changed and request.diff:
        images = image, patched.image
        before, after = map(_create_instruction_reader, images)
        try:
            symbols = Cubin(image).get_function_symbols()
            old, new = (toolkit.disassemble(i, map(symbols.__getitem__, changed)) for i in images)
        except toolkit.ToolError as error:
            notes.append(f"instructions are shown in hexadecimal: {error}")
            old, new = (
                {name: [f"{word:032x}" for word in code(name)] for name in changed}
                for code in (before, after)
            )
        for name, kernel in changed.items():
            kernel.listings.append(_create_sass_listing(kernel, old[name], new[name], after(name)))
    return Preview(module, patched.image, previews, notes)


def _create_instruction_reader(image: bytes) -> Callable[[str], list[int]]:
    cubin = Cubin(image)
    texts = {kernel.name: kernel.text for kernel in read_kernels(cubin)}

    def read_instructions(name: str) -> list[int]:
        code = isa.Code(cubin.arch, texts[name])
        return [code[index] for index in range(len(code))]

    return read_instructions


def _create_sass_listing(
    kernel: Kernel, old: list[str], new: list[str], words: list[int]
) -> Listing:
    before, after = (
        [(f"{index * isa.SIZE:#06x}", line) for index, line in enumerate(lines)]
        for lines in (old, new)
    )
    changed = {0, *(site["offset"] // isa.SIZE for site in kernel.sites)}
    replaced = {index: [after[index]] for index in changed}
    last = len(before) - 1
    stubs = [
        after[index] for index in range(len(before), len(after)) if words[index] != isa.PADDING
    ]
    replaced[last] = [after[last], *stubs]
    return Listing(kernel.name, before, replaced)
