"""The syntax tree. Each node holds its source span, so unedited text is rendered unchanged."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ptx_rewriter import lexer

JUMPS = frozenset({"bra", "brx", "ret", "exit", "trap"})


@dataclass(slots=True)
class Instruction:
    """`@!p ld.global.u32 a, [b];` has guard "!p", name "ld" and modifiers ("global", "u32")."""

    start: int
    end: int
    guard: str | None
    name: str
    modifiers: tuple[str, ...]
    operand_text: str
    scope: int

    @property
    def falls_through(self) -> bool:
        return self.guard is not None or self.name not in JUMPS

    def split_operands(self) -> list[list[str]]:
        """Each operand's tokens."""
        operands: list[list[str]] = [[]]
        depth = 0
        for token in lexer.split(self.operand_text):
            if token == "," and not depth:
                operands.append([])
                continue
            if token in "([{":
                depth += 1
            elif token in ")]}":
                depth -= 1
            operands[-1].append(token)
        return operands


@dataclass(slots=True)
class Label:
    start: int
    end: int
    name: str
    scope: int


class Variable(NamedTuple):
    """One declared name. `%r<8>` is "%r", numbered up to 8. An unsized array has 0 elements."""

    name: str
    space: str
    type: str
    lanes: int
    elements: int
    numbered: int | None

    @property
    def bits(self) -> int:
        """The width of one lane. A predicate or an opaque type has none."""
        width, _, packed = self.type.lstrip("bfsu").partition("x")
        return int(width) * int(packed or 1) if width.isdigit() else 0

    @property
    def size(self) -> int:
        return self.bits // 8 * self.lanes * self.elements


@dataclass(slots=True)
class Declaration:
    """A statement that begins with a directive: `.reg`, `.shared`, `.pragma` and so on."""

    start: int
    end: int
    text: str
    scope: int


Statement = Instruction | Label | Declaration


@dataclass(slots=True)
class Function:
    """A kernel or a device function, with its body as a flat list.

    Each pair of braces is a numbered scope. The body is scope 0, and `parents[n]` encloses scope n.
    """

    name: str
    is_kernel: bool
    start: int
    name_end: int
    parameter_span: tuple[int, int] | None  # between the parentheses
    directives: list[str]  # such as ".maxntid", without their values
    body_start: int  # just past the opening brace
    end: int  # just past the closing brace
    statements: list[Statement]
    parents: list[int]

    def iterate_enclosing_scopes(self, scope: int) -> Iterator[int]:
        """`scope` and the scopes around it, from the inside out."""
        while scope >= 0:
            yield scope
            scope = self.parents[scope]


class Edit(NamedTuple):
    """Replaces the span from `start` to `end`. An empty span inserts."""

    start: int
    end: int
    text: str


@dataclass(slots=True)
class Module:
    text: str
    version: tuple[int, int]
    architecture: int  # 90 for sm_90a
    address_size: int
    declarations: list[Declaration]
    functions: list[Function]  # those with a body

    @property
    def kernels(self) -> list[Function]:
        return [function for function in self.functions if function.is_kernel]

    def render(self, edits: Iterable[Edit] = (), span: tuple[int, int] | None = None) -> str:
        """The text, or a span of it, with edits that do not overlap. Ties keep their order."""
        position, end = span or (0, len(self.text))
        pieces: list[str] = []
        for edit in sorted(edits, key=lambda edit: edit[:2]):
            assert position <= edit.start <= edit.end <= end
            pieces += self.text[position : edit.start], edit.text
            position = edit.end
        pieces.append(self.text[position:end])
        return "".join(pieces)

    def get_line_numbers(self, offsets: Iterable[int]) -> dict[int, int]:
        """The line number of each offset, from one pass over the text."""
        numbers, line, position = {}, 1, 0
        for offset in sorted(offsets):
            line += self.text.count("\n", position, offset)
            numbers[offset], position = line, offset
        return numbers

    def __bytes__(self) -> bytes:
        return self.render().encode(errors="surrogateescape")


def sanitize_text(text: str) -> str:
    """Removes what ptxas rejects: a byte-order mark, trailing NULs and non-ASCII characters, which
    the parser accepts only in comments and file names."""
    plain = text.removeprefix(lexer.BYTE_ORDER_MARK).replace("\0", "")
    return plain.encode("ascii", "replace").decode()


def wrap_in_guard(guard: str, code: str) -> str:
    """Wraps `code` so that it is skipped where an instruction with this guard would be."""
    negated_guard = guard[1:] if guard.startswith("!") else f"!{guard}"
    return f"{{ @{negated_guard} bra $__skip;\n\t{code}$__skip: }}\n\t"
