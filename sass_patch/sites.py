"""Finds a kernel's hook sites, and the reason for each site that is declined.

Instructions are not decoded in full. The checks inspect every field that could hold an operand, and
so may decline a safe site.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from sass_patch import instructions as isa
from sass_patch import kernels
from sass_patch.instructions import Code
from sass_patch.kernels import Kernel
from sass_patch.stubs import EntryResources

Mask = NDArray[np.bool_]

_MAX_SPIN_LENGTH = 32  # instructions: a longer loop is assumed not to be a spin loop
_ENTRY_REGISTERS = 4  # R0, R1 and the two that the hardware reserves
_PLAIN_BAR, _PLAIN_BRA = 0xB1D, 0x947
_BAR_ARRIVE, _BAR_REDUCE = 1, 2
_STRONG_GPU, _STRONG_SYSTEM = 7, 10
_FIXED_LATENCY = (
    *(isa.FSETP, isa.ISETP, isa.IADD3, isa.LEA, isa.LOP3, isa.PLOP3, isa.SEL, isa.FSEL, isa.VOTE),
    *(isa.IMAD, isa.IMAD_WIDE, isa.IMAD_HI, *isa.UNIFORM, *isa.CONTROL_FLOW),
)
_WRITES_UNIFORM = (
    *(set(isa.UNIFORM) - {isa.UR2UP, isa.UISETP, isa.UPLOP3}),
    *(isa.R2UR, isa.R2UR_80, isa.S2UR, isa.CS2UR, isa.REDUX, isa.LDCU),
)
_MOVABLE = (isa.S2R, isa.S2UR, isa.LDC, isa.ULDC, isa.LDCU, isa.MOV, isa.VIADD, isa.IADD3)
_PREDICATES = set(range(isa.ALWAYS))
_CLOCKS = (0x50, isa.GLOBAL_TIMER)


class Kind(StrEnum):
    ENTRY = "entry"
    EXIT = "exit"
    BARRIER = "barrier"
    SPIN = "spin"  # the backward branch of a loop that waits


@dataclass(frozen=True)
class Site:
    kind: Kind
    offset: int  # of the instruction, from the start of its kernel
    declined: str | None = None


def find_entry_site(kernel: Kernel, code: Code, unsupported_reason: str | None) -> Site:
    """Prefers the second instruction, which leaves the first one's slot for a prefetch."""
    unsupported_reason = unsupported_reason or _check_entry(kernel, code)
    can_use_second = (
        not unsupported_reason
        and kernel.parameters
        and code.match_operations(*_MOVABLE)[1:2].any()
        and isa.SIZE not in kernel.pinned
        and not (code.match_operations(*isa.CONTROL_FLOW) & (code.branch_targets == 1)).any()
    )
    return Site(Kind.ENTRY, isa.SIZE if can_use_second else 0, unsupported_reason)


def _check_entry(kernel: Kernel, code: Code) -> str | None:
    if not isa.is_stack_pointer_load(code.arch, code[0]) or 0 in kernel.pinned:
        return "the kernel does not start by loading the stack pointer"
    if kernel.registers < _ENTRY_REGISTERS:
        return "the kernel has too few registers"
    if kernel.has_attribute(kernels.ENTRY_FRAGMENTS):
        return "the driver adds code of its own at the kernel's entry"
    if (code.match_operations(isa.BRA) & (code.branch_targets == 0)).any():
        return "the first instruction is the target of a branch"
    return None


def find_entry_resources(kernel: Kernel, code: Code) -> EntryResources | str:
    """The resources for hooks after the entry, or the reason why such hooks are unsupported."""
    if kernel.has_attribute(kernels.REGISTER_RESIZE):
        return "the kernel resizes its register file"
    if kernel.has_attribute(kernels.MBARRIER_OFFSETS) or code.match_operations(isa.WARPGROUP).any():
        return "the kernel has asynchronous regions (mbarrier, TMA or wgmma)"
    if kernel.stack_bytes or code.match_operations(isa.LDL, isa.STL).any() or _may_use_r1(code):
        return "the kernel uses its stack, so no register is free"
    if (code.match_operations(*_WRITES_UNIFORM) & (code.get_field(16, 8) < 4)).any():
        return "the kernel uses a uniform register below UR4"
    unused = _PREDICATES - _find_written_predicates(code)
    free = unused or _PREDICATES - _find_predicates_in_flight(code)
    if not free:
        return "an unfinished instruction may be using any of the predicates"
    has_calls = bool(code.match_operations(isa.CALL_ABSOLUTE).any())
    scoreboard = isa.get_write_scoreboard(code[0]) if has_calls else isa.NO_SCOREBOARD
    if has_calls and scoreboard == isa.NO_SCOREBOARD and code.operation[0] == isa.LDC:
        return "the load of the stack pointer cannot be waited for"
    return EntryResources(max(free), not unused, has_calls, scoreboard)


