"""Finds the registers that hold addresses, so that a saved state can be relocated.

Buffers, variables and the generic windows of shared and local memory (the *bases*) can all have
other addresses when a kernel resumes. A register is modelled as a linear combination of bases plus
an offset, and only the offset is saved. If a register depends on a base non-linearly, or an address
is stored to memory, the base is *pinned*: the kernel resumes only if the base is unchanged.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ptx_rewriter import lexer
from ptx_rewriter.flow import find_reachable
from ptx_rewriter.registers import PARAMETER_SCOPE, Symbol, SymbolTable, Use


class Base(NamedTuple):
    """A "parameter" (some bytes of one), the address of a "variable", or a space's "window"."""

    kind: str
    name: str
    space: str = ""
    offset: int = 0
    size: int = 8

    def __str__(self) -> str:
        if self.kind == "parameter":
            return f"argument {self.name}" + (f" (byte {self.offset})" if self.offset else "")
        subject = self.name if self.kind == "variable" else f"{self.name} memory"
        return f"the address of {subject}"


# Each base's coefficient, or None if the value depends on that base non-linearly.
Value = dict[Base, int | None]

_INTEGERS = frozenset(f"{kind}{bits}" for kind in "bsu" for bits in (32, 64))
_LINEAR_MODIFIERS = _INTEGERS | {"lo", "wide"}
LOADS = frozenset({"ld", "ldu", "ldmatrix", "atom", "wmma"})
STORES = frozenset({"st", "stmatrix", "atom", "red", "sust"})


def get_variable_base(symbol: Symbol) -> Base:
    return Base("variable", symbol.name, symbol.variable.space)


