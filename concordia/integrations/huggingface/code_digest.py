"""A digest of the Python code that a model can run, and of the values that this code names.

It hashes bytecode in memory, so it detects edits and monkey patches, and ignores comments and line
numbers. From the entry points it follows globals and closures, and each attribute of a known class
or object whose name appears in code that it has reached. Likewise for the string keys of a dict.
"""

import argparse
import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from xxhash import xxh3_128, xxh3_128_hexdigest

from concordia.integrations.huggingface.bytecode import summarize_code
from concordia.integrations.huggingface.identity import compute_digest

_ENTRY_POINTS = {"__call__", "forward", "backward"}
# Their functions count by name alone.
_OPAQUE_PACKAGES = {"torch", "numpy", "concordia", *sys.stdlib_module_names}
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "generate"}
_SCALARS = bool, int, float, str
_FUNCTIONS = FunctionType, MethodType, partial, staticmethod, classmethod, property, cached_property


def compute_code_digest(model: torch.nn.Module, step_objects: Iterable[object] = ()) -> str:
    """`step_objects` are optimizers and schedulers, whose `step` methods count too."""
    step_objects, first_pass = list(step_objects), _Walker()
    code_digest = _walk_model(first_pass, model, step_objects)
    if first_pass.has_dicts:  # the keys that count are known only once all code has been reached
        return _walk_model(_Walker(first_pass), model, step_objects)
    return code_digest


def _walk_model(walker: "_Walker", model: torch.nn.Module, step_objects: list[object]) -> str:
    roots = [walker.describe(step_object) for step_object in step_objects]
    walker.names |= {"step"} if roots else set()
    implementations = set()
    for module_name, module in model.named_modules():
        walker.describe(module)
        for name, value in vars(module).items():
            if isinstance(value, PreTrainedConfig):
                implementations.add(value._attn_implementation)
            elif isinstance(value, str):
                walker.string_values.add(value)
            elif name not in _MODULE_INTERNALS and not isinstance(value, _SCALARS):
                walker.add_attribute(f"model.{module_name}", name, value)
    for name in filter(ALL_ATTENTION_FUNCTIONS.__contains__, implementations):
        walker.add_attribute("attention", name, ALL_ATTENTION_FUNCTIONS[name])
    entries = walker.collect_entries()
    if "ops" in walker.names:  # `torch.ops` does not say which library has an operator
        paths = (path for path in torch.ops.loaded_libraries if "-packages/" not in path)
        entries += sorted(map(_hash_library, paths))
    return xxh3_128_hexdigest(json.dumps([roots, entries]).encode())


