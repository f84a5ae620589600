"""Name resolution and register liveness for one function."""

from collections.abc import Collection
from typing import NamedTuple

from ptx_rewriter import lexer
from ptx_rewriter.flow import ControlFlowGraph
from ptx_rewriter.parser import parse_variables
from ptx_rewriter.syntax import Declaration, Instruction, Module, Variable

MODULE_SCOPE = -1
PARAMETER_SCOPE = -2

# These replace their first operand, unless it is an address. Any other instruction is assumed to
# read it as well, which at worst makes a dead register live.
_OVERWRITES_FIRST_OPERAND = frozenset(
    """abs activemask add addc and atom bfe bfi bfind bmsk brev clz cnot copysign cos createpolicy
    cvt cvta div dp2a dp4a elect ex2 fma fns isspacep ld ldmatrix ldu lg2 lop3 mad mad24 madc match
    max min mma mov movmatrix mul mul24 neg not or popc prmt rcp redux rem rsqrt sad selp set setp
    shf shfl shl shr sin slct sqrt sub subc suld szext tanh testp tex tld4 vote wmma xor""".split()  # noqa: SIM905
)


class Symbol(NamedTuple):
    """A name and its declaration. Two scopes can use one name for different things."""

    name: str
    scope: int
    variable: Variable


CARRY = Symbol("the carry flag", 0, Variable("", "reg", "carry", 1, 1, None))


class Use(NamedTuple):
    """An instruction, with the symbols in each of its operands."""

    instruction: Instruction
    tokens: list[list[str]]
    symbols: list[list[Symbol]]

    @property
    def has_result(self) -> bool:
        return self.tokens[0][:1] != ["["]

    @property
    def results(self) -> list[Symbol]:
        """The registers that it may write."""
        return _filter_registers(self.symbols[0]) if self.has_result else []

    @property
    def replaces_results(self) -> bool:
        instruction = self.instruction
        is_known = instruction.name in _OVERWRITES_FIRST_OPERAND or "red" in instruction.modifiers
        is_whole_register = not any(
            "." in token for token in self.tokens[0]
        )  # `v.x` is part of `v`
        return self.has_result and is_known and is_whole_register


def _filter_registers(symbols: list[Symbol]) -> list[Symbol]:
    return [symbol for symbol in symbols if symbol.variable.space == "reg"]


class SymbolTable:
    """The symbols that each instruction of a function refers to."""

    def __init__(self, module: Module, flow: ControlFlowGraph) -> None:
        self.flow = flow
        function = flow.function
        local_declarations = [s for s in function.statements if isinstance(s, Declaration)]
        spans = [(d.scope, d.start, d.end) for d in module.declarations + local_declarations]
        if function.parameter_span:
            spans.append((PARAMETER_SCOPE, *function.parameter_span))
        self._declared = {
            (variable.name, scope, variable.numbered is not None): variable
            for scope, start, end in spans
            for variable in parse_variables(module, start, end)
        }
        self.uses: dict[int, Use] = {}
        for index, instruction in flow.instructions.items():
            tokens = instruction.split_operands()
            symbols = [self._resolve_all(operand, instruction.scope) for operand in tokens]
            self.uses[index] = Use(instruction, tokens, symbols)

    def _resolve_all(self, tokens: list[str], scope: int) -> list[Symbol]:
        resolved = (self.resolve(token, scope) for token in tokens if lexer.is_name(token))
        return [symbol for symbol in resolved if symbol]

    def resolve(self, token: str, scope: int) -> Symbol | None:
        name = token.partition(".")[0]
        prefix = name.rstrip("0123456789")
        number = int(name[len(prefix) :]) if 0 < len(name) - len(prefix) < 10 else None
        for outer in (
            *self.flow.function.iterate_enclosing_scopes(scope),
            PARAMETER_SCOPE,
            MODULE_SCOPE,
        ):
            if variable := self._declared.get((name, outer, False)):
                return Symbol(name, outer, variable)
            variable = self._declared.get((prefix, outer, True))
            if variable and number is not None and number < (variable.numbered or 0):
                return Symbol(f"{prefix}{number}", outer, variable)
        return None

    def list_memory_variables(self) -> list[Symbol]:
        """The variables other than registers that the function references, in that order."""
        referenced = (s for use in self.uses.values() for operand in use.symbols for s in operand)
        return [symbol for symbol in dict.fromkeys(referenced) if symbol.variable.space != "reg"]

    def list_read_registers(self, use: Use) -> list[Symbol]:
        instruction = use.instruction
        operands = use.symbols[1:] if use.replaces_results else use.symbols
        read = [symbol for operand in operands for symbol in _filter_registers(operand)]
        if instruction.guard:
            read += self._resolve_all([instruction.guard.lstrip("!")], instruction.scope)
        return [*read, CARRY] if instruction.name in ("addc", "subc", "madc") else read

    def find_live_registers(self, points: Collection[int]) -> dict[int, list[Symbol]]:
        """The registers of the outermost scope whose values are still needed after each point."""
        reads = {index: self.list_read_registers(use) for index, use in self.uses.items()}
        overwrites = {
            index: use.results + ([CARRY] if "cc" in use.instruction.modifiers else [])
            for index, use in self.uses.items()
            if use.replaces_results and not use.instruction.guard
        }
        masks, symbol_by_bit = self.flow.compute_liveness(points, reads, overwrites)
        return {
            index: [
                symbol
                for symbol, bit in zip(symbol_by_bit, reversed(f"{masks[index]:b}"), strict=False)
                if bit == "1" and symbol.scope == 0
            ]
            for index in points
        }