def _get_element_size(use: Use) -> int:
    """The bytes in one lane of the instruction's type, or 0 if it has no type of up to 64 bits."""
    widths = (modifier[1:] for modifier in use.instruction.modifiers)
    return next((int(width) // 8 for width in widths if width in ("8", "16", "32", "64")), 0)


def _make_opaque(*values: Value) -> Value:
    return {base: None for value in values for base in value}


def _add_values(left: Value, right: Value, sign: int = 1) -> Value:
    total: Value = {}
    for base in left | right:
        augend, addend = left.get(base, 0), right.get(base, 0)
        total[base] = None if augend is None or addend is None else augend + sign * addend
    return {base: coefficient for base, coefficient in total.items() if coefficient != 0}


def _merge_values(left: Value, right: Value) -> Value:
    return {
        base: left.get(base) if left.get(base) == right.get(base) else None for base in left | right
    }


class AddressAnalysis:
    """A flow-insensitive analysis that computes one `Value` for each register."""

    def __init__(self, symbols: SymbolTable, calls_keep_addresses: bool) -> None:
        self._symbols = symbols
        self._values: dict[Symbol, Value] = {}
        self._writers: dict[Symbol, list[Use]] = {}
        for use in symbols.uses.values():
            for result in use.results:
                self._writers.setdefault(result, []).append(use)
        self.parameters: set[Base] = set()
        self._propagate()
        self.pinned = {base for base in self.parameters if base.size < 8}
        for use in symbols.uses.values():
            self.pinned.update(self._find_escaping_bases(use, calls_keep_addresses))
            self.pinned.update(self._find_indexed_parameters(use))

    def compute_relocation(self, register: Symbol) -> dict[Base, int]:
        """The coefficients of the bases in `register`. Pins each base that has no coefficient."""
        value = self._values.get(register, {})
        if register.variable.type not in _INTEGERS:
            value = _make_opaque(value)
        self.pinned.update(base for base, coefficient in value.items() if coefficient is None)
        return {base: coefficient for base, coefficient in value.items() if coefficient is not None}

    def _propagate(self) -> None:
        uses = self._symbols.uses
        readers: dict[Symbol, list[int]] = {}
        for index, use in uses.items():
            for register in self._symbols.list_read_registers(use):
                readers.setdefault(register, []).append(index)
        # In control-flow order, so that a register's definition is visited before its uses.
        reachable = find_reachable([0], self._symbols.flow.get_successors)
        order = {index: rank for rank, index in enumerate(reachable)}
        pending = set(uses)
        while pending:
            batch, pending = sorted(pending & order.keys(), key=order.__getitem__), set()
            for index in batch:
                pending.discard(index)
                for register, value in self._evaluate_results(uses[index]):
                    old = self._values.get(register)
                    new = value if old is None else _merge_values(old, value)
                    self._values[register] = new
                    if new != (old or {}):
                        pending.update(readers.get(register, ()))

    def _get_symbol_value(self, symbol: Symbol) -> Value:
        space = symbol.variable.space
        if space == "reg":
            return self._values.get(symbol, {})
        is_call_argument = space == "param" and symbol.scope != PARAMETER_SCOPE
        return {} if is_call_argument else {get_variable_base(symbol): 1}

    def _get_operand_value(self, symbols: list[Symbol]) -> Value:
        values = [self._get_symbol_value(symbol) for symbol in symbols]
        return values[0] if len(values) == 1 else _make_opaque(*values)

    def _evaluate_results(self, use: Use) -> Iterable[tuple[Symbol, Value]]:
        results = [result for result in use.results if result.variable.type != "pred"]
        if results and (loaded := self.list_loaded_parameters(use)) is not None:
            self.parameters.update(base for _, base in loaded)
            return [(register, {base: 1} if base.size == 8 else {}) for register, base in loaded]
        value = self._evaluate(use) if results else {}
        return [(r, value if use.replaces_results else _make_opaque(value)) for r in results]

    def _evaluate(self, use: Use) -> Value:
        name, modifiers = use.instruction.name, use.instruction.modifiers
        sources = [self._get_operand_value(symbols) for symbols in use.symbols[1:]]
        if name in LOADS and use.tokens[1:] and use.tokens[1][:1] == ["["]:
            return {}  # `_find_indexed_parameters` pins what this may load from a parameter
        if name == "cvta" and len(sources) == 1 and len(modifiers) > 1:
            space = modifiers[-2].partition("::")[0]
            window: Value = {} if space == "global" else {Base("window", space): 1}
            return _add_values(sources[0], window, -1 if "to" in modifiers else 1)
        if not _LINEAR_MODIFIERS.issuperset(modifiers) or "{" in use.instruction.operand_text:
            return _make_opaque(*sources)
        match name, sources:
            case "mov", [source]:
                return source
            case "add" | "sub", [left, right]:
                return _add_values(left, right, -1 if name == "sub" else 1)
            case "mad", [left, right, addend]:
                return _add_values(_make_opaque(left, right), addend)
            case "selp", [left, right, _]:
                return _merge_values(left, right)
            case "cvt", [source]:
                # Widening is linear only without 32-bit overflow, as in shared and local addresses.
                is_32_bit_space = all(
                    base.space in ("shared", "local") and coefficient == 1
                    for base, coefficient in source.items()
                )
                widens = [modifier[1:] for modifier in modifiers] == ["64", "32"]
                return source if is_32_bit_space or not widens else _make_opaque(source)
        return _make_opaque(*sources)

    def reads_parameter(self, use: Use) -> bool:
        """Whether `use` loads from a kernel parameter, at any offset."""
        return bool(self._list_accessed_parameters(use))

    def list_loaded_parameters(self, use: Use) -> list[tuple[Symbol, Base]] | None:
        """Each result and its source, if `use` loads from a constant offset in a parameter."""
        instruction = use.instruction
        if instruction.name != "ld" or len(use.symbols) != 2 or len(use.symbols[1]) != 1:
            return None
        parameter = self._resolve_parameter(use.symbols[1][0])
        tail = use.tokens[1][2:-1]
        offset = lexer.parse_integer(tail[1]) if len(tail) == 2 and tail[0] == "+" else None
        size = _get_element_size(use)
        vector = any(result.variable.lanes > 1 for result in use.results)
        if not parameter or (tail and offset is None) or not size or vector:
            return None
        loaded = []
        lanes = [token for token in use.tokens[0] if token not in "{,}"]
        for lane, token in enumerate(lanes):
            if register := self._symbols.resolve(token, instruction.scope):
                base = Base("parameter", parameter, "", (offset or 0) + lane * size, size)
                loaded.append((register, base))
        return loaded

    def _resolve_parameter(self, symbol: Symbol) -> str | None:
        """The parameter that `symbol` is, or whose address is the only value of `symbol`."""
        match self._writers.get(symbol):
            case [Use(instruction, [_, [_]], [_, [source]])] if instruction.name == "mov":
                symbol = source
        return symbol.name if symbol.scope == PARAMETER_SCOPE else None

    def _list_accessed_parameters(self, use: Use) -> list[Base]:
        if use.instruction.name not in LOADS or len(use.symbols) < 2:
            return []
        return [base for base in self._get_operand_value(use.symbols[1]) if base.space == "param"]

    def _split_parameter(self, base: Base, element_size: int = 8) -> list[Base]:
        """All of the parameter at `base`, as elements and then any remaining single bytes."""
        symbol = self._symbols.resolve(base.name, 0) if base.space == "param" else None
        size = symbol.variable.size if symbol else 0
        end = size - size % element_size
        parts = [(offset, element_size) for offset in range(0, end, element_size)]
        parts += [(offset, 1) for offset in range(end, size)]
        return [Base("parameter", base.name, "", *part) for part in parts]

    def _find_indexed_parameters(self, use: Use) -> Iterable[Base]:
        """What `use` may load from a variable offset in a parameter. All of it is pinned."""
        if self.list_loaded_parameters(use) is None:
            for base in self._list_accessed_parameters(use):
                yield from self._split_parameter(base, _get_element_size(use) or 8)

    def _find_escaping_bases(self, use: Use, calls_keep_addresses: bool) -> Iterable[Base]:
        name, modifiers = use.instruction.name, use.instruction.modifiers
        is_call_argument = name == "call" or (
            name == "st" and any(m.startswith("param") for m in modifiers)
        )
        if not (calls_keep_addresses if is_call_argument else name in STORES):
            return
        for tokens, symbols in zip(use.tokens, use.symbols, strict=True):
            if tokens[:1] != ["["]:
                for base in self._get_operand_value(symbols):
                    yield base
                    yield from self._split_parameter(base)