class _Walker:
    def __init__(self, first_pass: "_Walker | None" = None) -> None:
        """Without `first_pass`, every key of a dict counts."""
        self._first_pass = first_pass
        self.names = set(_ENTRY_POINTS)  # the attributes that the reached code refers to
        self.string_constants: set[str] = set()
        self.string_values: set[str] = set()  # of variables, which the code may use as keys
        self.iterated_names: set[str] = set()
        self.has_dicts = False
        self._entries: set[str] = set()
        self._visited: dict[int, object] = {}  # holds the objects, so that no ID is reused
        self._ancestor_ids: set[int] = set()  # of the containers that are being described
        self._pending_functions: list[FunctionType] = []
        self._unnamed_attributes: list[tuple[str, dict[str, Any], bool]] = []

    def add_attribute(self, owner: str, name: str, value: object, is_library: bool = False) -> None:
        """A library's variables are caches and flags, so only its code and constants count."""
        if is_library and not _is_code_or_constant(name, value):
            return
        while isinstance(value, partial) and _get_package(value.func) == "concordia":
            value = value.args[0]  # the method that `resumable` wrapped
        if (
            isinstance(value, MethodType)
            and getattr(type(value.__self__), name, 0) is value.__func__
        ):
            return
        is_iterated = self._first_pass and name in self._first_pass.iterated_names
        description = self.describe(
            _sort_items(value) if is_iterated and _is_plain_dict(value) else value
        )
        # torch wraps its own methods on first use, as it does an optimizer's `step`.
        is_opaque = isinstance(value, FunctionType) and _get_package(value) in _OPAQUE_PACKAGES
        if not (is_library and is_opaque and getattr(value, "__name__", None) == name):
            self._entries.add(f"{owner}.{name}={description}")

    def collect_entries(self) -> list[str]:
        entry_count = -1
        while entry_count != (entry_count := len(self._entries) + len(self._visited)):
            while self._pending_functions:
                self._expand_function(self._pending_functions.pop())
            for owner, attributes, is_library in self._unnamed_attributes:
                for name in self.names.intersection(attributes):
                    self.add_attribute(owner, name, attributes.pop(name), is_library)
        return sorted(self._entries)

    def describe(self, value: object) -> object:
        """Returns a value with a reproducible `repr`, and queues the code that it leads to."""
        if isinstance(value, str):
            self.string_values.add(value)
        if value is None or isinstance(value, _SCALARS):
            return value
        if id(value) in self._ancestor_ids:
            return "cycle"
        self._ancestor_ids.add(id(value))
        description = self._describe_object(value)
        self._ancestor_ids.remove(id(value))
        return description

    def _describe_object(self, value: Any) -> object:
        match value:
            case FunctionType():
                if self._mark_visited(value):
                    self._pending_functions.append(value)
                return _get_function_label(value)
            case MethodType() | staticmethod() | classmethod():
                return self.describe(value.__func__)
            case property():
                return self.describe(value.fget)
            case cached_property():
                return self.describe(value.func)
            case partial():
                return self.describe([value.func, value.args, _sort_items(value.keywords)])
            case type():
                for base in filter(self._mark_visited, value.__mro__):
                    self._add_owner(base.__qualname__, base, is_library_object(base))
                return value.__qualname__
            case ModuleType():
                self._add_extension(vars(value))
                return value.__name__
            case torch.nn.Parameter() | PreTrainedConfig() | GenerationConfig():
                return None  # `compute_model_digest` covers these
            case torch.optim.lr_scheduler.LRScheduler():
                return self.describe([type(value), _sort_items(vars(value))])
            case dict() if _is_plain_dict(value):
                return self._describe_dict(value)
            case list() | tuple():
                return [self.describe(item) for item in value]
            case Set():
                return sorted(repr(self.describe(item)) for item in value)
            case torch.nn.Module() | torch.optim.Optimizer() | Mapping():
                return self.describe(type(value))
        is_record = isinstance(value, SimpleNamespace | argparse.Namespace)
        if is_record or dataclasses.is_dataclass(value) or not is_library_object(type(value)):
            if self._mark_visited(value):
                self._add_owner(type(value).__qualname__, value, is_library=False)
        elif callable(value):
            self._add_extension(_get_namespace(value))
            wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
            return self.describe([type(value), getattr(value, "__name__", None), wrapped])
        return [self.describe(type(value)), compute_digest(value)]

    def _add_extension(self, namespace: Mapping[str, Any]) -> None:
        name, path = str(namespace.get("__name__")), str(namespace.get("__file__"))
        if path.endswith(".so") and name.partition(".")[0] not in _OPAQUE_PACKAGES:
            self._entries.add(f"{name}={_hash_library(path)}")

    def _describe_dict(self, value: dict[Any, Any]) -> object:
        self.has_dicts |= bool(value)
        ignored_keys: set[str] = set()
        if (first_pass := self._first_pass) and not first_pass.string_constants.isdisjoint(value):
            ignored_keys = {key for key in value if isinstance(key, str)}
            ignored_keys -= first_pass.string_constants | first_pass.string_values
        return sorted(
            repr([key if isinstance(key, str) else self.describe(key), self.describe(item)])
            for key, item in value.items()
            if key not in ignored_keys
        )

    def _mark_visited(self, value: object) -> bool:
        """Returns whether this is the first visit."""
        is_new = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_new

    def _add_owner(self, label: str, owner: object, is_library: bool) -> None:
        attributes = dict(getattr(owner, "__dict__", {}))
        for name in [name for name in attributes if name.startswith("__") and name != "__call__"]:
            del attributes[name]
        self._unnamed_attributes.append((label, attributes, is_library))

    def _expand_function(self, function: FunctionType) -> None:
        label, is_library = _get_function_label(function), is_library_object(function)
        closure = get_closure(function)
        if _get_package(function) in _OPAQUE_PACKAGES:  # a decorator may wrap the program's code
            self.describe([value for value in closure.values() if isinstance(value, _FUNCTIONS)])
            return
        for name, value in closure.items():
            self.add_attribute(label, name, value, is_library)
        summary = summarize_code(function.__code__)
        self.names |= summary.attribute_names
        self.string_constants |= summary.strings
        if not is_library:
            self.iterated_names |= summary.iterated_names
        defaults = [function.__defaults__, _sort_items(function.__kwdefaults__ or {})]
        self.add_attribute(label, "defaults", defaults)
        for namespace, name in resolve_globals(function.__code__, function.__globals__):
            owner = namespace.get("__name__", "")
            self.add_attribute(owner, name, namespace[name], is_library_namespace(namespace))


