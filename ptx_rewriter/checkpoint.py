"""Mid-kernel checkpoints: selects the barriers at which a kernel can stop, and the saved state."""

import hashlib
from dataclasses import dataclass
from itertools import accumulate

from ptx_rewriter import lexer, resume, sites
from ptx_rewriter.addresses import AddressAnalysis, Base, get_variable_base
from ptx_rewriter.errors import CheckpointError
from ptx_rewriter.flow import CallGraph
from ptx_rewriter.hazards import HazardAnalysis
from ptx_rewriter.parser import parse
from ptx_rewriter.pointers import PointerAnalysis
from ptx_rewriter.registers import CARRY, MODULE_SCOPE, Symbol, SymbolTable
from ptx_rewriter.report import KernelReport, Kind, Site
from ptx_rewriter.state import REGISTERS, Layout, Slot, get_width
from ptx_rewriter.syntax import Declaration, Instruction, Label, Module, sanitize_text

_FORMAT = b"state layout 1"
_STATELESS_EXTERNALS = frozenset({"vprintf", "__assertfail"})
_UNSAVED_STATE = {
    **dict.fromkeys(("mbarrier", "tcgen05"), "mbarriers or tensor memory"),
    **dict.fromkeys(("mapa", "getctarank", "clusterlaunchcontrol"), "clusters"),
    **dict.fromkeys(("alloca", "stacksave"), "dynamic stack allocation"),
    "setmaxnreg": "register file resizing",
}
# A value read from one of these is valid only in the launch that read it.
_LAUNCH_SPECIFIC_REGISTERS = frozenset(
    {"%clock", "%clock_hi", "%clock64", "%globaltimer", "%globaltimer_lo", "%globaltimer_hi"}
    | {"%smid", "%nsmid", "%warpid", "%gridid"}
)


@dataclass(frozen=True)
class Checkpointable:
    """A module in which `kernel` can stop and `resume_kernel` continues it.

    Both take the kernel's arguments and two more device addresses: a buffer of `state_size` bytes,
    and a 32-bit word that requests a checkpoint while it is non-zero.
    """

    ptx: str
    kernel: str
    resume_kernel: str
    report: KernelReport
    _layout: Layout

    def state_size(self, blocks: int, threads: int, dynamic_shared: int = 0) -> int:
        """The bytes needed for a launch of `blocks` blocks of `threads` threads."""
        layout = self._layout
        return layout.header_size + blocks * layout.get_block_size(threads, dynamic_shared)

    def pending(self, state: bytes | bytearray | memoryview) -> int:
        """The number of unfinished blocks, read from `state`, a host copy of the state buffer.

        Raises CheckpointError, with the cause, if the launch was a resume that refused to run.
        """
        return self._layout.count_pending_blocks(state)


