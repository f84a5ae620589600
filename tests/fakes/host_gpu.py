"""The shim and the allocator for an engine whose GPU memory is on the host."""

import weakref
from random import Random

import torch
from concordia_retry.wrapping import wrap_method
from triton.runtime.interpreter import GridExecutor

from . import host_graph
from .host_cuda import Location, allocation_streams, list_storages
from .step_retry import Gpu


def _get_range(storage):
    return storage.data_ptr(), storage.nbytes()


def _view_bytes(storage):
    with torch._C.DisableTorchFunction():
        return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


class HostGpu(Gpu):
    """A fault overwrites all pinned memory, and all device memory but part of the KV pool. Only the
    baseline's part is restored, so the engine must rewrite the rest before it reads it.
    """

    def __init__(self):
        super().__init__()
        self.random, self.kv_damage_bytes = Random(0), 64
        self._saved_contents = weakref.WeakKeyDictionary()  # by storage
        self._excluded_ranges = set()

    @property
    def live_blocks(self):
        return dict(map(_get_range, list_storages(Location.DEVICE)))

    @live_blocks.setter
    def live_blocks(self, _):
        pass

    def get_block_streams(self):
        return {storage.data_ptr(): stream for storage, stream in list(allocation_streams.items())}

    def install(self, monkeypatch):
        zeros, current_stream = torch.zeros, torch.cuda.current_stream
        super().install(monkeypatch)
        torch.zeros, torch.cuda.current_stream = zeros, current_stream
        monkeypatch.setattr(GridExecutor, "__call__", GridExecutor.__call__)
        wrap_method(GridExecutor, "__call__", self.launch_kernel)

    def save_baseline(self, excluded_ranges):
        if not super().save_baseline(excluded_ranges):
            return False
        self._excluded_ranges = set(excluded_ranges)
        self._saved_contents.clear()
        for storage in list_storages(Location.DEVICE):
            if _get_range(storage) not in self._excluded_ranges:
                self._saved_contents[storage] = _view_bytes(storage).copy()
        return True

    def inject_fault(self):
        super().inject_fault()
        for storage in list_storages(Location.PINNED):
            # The scrubber's flags have 8 bytes. A write to them discards all KV.
            if storage.nbytes() != 8 or (self.kv_damage_bytes and self.random.random() < 0.2):
                self._overwrite_bytes(_view_bytes(storage))

    def acknowledge_faults(self):
        """PyTorch's operators have gone on running, so device memory is rolled back only now."""
        for storage in list_storages(Location.DEVICE):
            content = _view_bytes(storage)
            if storage in self._saved_contents:
                content[:] = self._saved_contents[storage]
            elif _get_range(storage) in self._excluded_ranges:
                start = self.random.randrange(len(content) // 4)
                self._overwrite_bytes(content[start : start + self.kv_damage_bytes])
            else:
                self._overwrite_bytes(content)
        super().acknowledge_faults()

    def overwrite_kv_pool(self):
        """And its records, as when a recovery replaces the GPU's memory."""
        for storage in list_storages(Location.DEVICE):
            if _get_range(storage) in self._excluded_ranges:
                self._overwrite_bytes(_view_bytes(storage))

    def _overwrite_bytes(self, content):
        content[:] = self.random.choice([0, 1, 0xFF])

    def launch_kernel(self, original, *arguments, **keywords):
        self.has_journal |= not self.is_in_step
        if self.run_work("kernel"):
            host_graph.launch_kernel(original, *arguments, **keywords)
