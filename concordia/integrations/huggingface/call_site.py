"""Identifies a training loop by its code, and by the point in the program at which it runs."""

import inspect
import linecache
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch

from concordia.integrations.huggingface.bytecode import (
    find_loop_inputs,
    find_loop_targets,
    summarize_code,
)
from concordia.integrations.huggingface.code_digest import (
    get_closure,
    is_library_namespace,
    is_library_object,
    resolve_globals,
)
from concordia.integrations.huggingface.identity import compute_digest

_MISSING = object()


@dataclass(frozen=True)
class CallSite:
    code: dict[str, str]  # digests of the loop's frame and of the functions that it refers to
    inputs: dict[str, str]  # digests of the scalars that the loop's body reads
    lines: str  # a digest of the source lines on the call stack
    iteration: str  # a digest of the targets of the `for` loops on the call stack
    arguments: str  # a digest of the command's arguments


def find_changed_key(digests: dict[str, str], saved_digests: dict[str, str]) -> str | None:
    """Ignores a variable that only one run had assigned when its loop began."""
    return next(
        (key for key in digests if saved_digests.get(key) not in (None, digests[key])), None
    )


def inspect_call_site(frame: FrameType | None) -> CallSite:
    """`frame` iterates over the batches, or is a generator that wraps them, as tqdm's is."""
    collector, is_loop_found = _CodeCollector(), False
    lines: list[str] = []
    targets: list[object] = []
    inputs: dict[str, str] = {}
    while frame:
        code, is_library = frame.f_code, is_library_namespace(frame.f_globals)
        is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        if not is_loop_found and not (is_library and is_generator):
            collector.digests[f"frame {len(lines)}"] = summarize_code(code).digest
            is_module = frame.f_locals is frame.f_globals
            collector.add_code(code, frame.f_globals, {} if is_module else dict(frame.f_locals))
            inputs |= _hash_loop_inputs(frame)
            is_loop_found = not is_generator
        if not is_library:
            lines.append(linecache.getline(code.co_filename, frame.f_lineno).strip())
            for name in find_loop_targets(code, frame.f_lasti):
                targets.append(_get_variable(frame, name))
        frame = frame.f_back
    return CallSite(
        collector.digests,
        inputs,
        compute_digest(lines),
        compute_digest(list(map(_describe_target, targets))),
        compute_digest(sys.argv[1:]),
    )


def _get_variable(frame: FrameType, name: str) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name, _MISSING))


def _hash_loop_inputs(frame: FrameType) -> Iterator[tuple[str, str]]:
    for name, *accesses in sorted(find_loop_inputs(frame.f_code, frame.f_lasti)):
        value = _get_variable(frame, name)
        for access in accesses:
            if isinstance(value, dict) and access in value:
                value = dict.get(value, access)
            else:
                value = inspect.getattr_static(value, access, _MISSING)
        if value is None or isinstance(value, int | float | str):
            yield ".".join([name, *accesses]), compute_digest(value)


def _describe_target(value: object) -> str:
    """An object counts by its class, a function by its name and a tensor by its shape."""
    if isinstance(value, type | FunctionType):
        return value.__qualname__
    try:
        return compute_digest(value, describer=lambda tensor: list(tensor.shape))
    except RecursionError:  # a container that contains itself
        return type(value).__qualname__


class _CodeCollector:
    """Hashes no data, since a loop also refers to times, paths and run names."""

    def __init__(self) -> None:
        self.digests: dict[str, str] = {}
        self._visited: set[FunctionType] = set()

    def add_code(
        self, code: CodeType, global_variables: dict[str, Any], variables: dict[str, Any]
    ) -> None:
        summary, variables = summarize_code(code), dict(variables)
        for namespace, name in resolve_globals(code, global_variables):
            if namespace is global_variables or not is_library_namespace(namespace):
                variables[f"{namespace.get('__name__')}.{name}"] = namespace[name]
        attribute_names = sorted({"__call__", "forward", *summary.attribute_names})
        for name, value in variables.items():
            for suffix, member in _get_members(value, attribute_names):
                self._add_callable(f"{summary.digest[:8]}:{name}{suffix}", member)

    def _add_callable(self, key: str, value: object) -> None:
        while issubclass(type(value), partial | MethodType | staticmethod | classmethod):
            value = value.func if isinstance(value, partial) else value.__func__  # type: ignore[attr-defined]
        if issubclass(type(value), torch.nn.Module):
            self.digests[key] = type(value).__qualname__
        elif type(value) is FunctionType and is_library_object(value):
            self.digests[key] = value.__qualname__
            self._add_callable(key, vars(value).get("__wrapped__"))
        elif type(value) is FunctionType:
            self.digests[key] = summarize_code(value.__code__).digest
            if value not in self._visited:
                self._visited.add(value)
                self.add_code(value.__code__, value.__globals__, get_closure(value))


def _get_members(value: Any, attribute_names: list[str]) -> Iterator[tuple[str, object]]:
    """Yields `value`, and its attributes with these names if the program defines its class."""
    yield "", value
    if not is_library_object(value if issubclass(type(value), type) else type(value)):
        for name in attribute_names:
            yield f".{name}", inspect.getattr_static(value, name, None)