def checkpointable(source: str | bytes, kernel: str) -> Checkpointable:
    """Rewrites `kernel` of the PTX module `source`, or raises CheckpointError with the reason."""
    module = parse(source)
    if kernel not in (names := [function.name for function in module.kernels]):
        raise CheckpointError(f"no kernel is named {kernel!a}; there are: {', '.join(names[:20])}")
    hazards = HazardAnalysis(module)
    called = sorted(hazards.calls.find_callees(hazards.calls.callees[kernel]) - {kernel})
    symbols = SymbolTable(module, hazards.flows[kernel])
    callees = [SymbolTable(module, hazards.flows[name]) for name in called if name in hazards.flows]
    if unsupported_reason := _find_unsupported_reason(module, symbols, callees, called):
        raise CheckpointError(f"{kernel} cannot be checkpointed: {unsupported_reason}")

    addresses = AddressAnalysis(symbols, calls_keep_addresses=bool(callees))
    pointers = PointerAnalysis(symbols, callees, addresses)
    if pointers.saves_loaded_pointer:
        raise CheckpointError(
            f"{kernel} cannot be checkpointed: its shared or local memory may hold a pointer "
            "loaded from global memory, which cannot be relocated"
        )

    barriers = [index for index, use in symbols.uses.items() if sites.is_barrier(use.instruction)]
    live = symbols.find_live_registers(barriers)
    reasons = {
        index: reason
        for index in barriers
        if (reason := _check_barrier(symbols.uses[index].instruction, live[index], pointers))
    } | hazards.find_reasons(kernel, barriers)
    report = _create_report(module, symbols, barriers, reasons)
    live = {index: registers for index, registers in live.items() if index not in reasons}
    if not live:
        causes = "".join(f"; line {site.line}: {site.declined}" for site in report.declined[:5])
        raise CheckpointError(f"{kernel} has no barrier at which it can stop{causes}")
    if polling_read := _find_inter_block_wait(symbols, set(live)):
        line = module.get_line_numbers([polling_read.start])[polling_read.start]
        raise CheckpointError(
            f"{kernel} cannot be checkpointed: the loop at line {line} may wait for another block, "
            "and would deadlock once that block had stopped"
        )

    layout = _create_layout(symbols, callees, live, addresses, pointers)
    edits = resume.generate_edits(module, symbols.flow, layout)
    return Checkpointable(
        sanitize_text(module.render(edits)), kernel, kernel + resume.KERNEL_SUFFIX, report, layout
    )


def _find_unsupported_reason(
    module: Module, kernel: SymbolTable, callees: list[SymbolTable], called: list[str]
) -> str | None:
    function = kernel.flow.function
    defined = {other.name for other in module.functions}
    if module.address_size != 64 or module.version < (6, 0) or module.architecture < 70:
        return "it needs 64-bit addresses, PTX 6.0 and sm_70"
    if function.name + resume.KERNEL_SUFFIX in defined:
        return f"the module has a {function.name + resume.KERNEL_SUFFIX} already"
    if CallGraph.INDIRECT in called:
        return "it calls through a pointer"
    if unknown := set(called) - defined - _STATELESS_EXTERNALS:
        return f"it calls {min(unknown)}, which is outside the module"
    if any("cluster" in directive for directive in function.directives):
        return "it uses clusters"
    for symbols in (kernel, *callees):
        name, is_callee = symbols.flow.function.name, symbols is not kernel
        for instruction in symbols.flow.instructions.values():
            if unsaved_state := _find_unsaved_state(instruction):
                return f"it uses {unsaved_state}"
            if is_callee and (sites.is_barrier(instruction) or sites.is_polling_read(instruction)):
                return f"{name} synchronises with other threads, so it must be inlined"
        for symbol in symbols.list_memory_variables():
            space = symbol.variable.space
            is_saved = space == "shared" or (space == "local" and not is_callee)
            if is_saved and symbol.scope > (MODULE_SCOPE if is_callee else 0):
                return f"{symbol.name} is declared in an inner scope or a device function"
    return None


def _find_unsaved_state(instruction: Instruction) -> str | None:
    """The state that this instruction keeps outside registers, shared and local memory."""
    if any("cluster" in modifier for modifier in instruction.modifiers):
        return "clusters"
    if instruction.name in ("bar", "barrier") and "arrive" in instruction.modifiers:
        return "split barriers"
    if registers := _LAUNCH_SPECIFIC_REGISTERS.intersection(lexer.split(instruction.operand_text)):
        return f"{min(registers)}, whose value is not valid in another launch"
    return _UNSAVED_STATE.get(instruction.name)


def _check_barrier(
    barrier: Instruction, live: list[Symbol], pointers: PointerAnalysis
) -> str | None:
    if not resume.is_votable_barrier(barrier):
        return "it is not a plain barrier of the whole block"
    if barrier.guard:
        return "it has a guard"
    if barrier.scope:
        return "it is in an inner scope, which a branch cannot enter"
    for register in live:
        if register is CARRY or register.variable.lanes > 1 or register.variable.size > 8:
            return f"{register.name} is live across it and cannot be saved"
        if pointers.is_loaded_pointer(register):
            return (
                f"{register.name} is live across it and may be a pointer loaded from memory, "
                "which cannot be relocated"
            )
    return None