def get_closure(function: FunctionType) -> dict[str, Any]:
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            closure[name] = cell.cell_contents
    return closure


def resolve_globals(
    code: CodeType, global_variables: dict[str, Any]
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the namespace and name of each global or module attribute that `code` loads."""
    summary = summarize_code(code)
    pending = [(global_variables, path) for path in sorted(summary.global_paths)]
    aliased_modules = set()
    for namespace, (name, *attributes) in pending:
        if name not in namespace or name.startswith("__"):
            continue
        if not isinstance(value := namespace[name], ModuleType):
            yield namespace, name
        elif attributes:
            pending.append((vars(value), tuple(attributes)))
        elif value not in aliased_modules:  # any attribute load may be from this module
            aliased_modules.add(value)
            pending += [
                (vars(value), (attribute,)) for attribute in sorted(summary.attribute_names)
            ]


def _is_plain_dict(value: object) -> bool:
    """A subclass that overrides `__getitem__` may load its values lazily."""
    return isinstance(value, dict) and type(value).__getitem__ is dict.__getitem__


def _sort_items(mapping: Any) -> list[object]:
    """Returns the items as a list, in which every key counts."""
    return sorted(
        mapping.items(),
        key=lambda item: item[0] if isinstance(item[0], str) else compute_digest(item[0]),
    )


@cache  # a loaded library does not change
def _hash_library(path: str) -> str:
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()
    except OSError:  # removed since it was loaded, so it equals no other
        return os.urandom(16).hex()


def _is_code_or_constant(name: str, value: object) -> bool:
    if isinstance(value, _SCALARS):
        return name.isupper()
    return isinstance(value, (type, *_FUNCTIONS))


def _get_namespace(value: object) -> Mapping[str, Any]:
    if isinstance(value, FunctionType):
        return value.__globals__  # unlike __module__, `functools.wraps` does not replace it
    return getattr(sys.modules.get(getattr(value, "__module__", "")), "__dict__", {})


def _get_package(value: object) -> str:
    return str(_get_namespace(value).get("__name__")).partition(".")[0]


def is_library_object(value: object) -> bool:
    return is_library_namespace(_get_namespace(value))


def is_library_namespace(namespace: Mapping[str, Any]) -> bool:
    package, path = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
    is_installed = "site-packages" in str(path) or "dist-packages" in str(path)
    return is_installed or package in _OPAQUE_PACKAGES or package in ("transformers", "peft")


def _get_function_label(function: FunctionType) -> str:
    code = function.__code__
    if _get_package(function) in _OPAQUE_PACKAGES:
        return code.co_qualname
    return f"{code.co_qualname}:{summarize_code(code).digest}"
