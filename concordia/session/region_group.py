"""The regions of one device, a GPU or the host, and the scan passes that their handlers need."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from concordia.checkpoint import transfer
from concordia.checkpoint.transfer import Spans
from concordia.log import PAGE, Log, View
from concordia.session.errors import MissedWrite
from concordia.session.regions import Region
from jit_handlers.scans import (
    FINGERPRINT_BYTES,
    Changes,
    Memory,
    Operator,
    Pass,
    Pool,
    Scanner,
    Specialization,
    Words,
    create_span_table,
)

if TYPE_CHECKING:
    from concordia.session.scratch_device import ScratchDevice

AUDIT_SPANS = 4  # audited in rotation at each checkpoint with audit=False: 8 MiB

# In the order of the span table. Handlers that rely on the caller come last.
_OPERATORS: dict[str, Operator | None] = {
    "fingerprint": "delta",
    "shadow": "shadow",
    "dense": "dense",
    "paged": "listed",
    "immutable": None,
}
_AUDITED_HANDLERS = ("paged", "immutable")


@dataclass(eq=False)
class _TrackedRegion:
    region: Region
    fingerprints: int
    shadow: int
    table: Words
    specialization: Specialization
    # False until a fingerprint pass has made the log match the region, as other handlers need.
    has_baseline: bool = False

    @property
    def operator(self) -> Operator | None:
        return _OPERATORS[self.region.handler] if self.has_baseline else "delta"


@dataclass
class _ScanPlan:
    spans: Spans
    passes: list[Pass] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)
    flags: set[tuple[int, int]] = field(default_factory=set)  # cleared after the scan
    without_baseline: list[_TrackedRegion] = field(default_factory=list)
    audit_pass: Pass | None = None
    max_page_count: int = 0


def _open_scanner(
    gpu: int | None, seed: int, capacity: int
) -> tuple[Memory, Scanner, "ScratchDevice | None"]:
    """The last result is the device, if concordia-run protects it."""
    # Both imports are slow, and the GPU's needs a driver.
    if gpu is None:
        from jit_handlers.host import HostDevice, HostScanner

        return HostDevice(), HostScanner(seed, capacity), None
    from concordia.session.scratch_device import ScratchDevice
    from jit_handlers.fingerprint import Fingerprinter
    from jit_handlers.worker import Worker

    device = ScratchDevice(gpu)
    with ExitStack() as cleanup:
        cleanup.callback(device.close)
        with device.use_context():
            scanner = Fingerprinter(device, Worker(device), seed, capacity)
        cleanup.pop_all()
    return device, scanner, device if device.is_protected else None


class RegionGroup:
    """A checkpoint is `start`, `save_overflow` and `drain_if_protected` before the regions may
    change, then `finish`. If `is_stale` holds before `finish`, or after `restore`, the caller must
    start again with a new group.
    """

    def __init__(self, gpu: int | None, seed: int, capacity: int) -> None:
        self._gpu = gpu
        self._memory, self._scanner, self._scratch = _open_scanner(gpu, seed, capacity)
        self._tracked: dict[str, _TrackedRegion] = {}
        self._plan: _ScanPlan | None = None
        self._next_audit_span = 0
        self._scan_result: tuple[Spans, Changes] | None = None
        self._saved_pages: list[Words] = []
        self._drained_pages: NDArray[np.uint8] | None = None

    @property
    def is_stale(self) -> bool:
        return self._scratch is not None and self._scratch.is_stale

    def close(self) -> None:
        self._memory.close()

    def remove_region(self, name: str) -> None:
        if tracked := self._tracked.pop(name, None):
            self._plan = None
            with self._memory.use_context():
                for address in filter(None, (tracked.fingerprints, tracked.shadow)):
                    self._memory.free(address)

    def add_regions(self, regions: dict[str, Region], log: View) -> None:
        """Tracks the regions that are not tracked yet. No region may be empty."""
        with self._memory.use_context():
            for name, region in regions.items():
                if name not in self._tracked:
                    self._tracked[name] = self._track(region, log)
            self._memory.record_event()
            self._memory.wait_for_event()
        self._plan = None

    def restore(self, log: View) -> None:
        with self._memory.use_context():
            self._memory.wait_for_all()
            try:
                transfer.restore(log, self._scanner, self._get_plan().spans)
            finally:
                if self._scratch:
                    self._scratch.report_program_writes()
        for tracked in self._tracked.values():
            tracked.has_baseline = False
        self._plan = None

    def start(self, stream: int | None, audit_all: bool) -> None:
        """Queues the scan on the stream, or on the current one of the first region's library."""
        plan = self._active_plan = self._get_plan()
        self._audit_passes = self._plan_next_audit(plan, audit_all)
        self._scan_result, self._saved_pages, self._drained_pages = None, [], None
        if stream is None and self._gpu is not None:
            stream = next(iter(self._tracked.values())).region.array.get_current_stream()
        with self._memory.use_context(stream):
            with self._scratch.use_scratch_stream() if self._scratch else nullcontext():
                self._scanner.start(plan.spans.table, plan.passes + self._audit_passes, plan.pools)
                for tracked in plan.without_baseline:
                    if tracked.shadow:
                        array = tracked.region.array
                        self._memory.copy(tracked.shadow, array.address, array.size)
                    tracked.has_baseline, self._plan = True, None
            for address, size in plan.flags:
                self._memory.clear(address, size)
            self._memory.record_event()

    def save_overflow(self, get_writer: Callable[[], Log]) -> None:
        """Saves the pages that overflow the staging buffer. It waits only if that is possible."""
        if self._active_plan.max_page_count <= self._scanner.capacity:
            return
        with self._memory.use_context():
            spans, changes = self._collect()
            if changes.overflow_counts is None:
                return
            log, scanner = get_writer(), self._scanner
            pending_windows: list[Spans] = []
            while (
                pending_windows := transfer.split_into_windows(scanner, spans, changes)
                + pending_windows
            ):
                self._saved_pages.append(transfer.save(log, scanner.drain, spans, changes))
                spans = pending_windows.pop(0)
                changes = scanner.scan("delta", spans.table)
            # The first audit cannot distinguish overflow from a missed write.
            if self._audit_passes:
                self._saved_pages.append(transfer.save(log, scanner.drain, spans, changes))
                spans = self._active_plan.spans
                scanner.start(spans.table, self._audit_passes)
                self._memory.record_event()
                self._memory.wait_for_event()
                changes = scanner.collect()
            self._scan_result = spans, changes

    def drain_if_protected(self) -> None:
        """A scan that a fault interrupts can be repeated only until the regions change."""
        if self._scratch:
            with self._memory.use_context():
                self._drained_pages = self._scanner.drain(self._collect()[1])

    def finish(self, log: Log) -> list[Words]:
        """Appends the staged pages to the transaction, and returns all changed log pages."""
        with self._memory.use_context():
            spans, changes = self._collect()
            if changes.audit_failure_page is not None:
                raise self._create_missed_write_error(
                    int(spans.to_log_pages(np.array([changes.audit_failure_page], "u8"))[0])
                )
            return [*self._saved_pages, transfer.save(log, self._drain, spans, changes)]

    def _drain(self, changes: Changes) -> NDArray[np.uint8]:
        return self._scanner.drain(changes) if self._drained_pages is None else self._drained_pages

    def _collect(self) -> tuple[Spans, Changes]:
        if self._scan_result is None:
            self._memory.wait_for_event()
            self._scan_result = self._active_plan.spans, self._scanner.collect()
        return self._scan_result

    def _track(self, region: Region, log: View) -> _TrackedRegion:
        entry, memory = region.entry, self._memory
        fingerprints = memory.allocate(entry.pages * FINGERPRINT_BYTES)
        memory.upload(fingerprints, transfer.load_fingerprints(log, entry.first_page, entry.pages))
        shadow = 0
        if region.handler == "shadow":
            shadow = memory.allocate(entry.pages * PAGE)
            memory.clear(shadow, entry.pages * PAGE)
        table = create_span_table(region.array.address, entry.size, fingerprints, shadow)
        return _TrackedRegion(region, fingerprints, shadow, table, Specialization.of(table))

    def _get_plan(self) -> _ScanPlan:
        if self._plan is None:
            self._plan = _create_plan(list(self._tracked.values()))
        return self._plan

    def _plan_next_audit(self, plan: _ScanPlan, audit_all: bool) -> list[Pass]:
        if plan.audit_pass is None:
            return []
        if audit_all:
            return [plan.audit_pass]
        _, first_span, span_count, specialization = plan.audit_pass
        start = self._next_audit_span if self._next_audit_span < span_count else 0
        self._next_audit_span = min(span_count, start + AUDIT_SPANS)
        return [Pass("audit", first_span + start, self._next_audit_span - start, specialization)]

    def _create_missed_write_error(self, page: int) -> MissedWrite:
        (region,) = (
            tracked.region
            for tracked in self._tracked.values()
            if 0 <= page - tracked.region.entry.first_page < tracked.region.entry.pages
        )
        violation = "is not marked dirty" if region.paging else "is registered as immutable"
        return MissedWrite(
            f"{region.entry.name!r} changed in the {PAGE} bytes from byte "
            f"{(page - region.entry.first_page) * PAGE}, but {violation} there"
        )


