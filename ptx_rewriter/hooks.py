"""Puts hooks into every kernel of a module.

A hook reads one control word in device memory and continues, waits or traps. An uncached read by
every warp at every hook would serialise on one L2 cache line, so reads are rate-limited:

- At entry a warp reads it through L1, which is empty when a launch begins. Only the warps that
  start in one sixteenth of the time bypass L1. A warp that reads a command executes a fence, which
  invalidates its SM's L1, so every warp that starts there later reads the command too.
- At any other hook a warp reads it only if POLL_INTERVAL_CYCLES have passed since its last read.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

from ptx_rewriter import sites
from ptx_rewriter.flow import CallGraph
from ptx_rewriter.hazards import HazardAnalysis
from ptx_rewriter.parser import parse
from ptx_rewriter.report import KernelReport, Kind, Site
from ptx_rewriter.syntax import Edit, Function, Module, sanitize_text, wrap_in_guard


class Control(IntEnum):
    """The values of the 32-bit control word."""

    RUN = 0
    PAUSE = 1
    END = 2  # trap, so that an interrupted kernel cannot appear to have completed


Level = Literal["entry", "all"]


@dataclass(frozen=True)
class Instrumented:
    ptx: str
    kernels: list[KernelReport]


POLL_INTERVAL_CYCLES = 1 << 16  # about 35 µs; an uncached read costs about 1% of that
_SAMPLE_MASK = 0x7800  # these bits of the clock are zero for 2,048 cycles in every 32,768
_SLEEP_NANOSECONDS = 10_000

_LAST_POLL_REGISTER = "%__hook_polled"
_TEMPORARIES = ".reg .b64 %__hook_address; .reg .b32 %__hook_word; .reg .pred %__hook_p;"


class _HookCode(NamedTuple):
    entry: str
    device_entry: str
    poll: str


def _generate_code(module: Module, control_address: int) -> _HookCode:
    can_sleep = module.architecture >= 70 and module.version >= (6, 3)
    sleep = f"\n\tnanosleep.u32 {_SLEEP_NANOSECONDS};" if can_sleep else ""
    execute_command = f"""ld.volatile.global.u32 %__hook_word, [%__hook_address];
\tsetp.eq.u32 %__hook_p, %__hook_word, {Control.RUN};
\t@%__hook_p bra $__hook_obeyed;
$__hook_obey:
\tmembar.gl;
\tsetp.eq.u32 %__hook_p, %__hook_word, {Control.END};
\t@%__hook_p trap;
\tsetp.ne.u32 %__hook_p, %__hook_word, {Control.PAUSE};
\t@%__hook_p bra $__hook_obeyed;{sleep}
\tld.volatile.global.u32 %__hook_word, [%__hook_address];
\tbra $__hook_obey;
$__hook_obeyed:
\tmov.u32 {_LAST_POLL_REGISTER}, %clock;
$__hook_done:
\t}}"""
    entry = f"""
