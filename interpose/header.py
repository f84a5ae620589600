"""Reads the driver's functions, and the structs that hold handles, out of cuda.h."""

import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

# This macro makes cuda.h declare every version of a function under its exported name.
_PREPROCESSOR_FLAGS = ["-E", "-P", "-std=c99", "-D__CUDA_API_VERSION_INTERNAL"]
_GNU_EXTENSION_MACROS = [
    "-D__attribute__(x)=",
    "-D__asm__(x)=",
    "-D__extension__=",
    "-D__restrict=",
]


@dataclass(frozen=True)
class Parameter:
    name: str
    declaration: str
    type: str  # without qualifiers or stars
    pointer_depth: int
    is_const: bool


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Parameter, ...]

    @property
    def declarations(self) -> list[str]:
        return [parameter.declaration for parameter in self.parameters]

    @property
    def arguments(self) -> list[str]:
        return [parameter.name for parameter in self.parameters]


@dataclass(frozen=True)
class Header:
    functions: dict[str, Function]
    structs: dict[str, tuple[Parameter, ...]]  # fields, by typedef name


def read_header(compiler: list[str], include_directory: Path) -> Header:
    source = subprocess.check_output(
        [
            *compiler,
            *_PREPROCESSOR_FLAGS,
            *_GNU_EXTENSION_MACROS,
            str(include_directory / "cuda.h"),
        ],
        text=True,
    )
    header = Header({}, {})
    for node in CParser().parse(source).ext:
        if isinstance(node, c_ast.Typedef) and isinstance(node.type, c_ast.TypeDecl):
            definition = node.type.type
            if isinstance(definition, c_ast.Struct) and definition.decls:
                header.structs[node.name] = tuple(
                    map(_parse_parameter, filter(_has_name, definition.decls))
                )
            elif (
                isinstance(definition, c_ast.IdentifierType)
                and definition.names[0] in header.structs
            ):
                header.structs[node.name] = header.structs[definition.names[0]]
        elif isinstance(node, c_ast.Decl) and (node.name or "").startswith("cu"):
            parameters = map(_parse_parameter, filter(_has_name, node.type.args.params))
            header.functions[node.name] = Function(
                node.name, tuple(map(_rename_stream, parameters))
            )
    return header


def _rename_stream(parameter: Parameter) -> Parameter:
    """The generated wrappers have a local variable named `stream`."""
    if parameter.name != "stream":
        return parameter
    declaration = parameter.declaration.removesuffix("stream") + "hStream"
    return replace(parameter, name="hStream", declaration=declaration)


def _has_name(node: Any) -> bool:
    return node.name is not None


def _parse_parameter(node: Any) -> Parameter:
    inner, pointer_depth = node.type, 0
    while isinstance(inner, c_ast.PtrDecl | c_ast.ArrayDecl):
        inner, pointer_depth = inner.type, pointer_depth + 1
    type_names = getattr(inner.type, "names", [])
    declaration = c_generator.CGenerator().visit(node)
    return Parameter(
        node.name, declaration, " ".join(type_names), pointer_depth, "const" in inner.quals
    )
