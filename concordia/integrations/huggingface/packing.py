"""Serializes nested containers and tensors as JSON plus flat bytes, without pickle."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from concordia.parity.store.checksums import as_bytes

_MAPPINGS = {"dict": dict, "counter": Counter}


def get_dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def from_bytes(data: torch.Tensor, dtype: str, shape: Sequence[int], device: str) -> torch.Tensor:
    """Copies to a new tensor, since `data` may be misaligned for `dtype`."""
    tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    as_bytes(tensor).view(data.shape).copy_(data)
    return tensor


class PackedState:
    """`outline` is `state` with each tensor replaced by its type and the offset of its bytes."""

    def __init__(self, state: object) -> None:
        self._tensors: dict[str, list[torch.Tensor]] = defaultdict(list)
        self._sizes: Counter[str] = Counter()
        self.outline = {"nest": self._create_outline(state), "sizes": self._sizes}
        self.size = self._sizes.total()

    def write(self, out: torch.Tensor) -> None:
        """Makes one copy per device, for any number of tensors."""
        pieces = out.split(list(self._sizes.values()))
        for piece, tensors in zip(pieces, self._tensors.values(), strict=True):
            if tensors[0].device == out.device:
                torch.cat(tensors, out=piece)
            else:
                piece.copy_(torch.cat(tensors))

    def _create_outline(self, value: object) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case torch.Tensor():
                device = str(value.device)
                start = self._sizes[device]
                self._tensors[device].append(as_bytes(value))
                self._sizes[device] += value.nbytes
                return {"tensor": [get_dtype_name(value), list(value.shape), device, start]}
            case list():
                return [self._create_outline(item) for item in value]
            case tuple():
                return {"tuple": self._create_outline(list(value))}
            case dict():
                kind = "counter" if isinstance(value, Counter) else "dict"
                return {kind: [self._create_outline(list(pair)) for pair in value.items()]}
        raise TypeError(f"a state_dict holds a {type(value).__name__}, which cannot be saved")


def unpack(outline: dict[str, Any], data: torch.Tensor, gpu: str) -> Any:
    """Tensors that were on a GPU are placed on `gpu`."""
    sizes = outline["sizes"]
    pieces = dict(zip(sizes, data.split(list(sizes.values())), strict=True))

    def build_value(node: Any) -> Any:
        match node:
            case {"tensor": [dtype, shape, device, start]}:
                size = math.prod(shape) * getattr(torch, dtype).itemsize
                piece = pieces[device][start : start + size]
                return from_bytes(piece, dtype, shape, "cpu" if device == "cpu" else gpu)
            case {"tuple": items}:
                return tuple(build_value(items))
            case dict():
                ((kind, pairs),) = node.items()
                return _MAPPINGS[kind](dict(build_value(pairs)))
            case list():
                return [build_value(item) for item in node]
        return node

    return build_value(outline["nest"])
