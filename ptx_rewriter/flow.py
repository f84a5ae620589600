"""Control-flow graphs, liveness and the call graph. A statement is identified by its index."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, KeysView, Mapping
from itertools import pairwise

from ptx_rewriter import lexer
from ptx_rewriter.syntax import JUMPS, Function, Instruction, Label, Module


def find_reachable[Node: Hashable](
    starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]
) -> KeysView[Node]:
    """`starts` and the nodes reachable from them, each ordered after one of its predecessors."""
    visited = dict.fromkeys(starts)
    pending = list(visited)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in visited:
                visited[node] = None
                pending.append(node)
    return visited.keys()


class ControlFlowGraph:
    """A function's control-flow graph. The index `end` represents the closing brace."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.end = len(function.statements)
        self.instructions: dict[int, Instruction] = {}
        self._labels: dict[tuple[str, int], int] = {}
        tables = {}
        for index, statement in enumerate(function.statements):
            if isinstance(statement, Instruction):
                self.instructions[index] = statement
            elif isinstance(statement, Label):
                self._labels[statement.name, statement.scope] = index
            elif statement.text.startswith(".branchtargets"):
                tables[index] = statement
        # The successors of each statement that does not just fall through.
        self.jumps: dict[int, list[int]] = {self.end: []}
        for index, instruction in self.instructions.items():
            if instruction.name in JUMPS:
                label = lexer.split(instruction.operand_text)[-1:]
                fall_through = [index + 1] if instruction.guard else []
                self.jumps[index] = self._resolve_labels(label, instruction.scope) + fall_through
        # `brx` has one edge to its table, and the table one to each target: a linear edge count.
        for index, table in tables.items():
            names = lexer.split(table.text)
            targets = (
                self._labels.values() if "<" in names else self._resolve_labels(names, table.scope)
            )
            self.jumps[index] = [*targets, index + 1]

    def _resolve_labels(self, labels: list[str], scope: int) -> list[int]:
        indices = []
        for name in labels:
            for outer in self.function.iterate_enclosing_scopes(scope):
                if (name, outer) in self._labels:
                    indices.append(self._labels[name, outer])
                    break
        return indices

    def get_successors(self, index: int) -> list[int]:
        return self.jumps.get(index, [index + 1])

    def find_reachable_after(
        self, starts: Iterable[int], stops: Collection[int] = ()
    ) -> KeysView[int]:
        """The statements reachable from `starts` without passing through one of `stops`."""
        first_successors = (
            successor for start in starts for successor in self.get_successors(start)
        )
        return find_reachable(
            first_successors, lambda index: () if index in stops else self.get_successors(index)
        )

    def compute_liveness[Node: Hashable](
        self,
        points: Collection[int],
        reads: Mapping[int, Iterable[Node]],
        overwrites: Mapping[int, Iterable[Node]],
    ) -> tuple[dict[int, int], list[Node]]:
        """The live nodes before each of `points` as bit masks, and the node of each bit."""
        after_jumps = (index + 1 for index in self.jumps)
        leaders = {0, self.end, *points, *self._labels.values(), *after_jumps}
        bits: dict[Node, int] = {}
        upward_exposed: dict[int, int] = {}
        written: dict[int, set[Node]] = {}
        successors: dict[int, list[int]] = {}
        predecessors: dict[int, list[int]] = {leader: [] for leader in leaders}
        for start, stop in pairwise(sorted(leaders)):
            upward_exposed[start], written[start] = 0, set()
            for index in range(start, stop):
                # Only values that cross a basic block boundary get a bit, to keep the masks short.
                for node in reads.get(index, ()):
                    if node not in written[start]:
                        upward_exposed[start] |= 1 << bits.setdefault(node, len(bits))
                written[start].update(overwrites.get(index, ()))
            successors[start] = self.get_successors(stop - 1)
            for successor in successors[start]:
                predecessors[successor].append(start)
        killed = {
            start: sum(1 << bits[node] for node in nodes if node in bits)
            for start, nodes in written.items()
        }
        return _solve_liveness(upward_exposed, killed, successors, predecessors), list(bits)


def _solve_liveness(
    upward_exposed: dict[int, int],
    killed: dict[int, int],
    successors: dict[int, list[int]],
    predecessors: dict[int, list[int]],
) -> dict[int, int]:
    live = dict.fromkeys(upward_exposed, 0)
    queued = set(upward_exposed)
    # In reverse order, so that acyclic code converges in one pass.
    pending = sorted(-start for start in queued)
    while pending:
        start = -heapq.heappop(pending)
        queued.remove(start)
        mask = 0
        for successor in successors[start]:
            mask |= live[successor]
        mask = upward_exposed[start] | (mask & ~killed[start])
        if mask != live[start]:
            live[start] = mask
            for predecessor in set(predecessors[start]) - queued:
                queued.add(predecessor)
                heapq.heappush(pending, -predecessor)
    return live


class CallGraph:
    """The call graph. An indirect call leads to INDIRECT, and that to every device function."""

    INDIRECT = "*"

    def __init__(self, module: Module) -> None:
        device_functions = [each.name for each in module.functions if not each.is_kernel]
        self.callees = {self.INDIRECT: device_functions}
        self.sites: dict[str, dict[int, str]] = {}
        for function in module.functions:
            self.sites[function.name] = {
                index: self.get_target(statement)
                for index, statement in enumerate(function.statements)
                if isinstance(statement, Instruction) and statement.name == "call"
            }
            self.callees[function.name] = sorted(set(self.sites[function.name].values()))
        self.callers: dict[str, list[str]] = {}
        for caller, callees in self.callees.items():
            for name in callees:
                self.callers.setdefault(name, []).append(caller)

    @classmethod
    def get_target(cls, call: Instruction) -> str:
        # An indirect call also names a prototype or a table of targets.
        names = [tokens for tokens in call.split_operands() if tokens[:1] != ["("]]
        return names[0][0] if len(names) == 1 and names[0] else cls.INDIRECT

    def find_callees(self, names: Iterable[str]) -> KeysView[str]:
        return find_reachable(names, lambda name: self.callees.get(name, ()))

    def find_callers(self, names: Iterable[str]) -> KeysView[str]:
        return find_reachable(names, lambda name: self.callers.get(name, ()))
