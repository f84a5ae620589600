"""Finds where hooks go: a kernel's entry, its exits, barriers and spin loops."""

from itertools import accumulate

from ptx_rewriter.flow import ControlFlowGraph
from ptx_rewriter.report import Kind
from ptx_rewriter.syntax import Instruction

_UNCACHED_MODIFIERS = frozenset({"volatile", "relaxed", "acquire", "cv", "mmio"})


def is_barrier(instruction: Instruction) -> bool:
    """Whether `instruction` arrives at a barrier at which the thread will wait.

    If one thread pauses just before it, no thread of the block can pass the barrier.
    """
    if instruction.name not in ("bar", "barrier") or "warp" in instruction.modifiers:
        return False
    return ("cluster" in instruction.modifiers) == ("arrive" in instruction.modifiers)


def is_polling_read(instruction: Instruction) -> bool:
    """Whether `instruction` is a read that observes writes by other blocks or the host."""
    name, modifiers = instruction.name, instruction.modifiers
    is_uncached = name == "atom" or (name == "ld" and not _UNCACHED_MODIFIERS.isdisjoint(modifiers))
    return is_uncached and not any(modifier.startswith("shared") for modifier in modifiers)


def find_sites(flow: ControlFlowGraph) -> dict[int, Kind]:
    """The statements before which a hook is inserted. The entry is not a statement."""
    is_kernel = flow.function.is_kernel
    sites, reads = {}, []
    for index, instruction in flow.instructions.items():
        name = instruction.name
        if name == "exit" or (name == "ret" and is_kernel):
            sites[index] = Kind.EXIT
        elif name in ("ld", "atom"):
            if is_polling_read(instruction):
                reads.append(index)
        elif is_barrier(instruction):
            sites[index] = Kind.BARRIER
    if is_kernel and reaches_closing_brace(flow):
        sites[flow.end] = Kind.EXIT
    return dict.fromkeys(_find_spin_loops(flow, reads), Kind.SPIN) | sites


def reaches_closing_brace(flow: ControlFlowGraph) -> bool:
    last = max(flow.instructions, default=None)
    if last is None or flow.instructions[last].falls_through:
        return True
    return any(target > last for targets in flow.jumps.values() for target in targets)


def _find_spin_loops(flow: ControlFlowGraph, reads: list[int]) -> list[int]:
    """The last of `reads` before each backward branch that spans it: one per loop."""
    if not reads:
        return []
    read_indices = set(reads)
    latest_read = list(
        accumulate((index if index in read_indices else -1 for index in range(flow.end)), max)
    )
    return [
        latest_read[index]
        for index, targets in flow.jumps.items()
        if any(target <= index and target <= latest_read[index] for target in targets)
    ]
