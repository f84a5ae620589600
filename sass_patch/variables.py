"""The state of a loaded module: its variables and its use of the device heap."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sass_patch import elf, fatbin
from sass_patch.cubin import Cubin
from sass_patch.errors import Buffer, ImageError


@dataclass(frozen=True)
class Variable:
    name: str
    size: int
    constant: bool  # `__constant__`: only the host can write it


@dataclass(frozen=True)
class ModuleState:
    variables: list[Variable]
    uses_heap: bool  # device code calls malloc or free; new and delete compile to them


def module_state(image: Buffer, arch: int) -> ModuleState:
    """Reads a fatbin, a cubin or PTX text as the driver would on `arch` (90 for sm_90).

    A fatbin with no code for `arch` cannot be loaded, and so has no state.
    """
    if image[:4] == elf.MAGIC:
        return _read_cubin_state(image)
    if image[:4] != fatbin.MAGIC:
        return _read_ptx_state(bytes(image))

    entries = fatbin.list_entries(image)
    selected = fatbin.select_entries(entries, arch)
    for entry in entries:
        if not selected and entry.header.kind not in (fatbin.PTX, fatbin.CUBIN):
            raise ImageError(f"cannot read an entry of kind {entry.header.kind}", entry.offset)
    states = []
    for entry in selected:
        with entry.open_payload() as payload:
            read_state = _read_cubin_state if entry.header.kind == fatbin.CUBIN else _read_ptx_state
            states.append(read_state(payload))
    return _create_state(
        (variable for state in states for variable in state.variables),
        any(state.uses_heap for state in states),
    )


def mutable_variables(image: Buffer, arch: int) -> list[Variable]:
    """The variables that a kernel or the host could change once `image` is loaded."""
    return module_state(image, arch).variables


# An image does not record `const`, so read-only variables are recognised by name.
_READ_ONLY_NAME = re.compile(
    r"""
      \$str | __unnamed_\d+                                         # string literals
    | .*\$\d+                                                       # a local's initialiser
    | _ZT[VTCIS].*                                                  # C++ virtual and type tables
    | __cudart_\w+                                                  # the math library's tables
    | __cr_lgamma_table | precalc_xorwow_(offset_)?matrix           # cuRAND's header tables
    | mrg32k3aM[12](Seq|SubSeq)?
    """,
    re.VERBOSE,
)
# An empty object has size 1, but so has a bool: only these namespaces are assumed to hold tags.
_TAG_NAMESPACES = ("4cuda", "6thrust", "3cub", "4cute", "7cutlass")
_OUTER_NAMESPACE = re.compile(r"(?:__nv_static_\w+?_)?_ZN(?:(\d{1,4})(?=_INTERNAL_))?")
_HEAP_FUNCTIONS = ("malloc", "free", "__nv_aligned_device_malloc")


def _is_tag(variable: Variable) -> bool:
    prefix = _OUTER_NAMESPACE.match(variable.name)
    if variable.size != 1 or not prefix:
        return False
    return variable.name.startswith(_TAG_NAMESPACES, prefix.end() + int(prefix[1] or 0))


def _create_state(variables: Iterable[Variable], uses_heap: bool) -> ModuleState:
    mutable = (
        variable
        for variable in variables
        if not (_READ_ONLY_NAME.fullmatch(variable.name) or _is_tag(variable))
    )
    return ModuleState(list(dict.fromkeys(mutable)), uses_heap)


_OBJECT_TYPES = (1, 13)  # STT_OBJECT, and what relocatable cubins have in its place
_IS_CONSTANT = {".nv.global": False, ".nv.global.init": False, ".nv.constant3": True}


def _read_cubin_state(image: Buffer) -> ModuleState:
    cubin = Cubin(image)
    variables = []
    for index in np.flatnonzero(np.isin(cubin.symbols["info"] & 15, _OBJECT_TYPES)).tolist():
        constant = _IS_CONSTANT.get(cubin.get_section_name(int(cubin.symbol_sections[index])))
        if constant is not None:
            size = int(cubin.symbols["size"][index])
            variables.append(Variable(cubin.get_symbol_name(index), size, constant))
    undefined = np.flatnonzero(cubin.symbol_sections == 0).tolist()
    return _create_state(
        variables, any(cubin.get_symbol_name(index) in _HEAP_FUNCTIONS for index in undefined)
    )


_COMMENT_OR_STRING = re.compile(rb'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"?', re.DOTALL)
_PTX_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\.version\b")
# The alternatives without a group consume `.ptr` and `.extern` spaces, which define nothing.
_STATE_SPACE = re.compile(
    rb"\.(?<![\w$:]\.)(?:(?:ptr|extern)\s*+\.(?:global|const)"
    rb"|(?:(?:visible|weak|common)\s*+\.)?(global|const)\b(?!:))"
)
_QUALIFIER = re.compile(rb"\s*+(?:\.attribute\s*+\([^;)]*+\)+|\.align\s++\w++|\.(\w++))")
_DECLARATOR = re.compile(
    rb"\s*+([\w$%]++)\s*+(?:<\s*+(\w++)\s*+>\s*+)?((?:\[[^];]*+\]\s*+)*+)"
    rb"(?:=\s*+(\{[^;=]*\}|[^,;{]*+)\s*+)?([,;])"
)
_TYPE = re.compile(rb"(?:[bsuf]|bf)(8|16|32|64|128)(x2)?|v([248])")
_INTEGER = re.compile(rb"(?:(0[0-7]{0,22})|([1-9]\d{0,19}|0[xX][0-9a-fA-F]{1,16}))U?\s*")
_EXTERN_FUNCTION = re.compile(rb"\.extern\s*+\.func\s*+(?:\([^()]*+\)\s*+)?([\w$]++)")
_MAX_VARIABLES = 1 << 18


def _read_ptx_state(text: bytes) -> ModuleState:
    # Replacing with spaces of the same length preserves the offsets in errors.
    text = _COMMENT_OR_STRING.sub(lambda match: b" " * len(match[0]), text.partition(b"\0")[0])
    if not _PTX_START.match(text):
        raise ImageError("not a fatbin, a cubin or PTX (which starts with .version)", 0)
    variables: list[Variable] = []
    offset = 0
    while space := _STATE_SPACE.search(text, offset):
        offset = space.end()
        if space[1]:
            offset = _parse_declaration(text, offset, space[1] == b"const", variables)
    called = _EXTERN_FUNCTION.findall(text)
    return _create_state(variables, any(name.decode() in _HEAP_FUNCTIONS for name in called))


def _parse_declaration(text: bytes, offset: int, constant: bool, variables: list[Variable]) -> int:
    """Adds one declaration, read from just after its state space, and returns its end."""
    element_size, lanes = 0, 1
    while qualifier := _QUALIFIER.match(text, offset):
        if qualifier[1] in (b"texref", b"surfref", b"samplerref"):
            return offset  # handles, not memory
        if qualifier[1]:
            kind = _TYPE.fullmatch(qualifier[1])
            if not kind:
                raise ImageError("a variable's type is not known", offset)
            element_size = int(kind[1]) // 8 if kind[1] else element_size
            lanes *= 2 if kind[2] else int(kind[3] or 1)
        offset = qualifier.end()

    while element_size and (declarator := _DECLARATOR.match(text, offset)):
        name, numbered, dimensions, initialiser, separator = declarator.groups()
        size = element_size * lanes
        for axis, length in enumerate(re.findall(rb"\[\s*+([^]]*+)\]", dimensions)):
            size *= (
                _parse_integer(length, offset)
                if length or axis
                else _count_items(initialiser or b"")
            )
            if size >> 64:
                raise ImageError("a variable is larger than the address space", offset)
        count = _parse_integer(numbered, offset) if numbered else 1
        if len(variables) + count > _MAX_VARIABLES:
            raise ImageError(f"more than {_MAX_VARIABLES} variables", offset)
        suffixes = map(str, range(count)) if numbered else [""]
        variables += [Variable(name.decode() + suffix, size, constant) for suffix in suffixes]
        offset = declarator.end()
        if separator == b";":
            return offset
    raise ImageError("a variable's declaration cannot be parsed", offset)


def _parse_integer(text: bytes, offset: int) -> int:
    literal = _INTEGER.fullmatch(text)
    if not literal:
        raise ImageError("a length is not an integer literal", offset)
    return int(literal[1], 8) if literal[1] else int(literal[2], 0)


def _count_items(initialiser: bytes) -> int:
    """The number of items in the outermost braces of `initialiser`."""
    depth, items = 0, 1
    for token in re.findall(rb"[{},]", initialiser):
        depth += (token == b"{") - (token == b"}")
        items += token == b"," and depth == 1
    return items
