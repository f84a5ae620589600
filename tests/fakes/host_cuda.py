"""Makes CPU tensors pass for CUDA tensors, so that an engine's GPU worker runs without a GPU.

Import it before the engine. Triton's interpreter runs its kernels. Each storage has a location,
so a test can save, overwrite and count exactly the memory that a GPU would hold or reach.
"""

import os
from enum import Enum
from itertools import count
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device
from torch.utils._pytree import tree_leaves

os.environ["TRITON_INTERPRET"] = "1"

DEVICE = torch.device("cuda", 0)
TOTAL_BYTES = 80 << 30
Location = Enum("Location", "DEVICE PINNED MAPPED")  # MAPPED is a device view of pinned memory
_locations, allocation_streams = WeakKeyDictionary(), WeakKeyDictionary()  # by storage
custom_operators = {}  # the engine's, by qualified name


def list_storages(location):
    return [each for each, value in list(_locations.items()) if value is location and each.nbytes()]


def _is_cuda(value):
    if isinstance(value, torch.Tensor):
        return _locations.get(value.untyped_storage()) in (Location.DEVICE, Location.MAPPED)
    if isinstance(value, str | torch.device):
        return str(value).startswith("cuda")
    return False


def _set_location(result, location, sources=()):
    """Skips tensors that share a storage with one of `sources`."""
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            storage = tensor.untyped_storage()
            if not any(storage is each.untyped_storage() for each in sources):
                _locations.setdefault(storage, location)
                allocation_streams.setdefault(storage, _stream_stack[-1].cuda_stream)
    return result


def _move_tensor(tensor, *arguments, **keywords):
    is_copy = keywords.pop("copy", False)
    device, dtype, is_non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
    if arguments and isinstance(arguments[0], torch.Tensor) and _is_cuda(arguments[0]):
        device = DEVICE
    is_cuda = _is_cuda(device or tensor)
    is_transfer = is_cuda != _is_cuda(tensor)
    target = "meta" if str(device) == "meta" else None
    result = tensor.to(device=target, dtype=dtype, copy=is_copy or is_transfer)
    if is_cuda or (is_transfer and is_non_blocking):
        _set_location(result, Location.DEVICE if is_cuda else Location.PINNED)
    return result


_TENSOR = torch.Tensor
_OVERRIDES = {
    _TENSOR.device.__get__: lambda tensor: DEVICE if _is_cuda(tensor) else tensor.device,
    _TENSOR.is_cuda.__get__: _is_cuda,
    _TENSOR.is_cpu.__get__: lambda tensor: tensor.is_cpu and not _is_cuda(tensor),
    _TENSOR.to: _move_tensor,
    _TENSOR.cpu: lambda tensor: _move_tensor(tensor, "cpu"),
    _TENSOR.pin_memory: lambda tensor: (
        tensor
        if _locations.get(tensor.untyped_storage()) is Location.PINNED
        else _set_location(tensor.clone(), Location.PINNED)
    ),
    _TENSOR.is_pinned: lambda tensor: _locations.get(tensor.untyped_storage()) is Location.PINNED,
}


class HostCudaMode(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if override := _OVERRIDES.get(function):
            return override(*arguments, **keywords)
        if implementation := custom_operators.get(getattr(function, "_qualified_op_name", None)):
            with self:  # the dispatcher would call it without this mode
                return implementation(*arguments, **keywords)
        sources = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
        device = keywords.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        is_cuda = _is_cuda(device) if device is not None else any(map(_is_cuda, sources))
        if _is_cuda(device):
            keywords["device"] = "cpu"
        is_pinned = keywords.pop("pin_memory", False)
        result = function(*arguments, **keywords)
        if is_cuda or is_pinned:
            _set_location(result, Location.DEVICE if is_cuda else Location.PINNED, sources)
        return result


def create_mapped_view(tensor):
    view = torch.from_numpy(tensor.view(torch.uint8).numpy()).view(tensor.dtype)
    return _set_location(view, Location.MAPPED)


class Stream:
    """Also an event, and the context that makes it current. All work is synchronous."""

    device, _handles = DEVICE, count()

    def __init__(self, *_, **__):
        self.cuda_stream = self.stream_id = next(self._handles)

    def __enter__(self):
        _stream_stack.append(self)

    def __exit__(self, *_):
        _stream_stack.pop()

    def query(self, *_):
        return True

    record = synchronize = wait = wait_event = wait_stream = query


_stream_stack = [Stream()]


def _get_properties(*_):
    return SimpleNamespace(
        name="Host",
        major=8,
        minor=0,
        total_memory=TOTAL_BYTES,
        multi_processor_count=4,
        is_integrated=False,
    )


def _install_runtime():
    functions = {
        "current_stream": lambda *_: _stream_stack[-1],
        "default_stream": lambda *_: _stream_stack[0],
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "current_device_index": lambda: 0,
        "get_device_properties": _get_properties,
        "mem_get_info": lambda *_: (TOTAL_BYTES, TOTAL_BYTES),
        "get_memory_info": lambda *_: (TOTAL_BYTES, TOTAL_BYTES),
        "memory_stats": lambda *_: {},
        "memory_reserved": lambda *_: 0,
        "max_memory_allocated": lambda *_: 0,
        "is_current_stream_capturing": lambda: False,
        "Stream": Stream,
        "Event": Stream,
        "stream": lambda stream: stream or _stream_stack[-1],
        "StreamContext": lambda stream: stream,
    }
    for name in ["set_device", "set_device_index", "set_stream", "synchronize", "empty_cache"]:
        functions[name] = lambda *_: None
    functions["reset_peak_memory_stats"] = lambda *_: None
    for module in torch.cuda, torch.accelerator:
        for name in filter(vars(module).__contains__, functions):
            setattr(module, name, functions[name])
    torch.Event = torch.Stream = Stream
    _TENSOR.record_stream = lambda *_: None


_install_runtime()
