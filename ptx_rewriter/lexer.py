"""PTX's lexical grammar.

Line ends are plain whitespace in PTX, so no rule is line-based. The lexer has two modes, because a
Python call per token is too slow for modules of many megabytes. Declarations are read a token at a
time. In a function's body one match reads a whole statement and checks its shape; the operands are
split only on demand. Every repetition is possessive, which keeps the time linear.
"""

import re

from ptx_rewriter.errors import PtxError

BYTE_ORDER_MARK = "\ufeff"

_COMMENT = r"//[^\n]*+|/\*.*?\*/"
_LINE_MARKER = r"\#[ \t]*+(?:line\b|\d)[^\n]*+"
_WHITESPACE = rf"\s*+(?:(?:{_COMMENT}|{_LINE_MARKER})\s*+)*+"
_NAME = r"[A-Za-z_$%][\w$]*+"
_STRING = r'"[^"\n]*+"'
_MODIFIER = r"\.\w++(?:::\w++)*+"

# Two values with nothing between them mean that a comma or a semicolon is missing.
_VALUE = rf"[\w$%][\w$.]*+{_WHITESPACE}(?!%?[\w$])"
_ITEM = rf"{_VALUE}|[-+,()|!~*&^<>=?:]\s*+|{_MODIFIER}\s*+|(?:{_COMMENT})\s*+|/(?!\*)\s*+|%\s++"
_VECTOR = rf"\{{\s*+(?:{_ITEM})*+\}}\s*+"
_OPERANDS = rf"(?:{_ITEM}|{_VECTOR}|\[\s*+(?:{_ITEM}|{_VECTOR})*+\]\s*+)*+"
_INITIAL_VALUE = rf"=(?:[-+*\w$.,(){{}}<>&|~\s]++|{_COMMENT}|/(?!\*)|[][])*+"
_DECLARATION = (
    rf"(?:{_WHITESPACE}(?:{_MODIFIER}|{_VALUE}|{_STRING}|[][,()<>]))*+"
    rf"{_WHITESPACE}(?:{_INITIAL_VALUE})?"
)
_POSITION = rf"(?:{_WHITESPACE}\d++){{3}}"
_LOCATION = (
    rf"\.loc{_POSITION}(?:{_WHITESPACE},{_WHITESPACE}(?:inlined_at{_POSITION}"
    rf"|function_name{_WHITESPACE}[\w$.]++(?:{_WHITESPACE}\+{_WHITESPACE}\d++)?))*+"
)


def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII | re.DOTALL)


_NAMES = _compile(rf"(?<![\w.]){_NAME}")
_SKIP = _compile(_WHITESPACE)
_TOKEN = _compile(rf"{_WHITESPACE}({_NAME}|{_MODIFIER}|\d[\w.]*+|{_STRING}|@@DWARF\b|[!-~])")
_OPERAND_TOKEN = _compile(rf"{_COMMENT}|({_NAME}(?:\.\w++)?|{_MODIFIER}|\d[\w.]*+|{_STRING}|[!-~])")

# `Match.lastgroup` identifies the statement's kind.
STATEMENT = _compile(
    rf"{_WHITESPACE}(?:{_LOCATION}{_WHITESPACE})*+(?P<start>)(?:"
    rf"(?P<label>{_NAME}){_WHITESPACE}:"
    rf"|(?:@{_WHITESPACE}(?P<guard>!?{_WHITESPACE}{_NAME}){_WHITESPACE})?(?P<name>[a-z_]\w*+)"
    rf"(?P<modifiers>(?:{_MODIFIER}|{_WHITESPACE}{_MODIFIER})*+)"
    rf"{_WHITESPACE}(?P<operands>{_OPERANDS});"
    rf"|(?P<declaration>(?=\.(?!loc\b)){_DECLARATION});"
    r"|(?P<brace>[{}]))"
)
# Initial values and debug data can be most of a file, and no pass looks inside them.
REST_OF_DECLARATION = _compile(rf"{_DECLARATION};")
REST_OF_LINE = _compile(r"[^\n]*+")
SECTION_BODY = _compile(rf'{_WHITESPACE}\{{(?:[^{{}}"/]++|{_STRING}|{_COMMENT})*+\}}')
LOCATIONS = _compile(rf"(?:{_WHITESPACE}{_LOCATION})*+")


def split(fragment: str) -> list[str]:
    """The tokens of a piece of a statement, without comments."""
    return [token for token in _OPERAND_TOKEN.findall(fragment) if token]


def split_result_and_sources(operands: str) -> tuple[list[str], list[str]]:
    """The names in the first operand and in the others. Faster than splitting each operand."""
    if "/" in operands:
        operands = " ".join(split(operands))
    first, _, others = operands.partition("}" if operands.startswith("{") else ",")
    return _NAMES.findall(first), _NAMES.findall(others)


def is_name(token: str) -> bool:
    return token[:1].isalpha() or (len(token) > 1 and token[0] in "_$%")


def parse_integer(token: str) -> int | None:
    """The value of a decimal, octal, hexadecimal or binary literal."""
    digits = token.removesuffix("U")
    try:
        return int(digits, 8 if digits.isdigit() and digits[0] == "0" else 0)
    except ValueError:
        return None


class Lexer:
    """An offset in the text, and the next token ("" if there is none)."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.move_to(1 if text.startswith(BYTE_ORDER_MARK) else 0)

    def move_to(self, offset: int) -> None:
        self.offset = offset
        match = _TOKEN.match(self.text, offset)
        if match:
            self.token: str = match[1]
            self.start = match.start(1)
        else:
            whitespace = _SKIP.match(self.text, offset)
            assert whitespace
            self.token, self.start = "", whitespace.end()

    def consume(self) -> str:
        token = self.token
        self.move_to(self.start + len(token))
        return token

    def accept(self, token: str) -> bool:
        found = self.token == token
        if found:
            self.consume()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.create_syntax_error(f"'{token}'")

    def skip(self, pattern: re.Pattern[str], expected: str) -> None:
        match = pattern.match(self.text, self.offset)
        if not match:
            raise self.create_syntax_error(expected)
        self.move_to(match.end())

    def is_at_end(self) -> bool:
        """PTX taken from a fatbin or a C string ends in NULs."""
        return not self.token and not self.text[self.start :].strip("\0 \t\r\n")

    def create_error(self, message: str) -> PtxError:
        line = self.text.count("\n", 0, self.start) + 1
        return PtxError(f"line {line}: {message}")

    def create_syntax_error(self, expected: str) -> PtxError:
        excerpt = self.text[self.start : self.start + 60].split("\n")[0].rstrip()
        if self.is_at_end():
            found = "the end of the text"
        elif excerpt.startswith("/*"):
            found = "a comment that is never closed"
        elif excerpt.startswith("#"):
            found = f"{excerpt!a}; run the C preprocessor first"
        else:
            found = ascii(excerpt)
        return self.create_error(f"expected {expected}, found {found}")