\t.reg .b32 {_LAST_POLL_REGISTER};
\t{{ {_TEMPORARIES}
\tmov.u64 %__hook_address, {control_address:#x};
\tmov.u32 {_LAST_POLL_REGISTER}, %clock;
\tand.b32 %__hook_word, {_LAST_POLL_REGISTER}, {_SAMPLE_MASK:#x};
\tsetp.eq.u32 %__hook_p, %__hook_word, 0;
\tld.global.ca.u32 %__hook_word, [%__hook_address];
\tsetp.ne.or.u32 %__hook_p, %__hook_word, {Control.RUN}, %__hook_p;
\t@!%__hook_p bra $__hook_done;
\t{execute_command}"""
    # A device function does not know its caller's last poll time, so its first hook always polls.
    device_entry = f"""
\t.reg .b32 {_LAST_POLL_REGISTER};
\tmov.u32 {_LAST_POLL_REGISTER}, %clock;
\tsub.u32 {_LAST_POLL_REGISTER}, {_LAST_POLL_REGISTER}, {POLL_INTERVAL_CYCLES};"""
    poll = f"""{{ {_TEMPORARIES}
\tmov.u32 %__hook_word, %clock;
\tsub.u32 %__hook_word, %__hook_word, {_LAST_POLL_REGISTER};
\tsetp.lt.u32 %__hook_p, %__hook_word, {POLL_INTERVAL_CYCLES};
\t@%__hook_p bra $__hook_done;
\tmov.u64 %__hook_address, {control_address:#x};
\t{execute_command}
\t"""
    return _HookCode(entry, device_entry, poll)


def instrument(source: str | bytes, control_address: int, level: Level = "all") -> Instrumented:
    """Adds hooks that act on the `Control` value in the word of device memory at `control_address`.

    The word must stay mapped while the module is loaded.
    """
    if not 0 < control_address < 1 << 64 or control_address % 4:
        raise ValueError(f"control_address {control_address:#x} is not an aligned 32-bit word")
    if level not in ("entry", "all"):
        raise ValueError(f"level must be 'entry' or 'all', not {level!r}")
    module = parse(source)
    hazards = HazardAnalysis(module)
    code = _generate_code(module, control_address)
    plans = {
        function.name: list(_plan_sites(module, function, hazards, level))
        for function in module.functions
    }
    edits = [
        edit
        for function in module.functions
        for edit in _generate_edits(function, plans[function.name], code)
    ]
    return Instrumented(
        sanitize_text(module.render(edits)), _create_reports(module, plans, hazards.calls)
    )


class _PlannedSite(NamedTuple):
    kind: Kind
    offset: int
    guard: str | None
    unsupported_reason: str | None


def _plan_sites(
    module: Module, function: Function, hazards: HazardAnalysis, level: Level
) -> Iterator[_PlannedSite]:
    unsupported_reason = None
    if module.address_size != 64:
        unsupported_reason = "the module does not use 64-bit addresses"
    elif module.version < (2, 0) or module.architecture < 20:
        unsupported_reason = "the module is for a GPU older than sm_20"
    elif module.text.find(_LAST_POLL_REGISTER, function.body_start, function.end) >= 0:
        unsupported_reason = "the function has hooks already"
    if function.is_kernel:
        yield _PlannedSite(Kind.ENTRY, function.body_start, None, unsupported_reason)
    if level == "entry":
        return
    flow = hazards.flows[function.name]
    kinds = sites.find_sites(flow)
    reasons = hazards.find_reasons(function.name, kinds)
    for index, kind in sorted(kinds.items()):
        instruction = flow.instructions.get(index)
        offset, guard = (
            (instruction.start, instruction.guard) if instruction else (function.end - 1, None)
        )
        yield _PlannedSite(kind, offset, guard, unsupported_reason or reasons.get(index))


def _generate_edits(
    function: Function, plan: list[_PlannedSite], code: _HookCode
) -> Iterator[Edit]:
    accepted = [site for site in plan if not site.unsupported_reason]
    if accepted and accepted[0].kind is not Kind.ENTRY:
        yield Edit(function.body_start, function.body_start, code.device_entry)
    for kind, offset, guard, _ in accepted:
        text = code.entry if kind is Kind.ENTRY else code.poll
        # An exit with a false guard is not an exit. Other sites are valid whatever their guard.
        yield Edit(
            offset, offset, wrap_in_guard(guard, text) if guard and kind is Kind.EXIT else text
        )


def _create_reports(
    module: Module, plans: dict[str, list[_PlannedSite]], calls: CallGraph
) -> list[KernelReport]:
    lines = module.get_line_numbers(site.offset for plan in plans.values() for site in plan)
    function_sites = {
        name: [Site(site.kind, name, lines[site.offset], site.unsupported_reason) for site in plan]
        for name, plan in plans.items()
    }
    reports = []
    for kernel in module.kernels:
        names = calls.find_callees([kernel.name])
        kernel_sites = [site for name in names for site in function_sites.get(name, ())]
        reports.append(KernelReport.from_sites(kernel.name, kernel_sites))
    return reports
