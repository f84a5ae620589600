"""A recursive-descent parser for PTX modules.

It checks syntax only: it accepts unknown opcodes, and leaves the validation of operands to ptxas.
"""

import codecs
import re
from functools import lru_cache

from ptx_rewriter import lexer
from ptx_rewriter.errors import PtxError
from ptx_rewriter.lexer import Lexer
from ptx_rewriter.syntax import (
    Declaration,
    Function,
    Instruction,
    Label,
    Module,
    Statement,
    Variable,
)

MAX_SIZE = 256 << 20
MAX_NESTING = 256

_LINKAGE = frozenset({".visible", ".extern", ".weak", ".common"})
_SPACES = frozenset({".reg", ".param", ".local", ".shared", ".global", ".const", ".tex"})
_DECLARATIONS = _SPACES | {".pragma", ".alias"}
_HEADER_TERMINATORS = _LINKAGE | _SPACES | {".entry", ".func", ".file", ".section", ".alias"}
_TYPE = re.compile(r"\.(?:(?:[bsuf]|bf)\d{1,3}(?:x\d)?|pred|texref|samplerref|surfref)")
_BINARY_FORMATS = {b"\x7fELF": "a cubin or a host binary", b"\x50\xed\x55\xba": "a fatbin"}


def parse(source: str | bytes) -> Module:
    """Parses a module, or raises PtxError. `render()` and `bytes()` reproduce the source."""
    check_size(len(source))
    tokens = Lexer(source if isinstance(source, str) else _decode(source))
    _reject_unterminated_comment(tokens.text)
    module = Module(tokens.text, _parse_version(tokens), _parse_target(tokens), 64, [], [])
    while not tokens.is_at_end():
        _parse_top_level(tokens, module)
    return module


def check_size(byte_count: int) -> None:
    """Raises PtxError above MAX_SIZE. Call it before reading or decompressing the text."""
    if byte_count > MAX_SIZE:
        raise PtxError(f"the PTX is larger than the limit of {MAX_SIZE >> 20} MiB")


def _decode(source: bytes) -> str:
    if kind := _BINARY_FORMATS.get(source[:4]):
        raise PtxError(f"line 1: this is {kind}, not PTX text")
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise PtxError("line 1: the text is UTF-16; save it as UTF-8")
    return source.decode(errors="surrogateescape")


def _reject_unterminated_comment(text: str) -> None:
    """ptxas treats CR as a space, so without LF a `//` comment extends to the end of the file."""
    text = text.rstrip("\0 \t\r\n")
    if "\n" not in text and 0 <= text.find("//") < text.rfind("\r"):
        raise PtxError(
            "line 1: lines end with CR alone, which does not end a // comment; use LF or CRLF"
        )


def _parse_version(tokens: Lexer) -> tuple[int, int]:
    tokens.expect(".version")
    match = re.fullmatch(r"(\d{1,3})\.(\d{1,3})", tokens.token)
    if not match:
        raise tokens.create_syntax_error("a version such as 8.0")
    tokens.consume()
    return int(match[1]), int(match[2])


def _parse_target(tokens: Lexer) -> int:
    tokens.expect(".target")
    architecture = None
    while True:
        if match := re.fullmatch(r"(?:sm|compute)_(\d{2,4})[a-z]?", tokens.token):
            architecture = int(match[1])
        _parse_name(tokens)
        if not tokens.accept(","):
            break
    if architecture is None:
        raise tokens.create_error("the .target directive names no architecture such as sm_90")
    return architecture


def _parse_name(tokens: Lexer) -> str:
    if not lexer.is_name(tokens.token):
        raise tokens.create_syntax_error("a name")
    return tokens.consume()


def _parse_number(tokens: Lexer) -> int:
    value = lexer.parse_integer(tokens.token)
    if value is None:
        raise tokens.create_syntax_error("a number")
    tokens.consume()
    return value


def _parse_top_level(tokens: Lexer, module: Module) -> None:
    start = tokens.start
    while tokens.token in _LINKAGE:
        tokens.consume()
    if tokens.token in (".entry", ".func"):
        if function := _parse_function(tokens, start):
            module.functions.append(function)
    elif tokens.token in _DECLARATIONS:
        tokens.skip(lexer.REST_OF_DECLARATION, "a declaration that ends in ';'")
        text = tokens.text[start : tokens.offset - 1]
        module.declarations.append(Declaration(start, tokens.offset, text, -1))
    elif tokens.token == ".target":
        module.architecture = _parse_target(tokens)
    elif tokens.accept(".address_size"):
        module.address_size = _parse_number(tokens)
    elif tokens.accept(".file"):
        _parse_file_directive(tokens)
    elif tokens.accept(".section"):
        tokens.consume()
        tokens.skip(lexer.SECTION_BODY, "a section in braces")
    elif tokens.accept("@@DWARF"):
        tokens.skip(lexer.REST_OF_LINE, "debug data")
    elif not tokens.accept(";"):
        raise tokens.create_syntax_error("a kernel, a function, a variable or a directive")


