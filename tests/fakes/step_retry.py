"""A fake of what a step-retry adapter uses: the shim and PyTorch's CUDA allocator."""

import weakref
from collections import defaultdict, deque
from itertools import count
from types import SimpleNamespace as Namespace

import torch
from concordia_retry import gpu_state, isolation, quarantine, scrubber, shim

from tests.support.kv_rows import install_host_driver


class Allocation:
    """Stands for a GPU tensor: its block is free again once nothing refers to it."""

    def __init__(self, address, size):
        self.address, self.size = address, size


class Gpu:
    """The shim and the allocator. `add_hook` runs an action at a named point of their work."""

    def __init__(self):
        self.is_enabled = self.is_in_step = self.is_fault_pending = False
        self.has_protection_ended = self.has_latent_fault = self.has_journal = False
        self.is_gap_open = self.is_log_full = False
        self.rejected_baseline_count = 0
        self.standby_time = 0.0  # when the standby is complete
        self.disabled_reason = None
        self.gap_reasons, self.baselines, self.retries, self.refusals = [], [], [], []
        self.live_blocks, self.free_blocks, self.external_bytes = {}, {}, 0
        self.snapshot_count, self.seconds = 0, 100.0
        self.fault_callbacks, self.repairs = [], []
        self.weight_values, self._saved_weight_values = torch.arange(1, 38, dtype=torch.int16), None
        self._hooks, self._addresses = defaultdict(deque), count(1 << 60, 1 << 30)

    def install(self, monkeypatch):
        names = """enable_step_retry disable_step_retry open_gap get_step_status acknowledge_faults
            report_retry refuse_retry start_repair get_allocated_bytes save_baseline
            is_standby_pending"""
        for name in names.split():
            monkeypatch.setattr(shim, name, getattr(self, name))
        library = Namespace(concordia_begin_step=self.begin_step, concordia_end_step=self.end_step)
        monkeypatch.setattr(shim, "quick_library", library)
        monkeypatch.setattr(shim, "is_loaded", lambda: True)
        install_host_driver(monkeypatch, lambda: self.run_work("kv_handler"))

        monkeypatch.setattr(torch.cuda, "synchronize", self.synchronize)
        monkeypatch.setattr(torch.cuda, "memory_snapshot", self.get_snapshot)
        monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
        monkeypatch.setattr(torch._C, "_cuda_memoryStats", self.get_statistics, raising=False)
        zeros = torch.zeros
        monkeypatch.setattr(
            torch, "zeros", lambda *sizes, pin_memory=False, **options: zeros(*sizes, **options)
        )

    def install_clock(self, monkeypatch, *modules):
        clock = Namespace(monotonic=lambda: self.seconds, monotonic_ns=lambda: 0)
        for module in (gpu_state, isolation, quarantine, scrubber, *modules):
            monkeypatch.setattr(module, "time", clock)

    def reset(self):
        """For another adapter in the same process."""
        self._hooks.clear()
        self.baselines.clear()
        self.is_fault_pending = self.has_protection_ended = False
        self.enable_step_retry()

    def add_hook(self, point, action, skip_count=0):
        """Runs `action` once, after the point's earlier hooks and `skip_count` more visits."""
        self._hooks[point] += [*[None] * skip_count, action]

    def run_work(self, point):
        """Returns whether the work at `point` runs, or is dropped after a fault."""
        if self._hooks[point] and (action := self._hooks[point].popleft()):
            action()
        return not (self.is_in_step and self.is_fault_pending)

    def inject_fault(self):
        if not self.is_enabled:  # exact replay hides it
            return
        self.is_fault_pending, self.has_latent_fault = True, False
        if self._saved_weight_values is not None and not self.has_journal:
            self.weight_values.copy_(self._saved_weight_values)
        for callback in self.fault_callbacks:
            callback()

    def start_repair(self, description):
        self.repairs.append(description)
        self.inject_fault()

    def synchronize(self):
        if self.has_latent_fault:
            self.inject_fault()

    def enable_step_retry(self):
        self.is_enabled = self.is_gap_open = True

    def disable_step_retry(self, reason):
        self.run_work("disable")
        self.is_enabled, self.disabled_reason = False, reason

    def open_gap(self, reason):
        self.is_gap_open = True
        self.gap_reasons.append(reason)

    def get_step_status(self):
        status = shim.FAULT_PENDING if self.is_fault_pending else 0
        if self.has_protection_ended or not self.is_enabled:
            return status | shim.PROTECTION_ENDED
        if self.is_log_full:
            return status | shim.BASELINE_STALE | shim.LOG_FULL
        return status | (shim.BASELINE_STALE if self.is_gap_open or self.has_journal else 0)

    def is_standby_pending(self):
        return self.seconds < self.standby_time

    def begin_step(self):
        self.is_in_step = self.is_enabled
        return self.get_step_status()

    def end_step(self):
        self.is_in_step = False
        return self.get_step_status()

    def acknowledge_faults(self):
        self.is_fault_pending = False

    def report_retry(self, duration_ns, request_count, damaged_block_count):
        self.retries.append((request_count, damaged_block_count))

    def refuse_retry(self, reason):
        self.has_protection_ended = True
        self.refusals.append(reason)

    def save_baseline(self, excluded_ranges):
        assert not self.is_in_step
        self.run_work("baseline")
        if self.get_step_status() & (shim.FAULT_PENDING | shim.PROTECTION_ENDED):
            return False
        if self.is_log_full:
            self.is_gap_open = True
            self.rejected_baseline_count += 1
            return False
        excluded, live = set(excluded_ranges), set(self.live_blocks.items())
        self.baselines.append(Namespace(excluded=excluded, saved=live - excluded))
        self._saved_weight_values = self.weight_values.clone()
        self.is_gap_open = self.has_journal = False
        return True

    def allocate(self, size, address=None):
        """Reuses a free block of that size, as the caching allocator does."""
        candidates = (each for each, free_size in self.free_blocks.items() if free_size == size)
        address = address or next(candidates, None) or next(self._addresses)
        self.free_blocks.pop(address, None)
        self.live_blocks[address] = size
        allocation = Allocation(address, size)
        weakref.finalize(allocation, self._free_block, address)
        return allocation

    def _free_block(self, address):
        self.free_blocks[address] = self.live_blocks.pop(address)

    def _get_reserved_bytes(self):
        return sum((self.live_blocks | self.free_blocks).values())

    def get_allocated_bytes(self):
        return self._get_reserved_bytes() + self.external_bytes

    def get_block_streams(self):
        """By address. The default is stream 0."""
        return {}

    def get_snapshot(self):
        self.snapshot_count += 1
        streams = self.get_block_streams()
        states = {"active_allocated": dict(self.live_blocks), "inactive": dict(self.free_blocks)}
        return [
            {
                "total_size": size,
                "stream": streams.get(address, 0),
                "blocks": [{"address": address, "size": size, "state": state}],
            }
            for state, blocks in states.items()
            for address, size in blocks.items()
        ]

    def get_statistics(self, device_index):
        large_bytes = sum(size for size in self.live_blocks.values() if size > 1 << 20)
        return {
            "allocation": {"all": {"current": len(self.live_blocks)}},
            "requested_bytes": {"large_pool": {"current": large_bytes}},
            "reserved_bytes": {"all": {"current": self._get_reserved_bytes()}},
        }