def _find_inter_block_wait(symbols: SymbolTable, stops: set[int]) -> Instruction | None:
    """An uncached read whose result is used, in a loop that contains none of `stops`."""
    read_registers = {
        register for use in symbols.uses.values() for register in symbols.list_read_registers(use)
    }
    for index, use in symbols.uses.items():
        is_result_used = not read_registers.isdisjoint(use.results)
        is_polling = is_result_used and sites.is_polling_read(use.instruction)
        if is_polling and index in symbols.flow.find_reachable_after([index], stops):
            return use.instruction
    return None


def _create_layout(
    kernel: SymbolTable,
    callees: list[SymbolTable],
    live: dict[int, list[Symbol]],
    addresses: AddressAnalysis,
    pointers: PointerAnalysis,
) -> Layout:
    slots = {}
    for index, registers in live.items():
        ordered = sorted(registers, key=lambda register: (-get_width(register), register.name))
        offsets = accumulate(map(get_width, ordered), initial=REGISTERS)
        slots[index] = [
            Slot(register, offset, addresses.compute_relocation(register))
            for register, offset in zip(ordered, offsets, strict=False)
        ]
    callee_symbols = [
        symbol
        for callee in callees
        for symbol in callee.list_memory_variables()
        if symbol.scope == MODULE_SCOPE
    ]
    pinned = addresses.pinned.union(*map(_find_escaping_bases, callees))
    pinned |= {base for base in addresses.parameters - pinned if not pointers.is_pointer(base)}
    memory = list(dict.fromkeys(kernel.list_memory_variables() + callee_symbols))
    shared = [symbol for symbol in memory if symbol.variable.space == "shared"]
    return Layout(
        fingerprint=_compute_fingerprint([kernel, *callees], memory),
        pinned=sorted(pinned),
        movable=sorted(addresses.parameters - pinned),
        slots=slots,
        local=[symbol for symbol in memory if symbol.variable.space == "local"],
        shared=[symbol for symbol in shared if symbol.variable.size],
        dynamic=next((symbol for symbol in shared if not symbol.variable.size), None),
    )


def _find_escaping_bases(callee: SymbolTable) -> set[Base]:
    """The bases of the addresses that a device function takes, and so might return or store."""
    bases = set()
    for use in callee.uses.values():
        if use.instruction.name in ("mov", "cvta"):
            bases |= {
                get_variable_base(symbol)
                for symbol in use.symbols[-1]
                if symbol.scope == MODULE_SCOPE
            }
    return bases | {
        Base("window", base.space) for base in bases if base.space in ("shared", "const")
    }


def _compute_fingerprint(functions: list[SymbolTable], memory: list[Symbol]) -> int:
    """A hash of the code that ignores the target, the PTX version, whitespace and line numbers."""
    digest = hashlib.blake2b(_FORMAT, digest_size=8)
    for symbols in functions:
        for statement in symbols.flow.function.statements:
            parts: object
            match statement:
                case Instruction(_, _, guard, name, modifiers, operands, scope):
                    parts = guard, name, modifiers, lexer.split(operands), scope
                case Declaration(text=text):
                    parts = lexer.split(text)
                case Label(name=name):
                    parts = name
            digest.update(ascii(parts).encode())
    digest.update(ascii([(symbol.name, symbol.variable.size) for symbol in memory]).encode())
    return int.from_bytes(digest.digest(), "little")


def _create_report(
    module: Module, symbols: SymbolTable, barriers: list[int], reasons: dict[int, str]
) -> KernelReport:
    name = symbols.flow.function.name
    starts = {index: symbols.uses[index].instruction.start for index in barriers}
    lines = module.get_line_numbers(starts.values())
    barrier_sites = [
        Site(Kind.BARRIER, name, lines[starts[index]], reasons.get(index)) for index in barriers
    ]
    return KernelReport.from_sites(name, barrier_sites)