def _parse_file_directive(tokens: Lexer) -> None:
    _parse_number(tokens)
    if len(tokens.token) < 2 or tokens.token[0] != '"':
        raise tokens.create_syntax_error("a file name in quotes")
    while tokens.token.startswith('"'):
        tokens.consume()
    while tokens.accept(","):
        _parse_number(tokens)


def _parse_function(tokens: Lexer, start: int) -> Function | None:
    """Returns None for a prototype."""
    is_kernel = tokens.consume() == ".entry"
    if tokens.accept(".attribute"):
        _skip_parentheses(tokens)
    if not is_kernel:
        _skip_parentheses(tokens)
    name = _parse_name(tokens)
    name_end = tokens.offset
    parameters = _skip_parentheses(tokens)
    directives = []
    while tokens.token.startswith(".") and tokens.token not in _HEADER_TERMINATORS:
        if tokens.token == ".pragma":
            tokens.skip(lexer.REST_OF_DECLARATION, "a pragma that ends in ';'")
            continue
        directives.append(tokens.consume())
        while tokens.token[:1].isdigit() or tokens.token == ",":
            tokens.consume()
    # Old compilers wrote prototypes with no semicolon.
    if tokens.accept(";") or (not is_kernel and tokens.token in _HEADER_TERMINATORS):
        return None
    tokens.expect("{")
    body_start = tokens.offset
    statements, parents = _parse_body(tokens, name)
    return Function(
        name, is_kernel, start, name_end, parameters, directives,
        body_start, tokens.offset, statements, parents,
    )  # fmt: skip


def _skip_parentheses(tokens: Lexer) -> tuple[int, int] | None:
    if not tokens.accept("("):
        return None
    start, depth = tokens.offset, 1
    while depth:
        if tokens.token in ("", "{", "}", ";"):
            raise tokens.create_syntax_error("')'")
        token = tokens.consume()
        depth += (token == "(") - (token == ")")
    return start, tokens.offset - 1


@lru_cache(maxsize=4096)
def _split_modifiers(text: str) -> tuple[str, ...]:
    return tuple(token[1:] for token in lexer.split(text))


def _parse_body(tokens: Lexer, function: str) -> tuple[list[Statement], list[int]]:
    text, offset = tokens.text, tokens.offset
    statements: list[Statement] = []
    parents, scope, depth = [-1], 0, 0
    while scope >= 0:
        match = lexer.STATEMENT.match(text, offset)
        if not match:
            tokens.move_to(offset)
            tokens.skip(lexer.LOCATIONS, "source positions")
            raise tokens.create_syntax_error(
                f"a well-formed statement or the '}}' of {function[:80]}"
            )
        kind, start, offset = match.lastgroup, match.start(1), match.end()
        if kind == "operands":
            guard, name, modifiers, operands = match.group(3, 4, 5, 6)
            guard = guard and "".join(lexer.split(guard))
            statements.append(
                Instruction(
                    start, offset, guard, name, _split_modifiers(modifiers), operands, scope
                )
            )
        elif kind == "label":
            statements.append(Label(start, offset, match[kind], scope))
        elif kind == "declaration":
            statements.append(Declaration(start, offset, match[kind], scope))
        elif match["brace"] == "}":
            scope, depth = parents[scope], depth - 1
        elif depth < MAX_NESTING:
            parents.append(scope)
            scope, depth = len(parents) - 1, depth + 1
        else:
            tokens.move_to(start)
            raise tokens.create_error(f"braces nest deeper than the limit of {MAX_NESTING}")
    tokens.move_to(offset)
    return statements, parents


def parse_variables(module: Module, start: int, end: int) -> list[Variable]:
    """The variables that a declaration, or a parameter list, at this span declares."""
    tokens = Lexer(module.text)
    tokens.move_to(start)
    declared = []
    space, type_name, lanes = "", "", 1
    while tokens.start < end and tokens.token != ";":
        if tokens.token.startswith("."):
            space, type_name, lanes = _parse_qualifiers(tokens)
        if not space or not type_name:
            break
        name = _parse_name(tokens)
        numbered, elements = None, 1
        if tokens.accept("<"):
            numbered = _parse_number(tokens)
            tokens.expect(">")
        while tokens.accept("["):
            elements *= 0 if tokens.token == "]" else _parse_number(tokens)
            tokens.expect("]")
        declared.append(Variable(name, space, type_name, lanes, elements, numbered))
        if tokens.accept("="):
            _skip_initial_value(tokens, end)
        tokens.accept(",")
    return declared


def _parse_qualifiers(tokens: Lexer) -> tuple[str, str, int]:
    space, type_name, lanes = "", "", 1
    while tokens.token.startswith("."):
        token = tokens.consume()
        if token in _SPACES:
            space = space or token[1:]  # a second state space is that of a pointer's target
        elif _TYPE.fullmatch(token):
            type_name = token[1:]
        elif token in (".v2", ".v4", ".v8"):
            lanes = int(token[2])
        elif token == ".align":
            _parse_number(tokens)
        elif token == ".attribute":
            _skip_parentheses(tokens)
    return space, type_name, lanes


def _skip_initial_value(tokens: Lexer, end: int) -> None:
    depth = 0
    while tokens.token and tokens.start < end and (depth or tokens.token not in ",;"):
        token = tokens.consume()
        depth += (token in "({") - (token in ")}")
