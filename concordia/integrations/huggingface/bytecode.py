"""What a code object refers to, read from its instructions."""

import dis
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType

from xxhash import xxh3_128_hexdigest

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"}
_ITERATION_OPCODES = {"GET_ITER", "DICT_MERGE", "DICT_UPDATE"}
_ITERATION_METHODS = {"items", "keys", "values"}


@dataclass
class CodeSummary:
    """Covers nested code too."""

    digest: str = ""
    global_paths: set[tuple[str, ...]] = field(default_factory=set)  # `a.b.c` is ("a", "b", "c")
    attribute_names: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    iterated_names: set[str] = field(default_factory=set)  # or subscripted with a computed key


@lru_cache(maxsize=4096)
def summarize_code(code: CodeType) -> CodeSummary:
    """The result is cached, and must not be modified."""
    summary, nested_digests, constants = CodeSummary(), [], []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            nested = summarize_code(constant)
            nested_digests.append(nested.digest)
            constants.append(nested.digest)
            summary.global_paths |= nested.global_paths
            summary.attribute_names |= nested.attribute_names
            summary.strings |= nested.strings
            summary.iterated_names |= nested.iterated_names
        else:
            is_set = isinstance(constant, frozenset)  # whose order differs between processes
            constants.append(repr(sorted(map(repr, constant)) if is_set else constant))
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            summary.strings |= {item for item in items if isinstance(item, str)}
    instructions = _get_instructions(code)
    for index, instruction in enumerate(instructions):
        if instruction.opname in _ATTRIBUTE_LOADS:
            summary.attribute_names.add(instruction.argval)
        elif instruction.opname in _GLOBAL_LOADS:
            summary.global_paths.add((instruction.argval, *_get_accesses(instructions, index + 1)))
    summary.iterated_names.update(_find_iterated_names(instructions))
    parts = code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants
    has_line_number = "__firstlineno__" in code.co_names  # a class body, since Python 3.13
    text = repr(nested_digests if has_line_number else parts)
    summary.digest = xxh3_128_hexdigest(text.encode())
    return summary


def find_loop_targets(code: CodeType, offset: int) -> Iterator[str]:
    """Yields the target variables of the `for` loops around the instruction at `offset`."""
    instructions = _get_instructions(code)
    for index, loop in enumerate(instructions):
        if loop.opname == "FOR_ITER" and loop.offset < offset < loop.argval:
            for instruction in instructions[index + 1 :]:
                yield from _split_variables(instruction)[0]
                if "LOAD_" in instruction.opname:
                    break


def find_loop_inputs(code: CodeType, offset: int) -> set[tuple[str, ...]]:
    """Returns the access paths of the variables that a `for` loop reads and does not assign.

    The result is empty unless the instruction at `offset` is a loop's FOR_ITER.
    """
    instructions = _get_instructions(code)
    loop = next(each for each in reversed(instructions) if each.offset <= offset)
    if loop.opname != "FOR_ITER":
        return set()
    body = [each for each in instructions if loop.offset < each.offset < loop.argval]
    assigned_names: set[str] = set()
    paths: set[tuple[str, ...]] = set()
    for index, instruction in enumerate(body):
        stored, loaded = _split_variables(instruction)
        assigned_names.update(stored)
        paths.update((name,) for name in loaded[:-1])
        paths.update((name, *_get_accesses(body, index + 1)) for name in loaded[-1:])
    return {path for path in paths if path[0] not in assigned_names}


def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def _split_variables(instruction: dis.Instruction) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the stored and the loaded variables. STORE_FAST_LOAD_FAST has one of each."""
    if not re.match("(LOAD|STORE)_(FAST|DEREF|GLOBAL|NAME)", instruction.opname):
        return (), ()
    names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
    store_count = instruction.opname.count("STORE_")
    return names[:store_count], names[store_count:]


def _get_accesses(instructions: Sequence[dis.Instruction], index: int) -> Iterator[str]:
    """Yields the attribute names and constant string keys that are applied from `index` on."""
    while index + 1 < len(instructions):
        instruction = instructions[index]
        is_key = instruction.opname == "LOAD_CONST" and _is_subscript(instructions[index + 1])
        if instruction.opname != "LOAD_ATTR" and not (is_key and type(instruction.argval) is str):
            return
        yield instruction.argval
        index += 2 if is_key else 1


def _get_source_start(instruction: dis.Instruction) -> object:
    positions = instruction.positions
    return positions and (positions.lineno, positions.col_offset)


def _is_subscript(instruction: dis.Instruction) -> bool:
    return (instruction.opname, instruction.argrepr) in {("BINARY_SUBSCR", ""), ("BINARY_OP", "[]")}


def _find_iterated_names(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    subscript_starts = {
        _get_source_start(instruction) for instruction in instructions if _is_subscript(instruction)
    }
    for load, second, third in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if load.opname not in {*_GLOBAL_LOADS, "LOAD_ATTR", "LOAD_DEREF"}:
            continue
        if second.opname == "LOAD_ATTR":
            is_iterated = second.argval in _ITERATION_METHODS or (
                second.argval == "get" and third.opname != "LOAD_CONST"
            )
        elif _get_source_start(load) in subscript_starts:
            is_iterated = not (second.opname == "LOAD_CONST" and _is_subscript(third))
        else:
            is_iterated = second.opname in _ITERATION_OPCODES
        if is_iterated:
            yield load.argval
