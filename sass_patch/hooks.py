"""Puts hooks into the kernels of a cubin or a fatbin.

A hooked instruction is replaced by a branch to a stub at the end of its kernel, which runs it and
branches back. No other instruction moves: return addresses and jump tables hold bare offsets.
"""

import struct
from dataclasses import dataclass
from typing import Literal

from sass_patch import fatbin, sites, stubs
from sass_patch import instructions as isa
from sass_patch.cubin import Cubin
from sass_patch.errors import Buffer
from sass_patch.kernels import EXIT_OFFSETS, Kernel, read_kernels
from sass_patch.sites import Kind, Site
from sass_patch.stubs import Control, EntryResources

__all__ = [
    "KNOWN",
    "TESTED_ARCHITECTURES",
    "Control",
    "KernelReport",
    "Kind",
    "Patched",
    "Site",
    "patch",
]

Level = Literal["entry", "all"]

KNOWN = frozenset({80, 86, 87, 88, 89, 90, 100, 103, 110, 120})
TESTED_ARCHITECTURES = frozenset({90})  # the architectures on which the GPU tests have passed

_ET_EXEC = 2


@dataclass(frozen=True)
class KernelReport:
    name: str
    arch: int
    registers_before: int
    registers_after: int
    sites: list[Site]  # hooked
    declined: list[Site]


@dataclass(frozen=True)
class Patched:
    image: bytes  # equal to the original where nothing was hooked
    kernels: list[KernelReport]  # empty for a fatbin with no cubin for the device


def patch(
    image: Buffer, arch: int, control_address: int, level: Level = "all", *, untried: bool = False
) -> Patched:
    """Hooks the code in `image` that a device of `arch` (90 for sm_90) would run.

    Hooks act on the `Control` value in the 32-bit word of device memory at `control_address`, which
    must stay mapped while the module is loaded. `untried` allows an architecture that is not in
    `TESTED_ARCHITECTURES`.
    """
    if not 0 < control_address < 1 << 64 or control_address % 4:
        raise ValueError(f"control_address {control_address:#x} is not an aligned 32-bit word")
    if level not in ("entry", "all"):
        raise ValueError(f"level must be 'entry' or 'all', not {level!r}")
    request = _Request(arch, control_address, level, untried)
    if image[:4] != fatbin.MAGIC:
        return _patch_cubin(image, request)

    reports, payloads = [], {}
    for entry in fatbin.select_entries(fatbin.list_entries(image), arch):
        if entry.header.kind == fatbin.CUBIN:
            with entry.open_payload() as payload:
                result = _patch_cubin(payload, request)
            reports += result.kernels
            if any(report.sites for report in result.kernels):
                payloads[entry.offset] = result.image
    return Patched(fatbin.replace_payloads(image, payloads), reports)


@dataclass(frozen=True)
class _Request:
    arch: int
    address: int
    level: Level
    untried: bool

    def find_unsupported_reason(self, cubin: Cubin) -> str | None:
        for arch in (cubin.arch, self.arch):
            if arch not in KNOWN:
                return f"the instructions of sm_{arch} are not known"
            if arch not in TESTED_ARCHITECTURES and not self.untried:
                return f"hooks have not been tried on sm_{arch}"
        return None if cubin.header.type == _ET_EXEC else "the cubin is not linked"


def _patch_cubin(image: Buffer, request: _Request) -> Patched:
    cubin = Cubin(image)
    edited = bytearray(image)
    reports, tails = [], {}
    for kernel in read_kernels(cubin):
        code = isa.Code(cubin.arch, kernel.text)
        planned_sites, resources = _plan_sites(
            kernel, code, request.level, request.find_unsupported_reason(cubin)
        )
        hooked = [site for site in planned_sites if not site.declined]
        declined = [site for site in planned_sites if site.declined]
        registers = kernel.registers
        reports.append(
            KernelReport(kernel.name, cubin.arch, registers, registers, hooked, declined)
        )
        if hooked:
            editor = _Editor(edited, cubin.get_offset(kernel.section), kernel, code)
            tails[kernel.section] = editor.hook(hooked, request.address, resources)
    return Patched(cubin.extend_sections(edited, tails), reports)


def _plan_sites(
    kernel: Kernel, code: isa.Code, level: Level, unsupported_reason: str | None
) -> tuple[list[Site], EntryResources | None]:
    entry = sites.find_entry_site(kernel, code, unsupported_reason)
    if level == "entry":
        return [entry], None
    resources = entry.declined or sites.find_entry_resources(kernel, code)
    if isinstance(resources, str):
        return [entry, *sites.find_later_sites(kernel, code, resources)], None
    return [entry, *sites.find_later_sites(kernel, code, None)], resources


@dataclass
class _Editor:
    image: bytearray
    start: int  # of the kernel's code in `image`
    kernel: Kernel
    code: isa.Code

    def hook(self, hooked: list[Site], address: int, resources: EntryResources | None) -> bytes:
        """Redirects the sites, and returns the code to append."""
        arch, targets = self.code.arch, self.code.branch_targets
        tail = bytearray()
        moved_offsets = {}
        for site in hooked:
            index = site.offset // isa.SIZE
            displaced = isa.reschedule_displaced(self.code[index])
            if resources and site.kind is not Kind.ENTRY:
                site_resources = (
                    resources.without_restore() if site.kind is Kind.EXIT else resources
                )
                stub = stubs.create_later_stub(arch, address, site_resources)
                # The branch invalidates the operand reuse cache of the preceding instruction.
                self._write(index - 1, self._read(index - 1) & ~isa.REUSE_FLAGS)
            else:
                stub = self._create_entry_stub(index, address, resources)
                if not index:  # the stub already executes the first instruction
                    displaced = isa.reschedule_displaced(isa.PADDING)

            stub_offset = len(self.kernel.text) + len(tail)
            moved_offsets[site.offset] = moved_offset = stub_offset + len(stub.test)
            if site.kind is Kind.SPIN:
                target = int(targets[index]) * isa.SIZE
                displaced = isa.retarget_branch(arch, displaced, target - moved_offset)
            tail += stub.wrap_instruction(
                displaced, back=isa.encode_branch(arch, site.offset - moved_offset)
            )
            self._write(index, isa.encode_branch(arch, stub_offset - site.offset))

        for attribute in self.kernel.attributes:
            if attribute.id == EXIT_OFFSETS:
                exits = sorted(moved_offsets.get(offset, offset) for offset in attribute.words)
                struct.pack_into(f"<{len(exits)}I", self.image, attribute.offset, *exits)
        return bytes(tail) + stubs.create_trailer(arch)

    def _create_entry_stub(
        self, index: int, address: int, resources: EntryResources | None
    ) -> stubs.Stub:
        fetches = stubs.create_parameter_fetches(self.kernel.parameters)
        if index:
            self._write(0, fetches.pop(0))
        # Unless the kernel needs its stack pointer, only the later stubs use R1.
        needs_stack_pointer = not resources or resources.restores_stack_pointer
        stack_pointer_load = self.code[0] & ~isa.REUSE_FLAGS if needs_stack_pointer else None
        return stubs.create_entry_stub(
            self.code.arch, address, tuple(fetches), stack_pointer_load, bool(resources)
        )

    def _read(self, index: int) -> int:
        offset = self.start + index * isa.SIZE
        return int.from_bytes(self.image[offset : offset + isa.SIZE], "little")

    def _write(self, index: int, instruction: int) -> None:
        offset = self.start + index * isa.SIZE
        self.image[offset : offset + isa.SIZE] = isa.assemble([instruction])
