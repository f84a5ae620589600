"""Digests of models and arguments, which keep one computation from resuming another's state."""

import json
from collections.abc import Callable, Mapping, Set
from enum import Enum
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedConfig
from xxhash import xxh3_128

from concordia.parity.store.checksums import UnidentifiableError, compute_checksums

# A model's origin does not affect its output, and Python's hashes differ between processes.
_IGNORED_KEYS = {
    "name_or_path",
    "_name_or_path",
    "_commit_hash",
    "transformers_version",
    "_original_object_hash",
}
_MODULE_INTERNALS = {*vars(torch.nn.Module()), "forward", "generate"} - {"training"}


type TensorDescriber = Callable[[torch.Tensor], object]


def describe_tensor(tensor: torch.Tensor) -> object:
    return compute_checksums([tensor])[0]


def compute_digest(
    value: object, strict: bool = False, describer: TensorDescriber = describe_tensor
) -> str:
    """An object of an unknown type is hashed by its class name, or rejected if `strict`."""
    description = _describe(value, strict, describer)
    return xxh3_128(json.dumps(description, sort_keys=True).encode()).hexdigest()


def compute_model_digest(
    model: torch.nn.Module,
    unhashed_tensors: Set[torch.Tensor] = frozenset(),
    describer: TensorDescriber = describe_tensor,
) -> str:
    """Covers every weight, and plain attributes such as an adapter's scale or a dropout's rate."""
    configs: dict[int, str] = {}  # most modules share one

    def describe_attribute(value: object) -> object:
        if not isinstance(value, PreTrainedConfig):
            return value
        if id(value) not in configs:
            configs[id(value)] = compute_digest(value, describer=describer)
        return configs[id(value)]

    modules = {
        name: {
            key: describe_attribute(item)
            for key, item in vars(module).items()
            if key not in _MODULE_INTERNALS
        }
        | {"class": type(module).__qualname__}
        for name, module in model.named_modules()
    }
    tensors = {
        name: [tensor.dtype, tensor.shape] if tensor in unhashed_tensors else tensor
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
    }
    return compute_digest([modules, tensors], describer=describer)


def _describe(value: object, strict: bool, describer: TensorDescriber) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case torch.dtype() | torch.device() | Enum() | bytes():
            return str(value)
        case torch.Tensor():
            return describer(value)
        case np.ndarray() | np.generic():
            return _describe(value.tolist(), strict, describer)
        case PreTrainedConfig() | GenerationConfig():
            return _describe(vars(value), False, describer)
        case Mapping():
            items = {str(key): item for key, item in value.items() if key not in _IGNORED_KEYS}
            return {key: _describe(item, strict, describer) for key, item in items.items()}
        case list() | tuple():
            return [_describe(item, strict, describer) for item in value]
        case Set():
            return sorted(compute_digest(item, strict, describer) for item in value)
    if strict:
        raise UnidentifiableError(f"a {type(value).__name__} cannot be compared between runs")
    return type(value).__qualname__
