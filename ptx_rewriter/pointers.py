"""Decides which values are pointers. PTX has no pointer type, so this is inferred from their use.

The analysis builds a flow-insensitive graph with an edge wherever a pointer could pass from one
register to another. Scaling or widening ends a path, because only an index is scaled. A value is a
possible pointer if a path leads from it to the address of a global or generic access.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from enum import Enum, auto

from ptx_rewriter.addresses import LOADS, STORES, AddressAnalysis, Base
from ptx_rewriter.flow import CallGraph, find_reachable
from ptx_rewriter.registers import Symbol, SymbolTable, Use

_COPIES = frozenset({"mov", "selp", "slct", "shfl"})
_ARITHMETIC = frozenset(
    {"cvta", "add", "addc", "and", "or", "xor", "lop3", "min", "max", "bfi", "prmt"}
)
_NON_GLOBAL_SPACES = frozenset({"shared", "local", "const", "param"})
# The bracketed operand of these is a texture or surface handle, not an address.
_HANDLE_USERS = frozenset({"tex", "tld4", "txq", "suld", "sust", "sured", "suq"})


class _Node(Enum):
    """The graph's nodes other than registers, call arguments and the kernel's parameters.

    A device function's name is a node too, which stands for all its parameters and its result.
    """

    LOADED = auto()  # any value in global or constant memory
    PINNED = auto()  # a variable's address, or a parameter that is always pinned
    SAVED_MEMORY = auto()  # any value in shared or local memory


class PointerAnalysis:
    """Finds the parameters that are pointers, and the pointers that are loaded from memory."""

    def __init__(
        self, kernel: SymbolTable, callees: list[SymbolTable], addresses: AddressAnalysis
    ) -> None:
        self._kernel, self._addresses = kernel, addresses
        self._successors: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._predecessors: dict[Hashable, list[Hashable]] = defaultdict(list)
        self._dereferenced: set[Hashable] = set()
        self._handles: set[Hashable] = set()
        self._has_saved_memory = any(
            symbol.variable.space in ("shared", "local")
            for function in (kernel, *callees)
            for symbol in function.list_memory_variables()
        )
        for function in (kernel, *callees):
            for use in function.uses.values():
                self._add_instruction(function, use)
        pointers = find_reachable(
            self._dereferenced | self._handles, self._predecessors.__getitem__
        )
        self._loaded_pointers = pointers & self._find_derived([_Node.LOADED])

    @property
    def saves_loaded_pointer(self) -> bool:
        """Whether shared or local memory may hold a pointer that was loaded from global memory."""
        return _Node.SAVED_MEMORY in self._loaded_pointers

    def is_loaded_pointer(self, register: Symbol) -> bool:
        """Whether the kernel's `register` may hold a pointer that was loaded from global memory."""
        return (self._kernel, register) in self._loaded_pointers

    def is_pointer(self, parameter: Base) -> bool:
        """Whether some address can come from `parameter` alone. In `a + b`, either may be the
        pointer, so that proves nothing."""
        candidates = self._dereferenced.intersection(self._find_derived([parameter]))
        others = [_Node.LOADED, _Node.PINNED, *(self._addresses.parameters - {parameter})]
        return bool(candidates and candidates.difference(self._find_derived(others)))

    def _find_derived(self, sources: Iterable[Hashable]) -> set[Hashable]:
        return set(find_reachable(sources, self._successors.__getitem__))

    def _add_edges(self, sources: Iterable[Hashable], targets: list[Hashable]) -> None:
        for source in sources:
            self._successors[source] += targets
            for target in targets:
                self._predecessors[target].append(source)

    def _add_instruction(self, function: SymbolTable, use: Use) -> None:
        name, modifiers = use.instruction.name, use.instruction.modifiers
        spaces = {modifier.partition("::")[0] for modifier in modifiers}
        spaces &= _NON_GLOBAL_SPACES | {"global"}
        operands = [
            [self._get_node(function, symbol) for symbol in operand] for operand in use.symbols
        ]
        results = [self._get_node(function, register) for register in use.results]
        values: list[Hashable] = []
        for index, (tokens, nodes) in enumerate(zip(use.tokens, operands, strict=True)):
            if tokens[:1] != ["["]:
                values += nodes if index else []
            elif name in _HANDLE_USERS:
                self._handles.update(nodes[:1])
            elif "global" in spaces or not spaces:
                self._dereferenced.update(nodes)
        if name == "cvta" and modifiers[:2] == ("to", "global"):
            self._dereferenced.update(values)

        if name == "call":
            self._add_call(function, use)
        elif name == "cp":
            self._add_edges([_Node.LOADED], self._list_saved_memory(spaces))
        if name in STORES:
            self._add_edges(values, self._list_memory(function, use.symbols[0], spaces))
        if name in LOADS and len(operands) > 1:
            self._add_load(function, use, spaces, results)
        for nodes in _select_pointer_operands(use, operands):
            self._add_edges(nodes, results)

    def _add_call(self, function: SymbolTable, use: Use) -> None:
        callee = CallGraph.get_target(use.instruction)
        for index, symbols in enumerate(use.symbols):
            nodes = [self._get_node(function, symbol) for symbol in symbols]
            if index:
                self._add_edges(nodes, [callee])
            else:
                # A result in a register is not traced into the callee, so it may be anything.
                self._add_edges([_Node.LOADED if use.results else callee], nodes)

    def _add_load(
        self, function: SymbolTable, use: Use, spaces: set[str], results: list[Hashable]
    ) -> None:
        if function is not self._kernel or not self._addresses.reads_parameter(use):
            self._add_edges(self._list_memory(function, use.symbols[1], spaces), results)
            if not spaces or not spaces.isdisjoint({"global", "const"}):
                self._add_edges([_Node.LOADED], results)
        elif (loaded := self._addresses.list_loaded_parameters(use)) is None:
            self._add_edges([_Node.PINNED], results)
        else:
            for register, parameter in loaded:
                self._add_edges([parameter], [(function, register)])

    def _list_memory(
        self, function: SymbolTable, address: list[Symbol], spaces: set[str]
    ) -> list[Hashable]:
        """The nodes, other than global memory, that an access to `address` may refer to."""
        if "param" not in spaces:
            return self._list_saved_memory(spaces)
        arguments = [(function, symbol) for symbol in address if _is_call_argument(symbol)]
        return [*arguments] or [function.flow.function.name]

    def _list_saved_memory(self, spaces: set[str]) -> list[Hashable]:
        may_be_saved = not spaces or not spaces.isdisjoint({"shared", "local"})
        return [_Node.SAVED_MEMORY] if may_be_saved and self._has_saved_memory else []

    def _get_node(self, function: SymbolTable, symbol: Symbol) -> Hashable:
        if symbol.variable.space != "reg" and not _is_call_argument(symbol):
            return _Node.PINNED
        return (function, symbol) if symbol.scope >= 0 else function.flow.function.name


def _is_call_argument(symbol: Symbol) -> bool:
    return symbol.variable.space == "param" and symbol.scope >= 0


def _select_pointer_operands(use: Use, operands: list[list[Hashable]]) -> Iterator[list[Hashable]]:
    """The source operands whose pointer, if they hold one, is still a pointer in the result."""
    name, modifiers = use.instruction.name, use.instruction.modifiers
    if name in _COPIES:
        yield from operands[1:]
    elif any(modifier.startswith(("f", "bf")) for modifier in modifiers):
        return
    elif name in _ARITHMETIC:
        yield from operands[1:]
    elif name in ("sub", "subc") or (name == "cvt" and modifiers[-1:] in (("u64",), ("s64",))):
        yield from operands[1:2]
    elif name in ("mad", "madc"):
        yield from operands[3:]
