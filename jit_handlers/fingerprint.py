"""The host side of the GPU's handlers: their tables, staging buffer and results."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jit_handlers.compiler import SOURCES, STACK_BYTES, CompileResult, compile_cached, link_cubin
from jit_handlers.device import Device, DriverError
from jit_handlers.layout import MAX_PUBLISHED_PAGES, PAGE_BYTES, SPAN_PAGES, ffi
from jit_handlers.scans import (
    Changes,
    Operator,
    Pass,
    Pool,
    Specialization,
    Words,
    compute_host_fingerprint,
    derive_keys,
)
from jit_handlers.worker import THREADS, Worker

_RECORD_WORDS = ffi.sizeof("struct record") // 8
_FULL_SPANS = Specialization(16, True)
_OPERATOR_SOURCES = {
    **dict.fromkeys(("delta", "compare", "restore", "publish"), "fingerprint.cu"),
    **dict.fromkeys(("dense", "shadow", "mark", "listed", "audit"), "handlers.cu"),
}

Step = tuple[str, int, int, Specialization]  # a Pass, with an operator that may be an internal one


@functools.cache
def _compile_handlers(
    source: str, architecture: int, specialization: Specialization
) -> CompileResult:
    return compile_cached(
        SOURCES / source,
        architecture,
        {"ALIGNMENT": specialization.alignment, "FULL_SPANS": specialization.has_full_spans},
    )


def get_min_stack_bytes(architecture: int) -> int:
    """Returns the stack size for a worker that only scans and restores full spans."""
    return int(
        min(
            _compile_handlers(_OPERATOR_SOURCES["delta"], architecture, _FULL_SPANS).stack_bytes,
            STACK_BYTES,
        )
    )


class Fingerprinter:
    """Scans tables of spans through the worker. `pages` is the host's staging buffer.

    A scan that repeats the last one uploads nothing, so it costs one launch.
    """

    def __init__(self, device: Device, worker: Worker, seed: int, capacity: int) -> None:
        self._device, self._worker, self._seed, self.capacity = device, worker, seed, capacity
        self.zero_fingerprint = compute_host_fingerprint(bytes(PAGE_BYTES), seed)
        staging = device.pin(capacity * PAGE_BYTES)
        self.pages = staging.bytes.reshape(capacity, PAGE_BYTES)
        record_bytes = capacity * ffi.sizeof("struct record")
        staged, zeroed = device.pin(record_bytes), device.pin(record_bytes)
        self._staged, self._zeroed = (
            memory.bytes.view(np.uint64).reshape(capacity, _RECORD_WORDS)
            for memory in (staged, zeroed)
        )
        counts = device.pin(ffi.sizeof("struct counts"))
        self._counts = ffi.cast("struct counts *", counts.address)

        self._host_scan = device.pin(ffi.sizeof("struct scan"))
        self._host_scan.bytes[:] = 0
        self._scan = ffi.cast("struct scan *", self._host_scan.address)
        self._scan[0] = {
            "keys": derive_keys(seed),
            "capacity": capacity,
            "staging": device.allocate(capacity * PAGE_BYTES),
            "staged_records": device.allocate(record_bytes),
            "zeroed_records": device.allocate(record_bytes),
            "host_counts": counts.address,
            "host_staging": staging.address,
            "host_staged_records": staged.address,
            "host_zeroed_records": zeroed.address,
        }
        self._scan_address = device.allocate(ffi.sizeof("struct scan"))
        self._buffer_sizes: dict[str, int] = {}
        self._modules: dict[tuple[str, Specialization], Any] = {}
        self._spans: Words = np.empty((0, 4), np.uint64)
        self._specialization: Specialization | None = None
        self._pools: Sequence[Pool] = ()
        self._steps: Sequence[Step] | None = None
        self._tasks: list[tuple[str, int]] = []
        self._is_published = False  # whether `publish` has copied the last scan's pages to the host
        for operator in ("delta", "compare", "restore"):  # a recovery has no time to compile
            self._install_operator(operator, _FULL_SPANS)

    def prepare(self, operator: Operator, spans: Words) -> None:
        """Queues everything except the worker's launch, so that the caller can insert a wait."""
        self._use_spans(spans)
        self._submit([(operator, 0, len(spans), self._get_specialization())])

    def start(self, spans: Words, passes: Sequence[Pass], pools: Sequence[Pool] = ()) -> None:
        self._use_spans(spans)
        steps: Sequence[Step] = passes
        if pools:
            self._use_pools(pools)
            steps = [("mark", 0, len(pools), _FULL_SPANS), *passes]
        self._submit(steps)
        self._worker.launch()

    def scan(self, operator: Operator, spans: Words) -> Changes:
        self.prepare(operator, spans)
        self._worker.launch()
        return self.wait_for_changes()

    def wait_for_changes(self) -> Changes:
        """Waits for the scan."""
        self._device.synchronize()
        return self.collect()

    def collect(self) -> Changes:
        """Returns the results of a finished scan. They are valid until the next scan."""
        if self._worker.pending:
            raise DriverError("the worker exited with a task pending")
        scan, counts = self._scan, self._counts
        staged, zeroed = self._staged[: counts.staged], self._zeroed[: counts.zeroed]
        max_count, overflow_counts = max(counts.staged, counts.zeroed), None
        self._is_published = max_count <= MAX_PUBLISHED_PAGES
        if not self._is_published:
            self._device.download(staged, scan.staged_records)
            self._device.download(zeroed, scan.zeroed_records)
            if max_count > self.capacity:
                overflow_counts = np.empty(len(self._spans), np.uint32)
                self._device.download(overflow_counts, scan.overflow_counts)
                self._device.clear(scan.overflow_counts, overflow_counts.nbytes)
            self._device.synchronize()
        audit_failure_page = (
            ~counts.audit_failure_page % 2**64 if counts.audit_failure_page else None
        )
        return Changes(
            staged[:, 0],
            staged[:, 1:] ^ self.zero_fingerprint,
            zeroed[:, 0],
            overflow_counts,
            audit_failure_page,
        )

    def drain(self, changes: Changes) -> NDArray[np.uint8]:
        """Returns the pages that the scan staged."""
        pages = self.pages[: len(changes.pages)]
        if not self._is_published:
            self._device.download(pages, self._scan.staging)
            self._device.synchronize()
        if len(pages):
            self._verify_first_page(pages[0], changes)
        return pages

    def drain_to(self, changes: Changes, pieces: Iterable[NDArray[np.uint8]]) -> None:
        """Copies the staged pages, in order, straight to pieces of host memory."""
        address, first_page = self._scan.staging, None
        for piece in pieces:
            self._device.download(piece, address)
            address += piece.nbytes
            first_page = piece[0] if first_page is None else first_page
        self._device.synchronize()
        if first_page is not None:
            self._verify_first_page(first_page, changes)

    def restore(self, spans: Words, sources: Words) -> tuple[int, int]:
        self._device.upload(self._scan.staging, sources)
        self.scan("restore", spans)
        return int(self._counts.restored), int(self._counts.mismatched)

    def _verify_first_page(self, first_page: NDArray[np.uint8], changes: Changes) -> None:
        """One page per drain detects a handler that is miscompiled or fails on this GPU."""
        if (
            compute_host_fingerprint(first_page, self._seed).tolist()
            != changes.fingerprints[0].tolist()
        ):
            raise DriverError("the GPU and the host disagree on a fingerprint")

    def _submit(self, steps: Sequence[Step]) -> None:
        if steps != self._steps:
            self._steps, self._tasks = None, []
            for index, (operator, first, count, specialization) in enumerate(
                [*steps, ("publish", 0, 0, _FULL_SPANS)]
            ):
                self._scan.passes[index] = self._scan_address, first, count
                argument = self._scan_address + ffi.offsetof("struct scan", "passes", index)
                self._tasks.append((self._install_operator(operator, specialization), argument))
            self._device.upload(self._scan_address, self._host_scan.bytes)
            self._steps = steps
        for label, argument in self._tasks:
            self._worker.submit(label, argument)

    def _install_operator(self, operator: str, specialization: Specialization) -> str:
        """Installs `operator` for `specialization` if necessary, and returns its label."""
        label = f"{operator}/{specialization.alignment}/{specialization.has_full_spans}"
        source = _OPERATOR_SOURCES[operator]
        if label not in self._worker.slots:
            if not specialization.has_full_spans:
                self._reserve("scratch", self._worker.blocks * THREADS // 32 * PAGE_BYTES)
            if (source, specialization) not in self._modules:
                cubin, stack_bytes = _compile_handlers(
                    source, self._device.architecture, specialization
                )
                if stack_bytes > self._worker.stack_bytes:
                    raise DriverError(f"{source} needs more stack than the worker has")
                self._modules[source, specialization] = self._device.load_module(link_cubin(cubin))
            self._worker.install(self._modules[source, specialization], operator, label)
        return label

    def _get_specialization(self) -> Specialization:
        self._specialization = self._specialization or Specialization.of(self._spans)
        return self._specialization

    def _use_spans(self, spans: Words) -> None:
        if spans is not self._spans:
            self._reserve("overflow_counts", 4 * len(spans))
            self._device.upload(self._reserve("spans", spans.nbytes), spans)
            self._spans, self._specialization, self._pools = spans, None, ()

    def _use_pools(self, pools: Sequence[Pool]) -> None:
        if pools is not self._pools:
            table, pages = np.array(pools, np.uint64), len(self._spans) * SPAN_PAGES
            self._reserve("marks", pages // 8)
            self._reserve("list", pages * 4)
            self._device.upload(self._reserve("pools", table.nbytes), table)
            self._pools = pools

    def _reserve(self, field: str, size: int) -> int:
        """Grows the buffer in `field` to at least `size` bytes. A new buffer is zeroed."""
        if size > self._buffer_sizes.get(field, -1):
            if field in self._buffer_sizes:
                self._device.free(getattr(self._scan, field))
            self._buffer_sizes[field] = size = max(PAGE_BYTES, 1 << (size - 1).bit_length())
            setattr(self._scan, field, self._device.allocate(size))
            self._device.clear(getattr(self._scan, field), size)
            self._steps = None
        return int(getattr(self._scan, field))
