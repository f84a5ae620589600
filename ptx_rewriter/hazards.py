"""The positions where code must not be inserted, each with its reason."""

from collections.abc import Collection

from ptx_rewriter import lexer
from ptx_rewriter.flow import CallGraph, ControlFlowGraph, find_reachable
from ptx_rewriter.syntax import Instruction, Module

WGMMA = "a wgmma may be in flight"
BULK_COPY = "a bulk copy (TMA) may be in flight"
MBARRIER = "work tracked by an mbarrier may be in flight"
CLUSTER = "it is between the two halves of a cluster barrier"
CALLEE = "a function called earlier may have left asynchronous work in flight"
CALLER = "its function may be called with asynchronous work in flight"
FUSION = "it would separate a multiply from an add that ptxas may fuse, and change the rounding"

_ASYNCHRONOUS = frozenset({"wgmma", "cp", "mbarrier", "tcgen05", "barrier"})
_FLOATS = frozenset({"f16", "f16x2", "bf16", "bf16x2", "f32", "f32x2", "f64"})
_ROUNDINGS = frozenset({"rn", "rz", "rm", "rp"})


def _get_opened_hazard(instruction: Instruction) -> str | None:
    name, modifiers = instruction.name, instruction.modifiers
    if name == "wgmma" and ("fence" in modifiers or "mma_async" in modifiers):
        return WGMMA
    if "bulk_group" in modifiers:
        return BULK_COPY
    # Any warp may signal an mbarrier, so one thread's path cannot prove that the work has ended.
    if name in ("mbarrier", "tcgen05") or any(
        modifier.startswith("mbarrier") for modifier in modifiers
    ):
        return MBARRIER
    if modifiers[:2] == ("cluster", "arrive"):
        return CLUSTER
    return None


def _get_closed_hazard(instruction: Instruction) -> str | None:
    name, modifiers = instruction.name, instruction.modifiers
    if instruction.guard:
        return None
    if "wait_group" in modifiers and instruction.split_operands() == [["0"]]:
        return WGMMA if name == "wgmma" else BULK_COPY if "bulk" in modifiers else None
    return CLUSTER if modifiers[:2] == ("cluster", "wait") else None


def _find_hazard_regions(flow: ControlFlowGraph) -> dict[int, str]:
    candidates = [
        (index, instruction)
        for index, instruction in flow.instructions.items()
        if instruction.name in _ASYNCHRONOUS
    ]
    if not candidates:
        return {}
    opens = {index: _get_opened_hazard(instruction) for index, instruction in candidates}
    closes = {index: _get_closed_hazard(instruction) for index, instruction in candidates}
    hazards: dict[int, str] = {}
    for reason in (CLUSTER, MBARRIER, BULK_COPY, WGMMA):
        starts = [index for index in opens if opens[index] == reason]
        stops = {index for index in closes if closes[index] == reason}
        hazards |= dict.fromkeys(flow.find_reachable_after(starts, stops), reason)
    return hazards


class HazardAnalysis:
    """The control-flow graph of every function of a module, and its unsafe statements."""

    def __init__(self, module: Module) -> None:
        self.calls = calls = CallGraph(module)
        self.flows = {function.name: ControlFlowGraph(function) for function in module.functions}
        self._in_flight = {name: _find_hazard_regions(flow) for name, flow in self.flows.items()}
        asynchronous = calls.find_callers(
            name for name, hazards in self._in_flight.items() if hazards
        )
        called_in_flight: list[str] = []
        for name, flow in self.flows.items():
            sites = calls.sites[name]
            after_call = flow.find_reachable_after(
                index for index, target in sites.items() if target in asynchronous
            )
            hazards = self._in_flight[name] = (
                dict.fromkeys(after_call, CALLEE) | self._in_flight[name]
            )
            called_in_flight += (target for index, target in sites.items() if index in hazards)
        self._called_in_flight = calls.find_callees(called_in_flight)

    def find_reasons(self, name: str, points: Collection[int]) -> dict[int, str]:
        """The reason for each of `points` in the function `name` that is unsafe."""
        if name in self._called_in_flight:
            return dict.fromkeys(points, CALLER)
        flow, hazards = self.flows[name], self._in_flight[name]
        reasons = {index: hazards[index] for index in points if index in hazards}
        # A jump already ends a basic block, so a hook there prevents no fusion.
        splits = [index for index in points if index not in hazards and index not in flow.jumps]
        return reasons | dict.fromkeys(_find_fusion_splits(flow, splits), FUSION)


def _find_fusion_splits(flow: ControlFlowGraph, points: Collection[int]) -> list[int]:
    """Those of `points` at which an unrounded product is live and later feeds an unrounded add.

    ptxas fuses such a pair within a basic block, even across a barrier, and never across a branch.
    """
    if not points:
        return []
    multiplies: list[int] = []
    adds: list[int] = []
    copies: list[int] = []
    for index, instruction in flow.instructions.items():
        name, modifiers = instruction.name, instruction.modifiers
        if name in ("mov", "neg"):
            copies.append(index)
        elif (
            name in ("mul", "div", "add", "sub")  # an approximate division ends in a multiply
            and not _FLOATS.isdisjoint(modifiers)
            and _ROUNDINGS.isdisjoint(modifiers)
        ):
            (adds if name in ("add", "sub") else multiplies).append(index)
    if not multiplies or not adds:
        return []

    results, sources = {}, {}
    for index in multiplies + adds + copies:
        results[index], sources[index] = lexer.split_result_and_sources(
            flow.instructions[index].operand_text
        )
    copied_to: dict[str, list[str]] = {}
    copied_from: dict[str, list[str]] = {}
    for index in copies:
        for source in sources[index]:
            copied_to.setdefault(source, []).extend(results[index])
        for result in results[index]:
            copied_from.setdefault(result, []).extend(sources[index])
    products = find_reachable(
        (name for index in multiplies for name in results[index]),
        lambda name: copied_to.get(name, ()),
    )
    addends = find_reachable(
        (name for index in adds for name in sources[index]), lambda name: copied_from.get(name, ())
    )
    readers = adds + [index for index in copies if not addends.isdisjoint(results[index])]
    reads = {index: [name for name in sources[index] if name in products] for index in readers}
    overwrites = {index: results[index] for index in results if not flow.instructions[index].guard}
    live, _ = flow.compute_liveness(points, reads, overwrites)
    return [index for index in points if live[index]]