def _create_plan(regions: list[_TrackedRegion]) -> _ScanPlan:
    """Merges regions with the same operator and specialization into one pass."""
    handler_order = list(_OPERATORS)
    regions.sort(
        key=lambda tracked: (
            handler_order.index(tracked.region.handler),
            tracked.has_baseline,
            tracked.specialization,
        )
    )
    plan = _ScanPlan(
        Spans.join((tracked.table, tracked.region.entry.first_page) for tracked in regions)
    )
    table, first_span = plan.spans.table, 0
    for tracked in regions:
        operator, paging, span_count = tracked.operator, tracked.region.paging, len(tracked.table)
        if tracked.region.handler in _AUDITED_HANDLERS and plan.audit_pass is None:
            plan.audit_pass = Pass(
                "audit", first_span, len(table) - first_span, Specialization.of(table[first_span:])
            )
        if not tracked.has_baseline:
            plan.without_baseline.append(tracked)
        if paging:
            plan.flags.add((paging.flags.address, paging.flags.size))
        if paging and operator == "listed":
            plan.pools.append(paging.create_pool(first_span))
        elif operator:
            _append_or_merge_pass(
                plan.passes, Pass(operator, first_span, span_count, tracked.specialization)
            )
        plan.max_page_count += tracked.region.entry.pages if operator else 0
        first_span += span_count
    if plan.audit_pass and plan.pools:
        plan.passes.append(plan.audit_pass._replace(operator="listed"))
    return plan


def _append_or_merge_pass(passes: list[Pass], new_pass: Pass) -> None:
    if passes:
        last = passes[-1]
        is_adjacent = last.first_span + last.span_count == new_pass.first_span
        if is_adjacent and (last.operator, last.specialization) == (
            new_pass.operator,
            new_pass.specialization,
        ):
            passes[-1] = last._replace(span_count=last.span_count + new_pass.span_count)
            return
    passes.append(new_pass)
