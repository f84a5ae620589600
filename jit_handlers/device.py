"""Wrappers, which raise errors, for the driver calls that the engine and sessions use."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

__all__ = [
    "Device",
    "DriverError",
    "HostMemory",
    "Mapping",
    "check",
    "cu",
    "get_architecture",
    "get_attribute",
]

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


class DriverError(RuntimeError):
    """A call into the driver or NVRTC failed."""


def check(result: tuple[Any, ...]) -> Any:
    """Raises DriverError if a cuda.bindings call failed, and otherwise returns its outputs."""
    status, *values = result
    if status:
        raise DriverError(status.name)
    return values[0] if len(values) == 1 else values


def get_attribute(device: Any, name: str) -> int:
    """Needs no context, which a GPU in exclusive mode may deny."""
    attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(attribute, device)))


def get_architecture(device: Any) -> int:
    """Returns 90 for sm_90."""
    major, minor = (
        get_attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR")
    )
    return 10 * major + minor


class HostMemory:
    """Pinned memory, which the GPU sees at the same address."""

    def __init__(self, size: int) -> None:
        self.address = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))


class Device:
    """A GPU's primary context and one stream.

    By default the context stays current, and `wait` blocks, since a barrier can take long. With
    `guest`, in another program's process, the context is current only inside `using`.
    """

    def __init__(self, ordinal: int = 0, guest: bool = False) -> None:
        check(cu.cuInit(0))
        self.handle = check(cu.cuDeviceGet(ordinal))
        self._context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self._allocations: set[int] = set()
        self._pinned: list[HostMemory] = []
        self._modules: list[Any] = []
        self.stream: Any = None
        flags = cu.CUevent_flags
        event_flags = flags.CU_EVENT_DISABLE_TIMING if guest else flags.CU_EVENT_BLOCKING_SYNC
        with self.use_context():
            stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._event = check(cu.cuEventCreate(event_flags))
        self.stream = stream
        if not guest:
            check(cu.cuCtxSetCurrent(self._context))
        self.architecture = get_architecture(self.handle)

    @contextmanager
    def use_context(self, stream: int | None = None) -> Iterator[None]:
        """Makes the context current, and sends work to the program's `stream` if one is given."""
        own_stream = self.stream
        cu.cuCtxPushCurrent(self._context)  # a failure is reported by the next call
        # Otherwise these waits and allocations would invalidate another thread's graph capture.
        _, mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)
        try:
            if stream is not None:
                self.stream = cu.CUstream(stream)
                if check(cu.cuStreamIsCapturing(self.stream)):
                    raise DriverError("a checkpoint cannot be captured in a CUDA graph")
            yield
        finally:
            self.stream = own_stream
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def close(self) -> None:
        """Frees all resources. Errors are ignored, since every call fails after a fault."""
        with self.use_context():
            cu.cuCtxSynchronize()
            for address in self._allocations:
                cu.cuMemFree(address)
            for memory in self._pinned:
                cu.cuMemFreeHost(memory.address)
            for module in self._modules:
                cu.cuModuleUnload(module)
            cu.cuEventDestroy(self._event)
            cu.cuStreamDestroy(self.stream)
        cu.cuDevicePrimaryCtxRelease(self.handle)

    def get_attribute(self, name: str) -> int:
        return get_attribute(self.handle, name)

    def shrink_stacks(self) -> None:
        """The default stack, 1 KiB for each resident thread, is half of a context's memory."""
        check(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 0))

    def allocate(self, size: int) -> int:
        self._allocations.add(address := int(check(cu.cuMemAlloc(size))))
        return address

    def free(self, address: int) -> None:
        self._allocations.remove(address)
        check(cu.cuMemFree(address))

    def create_exported_memory(self, size: int) -> int:
        """Returns a descriptor, which alone keeps the memory allocated. `Mapping` maps it."""
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = _DESCRIPTOR
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = int(self.handle)
        memory = check(cu.cuMemCreate(size, properties, 0))
        fd = int(check(cu.cuMemExportToShareableHandle(memory, _DESCRIPTOR, 0)))
        check(cu.cuMemRelease(memory))
        return fd

    def load_module(self, image: bytes) -> Any:
        """`close` unloads the module."""
        self._modules.append(module := check(cu.cuModuleLoadData(image)))
        return module

    def pin(self, size: int) -> HostMemory:
        self._pinned.append(HostMemory(size))
        return self._pinned[-1]

    def copy(self, target: int, source: int, size: int) -> None:
        check(cu.cuMemcpyDtoDAsync(target, source, size, self.stream))

    def clear(self, address: int, size: int) -> None:
        check(cu.cuMemsetD8Async(address, 0, size, self.stream))

    def upload(self, address: int, array: NDArray[Any]) -> None:
        check(cu.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))

    def download(self, array: NDArray[Any], address: int) -> None:
        check(cu.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream))

    def register(self, address: int, size: int) -> None:
        check(cu.cuMemHostRegister(address, size, cu.CU_MEMHOSTREGISTER_DEVICEMAP))

    def unregister(self, address: int) -> None:
        check(cu.cuMemHostUnregister(address))

    def wait_for(self, address: int, value: int) -> None:
        at_least = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ
        check(cu.cuStreamWaitValue32(self.stream, address, value, at_least))

    def write(self, address: int, value: int) -> None:
        check(cu.cuStreamWriteValue32(self.stream, address, value, 0))

    def record_event(self) -> None:
        check(cu.cuEventRecord(self._event, self.stream))

    def wait_for_event(self) -> None:
        """Waits for the work before the last `mark`."""
        check(cu.cuEventSynchronize(self._event))

    def synchronize(self) -> None:
        """Spins, which suits short waits: blocking adds more latency than most of them take."""
        check(cu.cuStreamSynchronize(self.stream))

    def wait_for_all(self) -> None:
        check(cu.cuCtxSynchronize())


class Mapping:
    """Another process's device memory, given as a descriptor."""

    def __init__(self, device: Device, fd: int, size: int) -> None:
        memory = check(cu.cuMemImportFromShareableHandle(fd, _DESCRIPTOR))
        self.size = size
        self.address = int(check(cu.cuMemAddressReserve(size, 0, 0, 0)))
        check(cu.cuMemMap(self.address, size, 0, memory, 0))
        check(cu.cuMemRelease(memory))
        access = cu.CUmemAccessDesc()
        access.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = int(device.handle)
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        check(cu.cuMemSetAccess(self.address, size, [access], 1))

    def close(self) -> None:
        check(cu.cuMemUnmap(self.address, self.size))
        check(cu.cuMemAddressFree(self.address, self.size))
