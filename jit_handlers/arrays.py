"""Describes an array's memory, for a session's regions and for an erasure code's shards."""

import sys
from typing import Any, NamedTuple


class Array(NamedTuple):
    source: Any  # the object that is described
    owner: object  # keeps the memory alive, even if `source` gets other storage
    address: int
    size: int  # in bytes
    dtype: object
    shape: tuple[int, ...]
    gpu: int | None
    is_contiguous: bool  # the memory holds the values in C order
    is_writable: bool = True

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def location(self) -> str:
        return "in host memory" if self.gpu is None else f"on cuda:{self.gpu}"

    def overlaps(self, other: "Array") -> bool:
        return (
            self.address < other.address + other.size and other.address < self.address + self.size
        )

    def has_moved(self) -> bool:
        """Returns whether `source` is a tensor that now has other storage or another layout."""
        tensor = self.source
        return is_tensor(tensor) and (
            (tensor.data_ptr(), tensor.nbytes, tensor.shape, tensor.is_contiguous())
            != (self.address, self.size, self.shape, self.is_contiguous)
        )

    def get_current_stream(self) -> int:
        """Returns the handle of torch's or CuPy's current stream, or 0 for another library."""
        if is_tensor(self.source):
            return int(sys.modules["torch"].cuda.current_stream(self.gpu).cuda_stream)
        if type(self.source).__module__.partition(".")[0] == "cupy":
            return int(sys.modules["cupy"].cuda.get_current_stream(self.gpu).ptr)
        return 0


def is_tensor(value: object) -> bool:
    """Never imports torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def describe_array(array: Any, name: str) -> Array:
    """Describes a torch tensor or a NumPy array. `name` is the subject of error messages.

    Raises TypeError or ValueError unless its values are plain bytes on a CPU or a CUDA GPU.
    """
    if is_tensor(array):
        return _describe_tensor(array, name)
    if array.dtype.hasobject:
        raise TypeError(f"{name} has the dtype {array.dtype}, which holds pointers")
    return Array(
        source=array,
        owner=array.view(),  # a view makes NumPy refuse to resize the array in place
        address=array.ctypes.data,
        size=array.nbytes,
        dtype=array.dtype,
        shape=array.shape,
        gpu=None,
        is_contiguous=array.flags.c_contiguous,
        is_writable=array.flags.writeable,
    )


def _describe_tensor(tensor: Any, name: str) -> Array:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{name} is on the {tensor.device.type} device, not a CPU or a CUDA GPU")
    if tensor.layout != sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is sparse, quantized or nested: pass its plain tensors")
    if tensor.nbytes and not tensor.data_ptr():
        raise TypeError(f"{name} has no storage of its own: pass the plain tensors that it wraps")
    return Array(
        source=tensor,
        owner=tensor.detach(),
        address=tensor.data_ptr(),
        size=tensor.nbytes,
        dtype=tensor.dtype,
        shape=tuple(tensor.shape),
        gpu=tensor.get_device() if tensor.is_cuda else None,
        is_contiguous=tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()),
    )
