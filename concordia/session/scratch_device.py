"""Keeps a session's GPU work out of concordia-run's journal. See api/scratch_streams.c."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jit_handlers.device import Device, check, cu

_shim = ctypes.CDLL(None)
_HAS_SHIM = hasattr(_shim, "concordia_mark_scratch_stream")
if _HAS_SHIM:
    _shim.concordia_get_recovery_count.restype = ctypes.c_uint64
    _shim.concordia_mark_scratch_stream.argtypes = ctypes.c_void_p, ctypes.c_uint64
    _shim.concordia_mark_scratch_stream.restype = ctypes.c_bool
    _shim.concordia_unload_scratch_module.argtypes = (ctypes.c_void_p,)


def disable_protection(reason: str) -> None:
    """Does nothing outside concordia-run."""
    if _HAS_SHIM:
        _shim.concordia_disable_protection(reason.encode())


class ScratchDevice(Device):
    """A guest device. If `is_protected`, a recovery does not replay the work on its own stream."""

    def __init__(self, ordinal: int) -> None:
        super().__init__(ordinal, guest=True)
        self._scratch_stream = self.stream
        self._recovery_count = _HAS_SHIM and _shim.concordia_get_recovery_count()
        self.is_protected: bool = _HAS_SHIM and _shim.concordia_mark_scratch_stream(
            int(self.stream), self._recovery_count
        )

    @property
    def is_stale(self) -> bool:
        """Whether a recovery has invalidated this device's memory, and the results of its work."""
        return self.is_protected and _shim.concordia_get_recovery_count() != self._recovery_count

    @contextmanager
    def use_scratch_stream(self) -> Iterator[None]:
        """Inside `use_context`, moves work from the program's stream, but keeps its order."""
        program_stream = self.stream
        if not self.is_protected:
            yield
            return
        try:
            self._switch_stream(self._scratch_stream)
            yield
        finally:
            self._switch_stream(program_stream)

    def load_module(self, image: bytes) -> Any:
        if not self.is_protected:
            return super().load_module(image)
        handle = ctypes.c_void_p()
        check((cu.CUresult(_shim.concordia_load_scratch_module(ctypes.byref(handle), image)),))
        self._modules.append(module := cu.CUmodule(handle.value))
        return module

    def report_program_writes(self) -> None:
        """Call after scratch work has written the program's memory, which no replay would do."""
        if not self.is_protected:
            return
        cu.cuCtxSynchronize()  # recovers from a pending fault, which the gap would make fatal
        if not self.is_stale:
            _shim.concordia_open_gap(b"a Session has restored GPU regions")

    def close(self) -> None:
        with self.use_context():
            while self.is_protected and self._modules:
                _shim.concordia_unload_scratch_module(int(self._modules.pop()))
        super().close()

    def _switch_stream(self, stream: Any) -> None:
        self.record_event()
        self.stream = stream
        check(cu.cuStreamWaitEvent(stream, self._event, 0))