def find_later_sites(kernel: Kernel, code: Code, unsupported_reason: str | None) -> list[Site]:
    """Every site but the entry, in order. An `unsupported_reason` declines them all."""
    barriers = code.match_operations(isa.BAR) & (code.get_field(77, 2) != _BAR_ARRIVE)
    # A conditional exit is not a site: its hook would also slow every warp that continues.
    exits = code.match_operations(isa.EXIT) & (code.get_field(12, 4) == isa.ALWAYS)
    exits &= code.get_field(87, 4) == isa.ALWAYS
    masks = {Kind.EXIT: exits, Kind.BARRIER: barriers, Kind.SPIN: _find_spin_loops(code)}
    collective = _find_collectives(code)
    sites = []
    for kind, mask in masks.items():
        for index in np.flatnonzero(mask).tolist():
            offset = index * isa.SIZE
            if unsupported_reason:
                reason: str | None = unsupported_reason
            elif collective[index]:
                reason = "the instruction is inside a warp collective"
            elif offset in kernel.pinned:
                reason = "a relocation or an attribute refers to the instruction"
            else:
                reason = _check_movable(kind, code[index])
            sites.append(Site(kind, offset, reason))
    return sorted(sites, key=lambda site: site.offset)


def _check_movable(kind: Kind, instruction: int) -> str | None:
    if kind is Kind.BARRIER:
        if instruction >> 77 & 3 == _BAR_REDUCE:
            return "a later instruction fetches the barrier's result"
        return None if instruction & 0xFFF == _PLAIN_BAR else "the barrier takes a register"
    plain = isa.strip_schedule(instruction) & ~(0xF << 12 | 0xF << 87)  # without its two predicates
    if kind is Kind.SPIN:
        plain = isa.retarget_branch(90, plain, isa.SIZE)  # and without its target, in either layout
    return None if plain in (0x800 | isa.EXIT, _PLAIN_BRA) else "the instruction has modifiers"


def _may_use_r1(code: Code) -> bool:
    form = code.get_field(9, 3)
    has_register_b = (form == 1) | (code.operation >= isa.LD) & ~code.match_operations(isa.LDC)
    uses_r1 = (
        (code.get_field(16, 8) == 1)
        | (code.get_field(24, 8) == 1)
        | has_register_b & (code.get_field(32, 8) == 1)
    )
    uses_r1 |= (code.get_field(64, 8) == 1) & (code.operation < isa.UNIFORM.start)
    return bool(
        (uses_r1 & ~code.match_operations(isa.PLOP3, *isa.UNIFORM, *isa.CONTROL_FLOW))[1:].any()
    )


def _find_predicates_in_flight(code: Code) -> set[int]:
    """Predicates that a variable-latency instruction could still read or write during a stub."""
    is_variable_latency = ~code.match_operations(*_FIXED_LATENCY)
    operands = np.unique(
        code.get_field(81, 9)[is_variable_latency]
    ).tolist()  # two results and a source
    return {fields >> shift & 7 for fields in operands for shift in (0, 3, 6)}


def _find_written_predicates(code: Code) -> set[int]:
    """The predicates that `code` may write. All others are dead."""
    if code.match_operations(isa.R2P).any():
        return _PREDICATES
    return {
        fields >> shift & 7
        for fields in np.unique(code.get_field(81, 6)).tolist()
        for shift in (0, 3)
    }


def _find_collectives(code: Code) -> Mask:
    """The instructions from which an ENDCOLLECTIVE is reached before any WARPSYNC."""
    boundaries = np.flatnonzero(code.match_operations(isa.WARPSYNC, isa.ENDCOLLECTIVE))
    closes = np.append(code.operation[boundaries] == isa.ENDCOLLECTIVE, False)
    return closes[np.searchsorted(boundaries, np.arange(len(code)))]


def _find_spin_loops(code: Code) -> Mask:
    """The branches that close an empty loop, or a short one that polls memory or time."""
    polls = code.match_operations(isa.LD, isa.LDG) & np.isin(
        code.get_field(77, 4), (_STRONG_GPU, _STRONG_SYSTEM)
    )
    polls |= code.match_operations(isa.CS2R, isa.S2UR, isa.CS2UR) & np.isin(
        code.get_field(72, 8), _CLOCKS
    )
    polls |= code.match_operations(isa.NANOSLEEP)
    indices, target = np.arange(len(code)), code.branch_targets
    last_poll = np.maximum.accumulate(np.where(polls, indices, -1))
    spins: Mask = (
        code.match_operations(isa.BRA) & (target <= indices) & (target > indices - _MAX_SPIN_LENGTH)
    )
    spins &= (last_poll >= target) | (target == indices)
    # Every function ends in a branch to itself that is never reached.
    spins[np.flatnonzero(~code.match_operations(isa.NOP))[-1:]] = False
    return spins
