"""A named array, its handler and its page range in the log."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from concordia.log import PAGE, PAGE_LIMIT, Entry
from concordia.session.arrays import describe_region_array
from concordia.session.errors import RegionMismatch
from jit_handlers.arrays import Array
from jit_handlers.scans import Pool

HandlerName = Literal["fingerprint", "shadow", "dense", "immutable"]

_MAX_NAME_LENGTH = 1024
_MAX_MISMATCHES_SHOWN = 5


@dataclass(frozen=True, eq=False)
class PagedKV:
    """The handler for a pool of blocks, which reads only those that the runtime marks dirty.

    `dirty` has a byte or bool for each block along `axis`. With a `block_table` of int32 or int64,
    it has one for each of the table's entries instead. A checkpoint clears it.
    """

    dirty: Any
    block_table: Any = None
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Paging:
    """A PagedKV that has been checked against its pool."""

    flags: Array
    table: Array | None
    planes: int
    blocks: int
    block_bytes: int

    @classmethod
    def create(cls, handler: PagedKV, create_pool: Array) -> "Paging":
        flags, axis = describe_region_array(handler.dirty), handler.axis
        table = None if handler.block_table is None else describe_region_array(handler.block_table)
        if not 0 <= axis < len(create_pool.shape):
            raise ValueError(f"it has no axis {axis} for its blocks")
        if flags.gpu != create_pool.gpu or (table and table.gpu != create_pool.gpu):
            raise ValueError("its dirty flags and block table must be on the same device as it is")
        if flags.dtype_name not in ("bool", "uint8", "int8"):
            raise TypeError(f"its dirty flags must be bool or uint8, not {flags.dtype_name}")
        if table and table.dtype_name not in ("int32", "int64"):
            raise TypeError(f"its block table must be int32 or int64, not {table.dtype_name}")
        planes, blocks = math.prod(create_pool.shape[:axis]), create_pool.shape[axis]
        entry_count = math.prod(table.shape) if table else blocks
        if flags.size != entry_count:
            entry_name = "block table entries" if table else "blocks"
            raise ValueError(f"it has {entry_count} {entry_name} but {flags.size} dirty flags")
        return cls(flags, table, planes, blocks, create_pool.size // max(1, planes * blocks))

    def create_pool(self, first_span: int) -> Pool:
        table = self.table
        return Pool(
            first_span,
            self.planes,
            self.blocks,
            self.block_bytes,
            self.flags.address,
            self.flags.size,
            table.address if table else 0,
            8 if table and table.dtype_name == "int64" else 4,
        )


@dataclass(frozen=True, eq=False)
class Region:
    entry: Entry
    array: Array
    handler: HandlerName | Literal["paged"]
    paging: Paging | None

    @classmethod
    def create(
        cls,
        name: str,
        source: Any,
        handler: HandlerName | PagedKV,
        saved: Mapping[str, Entry],
        allocator: "PageAllocator",
    ) -> "Region":
        """A region that matches its `saved` entry reuses its pages, so only changes are saved."""
        if not isinstance(name, str) or not 0 < len(name) <= _MAX_NAME_LENGTH:
            raise ValueError(
                f"a region's name must be a string of 1 to {_MAX_NAME_LENGTH} characters"
            )
        try:
            array = describe_region_array(source)
            paging = Paging.create(handler, array) if isinstance(handler, PagedKV) else None
            if not paging and handler not in get_args(HandlerName):
                choices = ", ".join(get_args(HandlerName))
                raise ValueError(f"its handler is {handler!r}, not one of {choices} or a PagedKV")
            entry = saved.get(name)
            description = array.dtype_name, array.shape, array.size
            if not entry or (entry.dtype, entry.shape, entry.size) != description:
                entry = Entry(name, *description, allocator.allocate_pages(-(-array.size // PAGE)))
        except (TypeError, ValueError) as error:
            error_type = TypeError if isinstance(error, TypeError) else ValueError
            raise error_type(f"cannot register {name!r}: {error}") from None
        return cls(entry, array, "paged" if isinstance(handler, PagedKV) else handler, paging)

    def has_moved(self) -> bool:
        paging = self.paging
        have_flags_moved = paging and (
            paging.flags.has_moved() or (paging.table and paging.table.has_moved())
        )
        return self.array.has_moved() or bool(have_flags_moved)


class PageAllocator:
    """Allocates ranges of log pages that no region uses."""

    def __init__(self, used_entries: Iterable[Entry]) -> None:
        self._free_ranges: list[range] = []
        start = 0
        for first, pages in sorted(
            {(entry.first_page, entry.pages) for entry in used_entries if entry.pages}
        ):
            self._free_ranges.append(range(start, first))
            start = first + pages
        self._free_ranges = [
            free_range
            for free_range in (*self._free_ranges, range(start, PAGE_LIMIT))
            if free_range
        ]

    def allocate_pages(self, page_count: int) -> int:
        for index, free_range in enumerate(self._free_ranges):
            if len(free_range) >= page_count:
                self._free_ranges[index] = free_range[page_count:]
                return free_range.start
        raise ValueError(f"named state is limited to {PAGE_LIMIT * PAGE >> 40} TiB in all")


def require_match(regions: Mapping[str, Region], saved: Mapping[str, Entry]) -> None:
    mismatches = [f"{name!r} is saved but not registered" for name in saved if name not in regions]
    for name, region in regions.items():
        registered, stored = region.entry, saved.get(name)
        if stored is None:
            mismatches.append(f"{name!r} is registered but not saved")
        elif registered.dtype != stored.dtype:
            mismatches.append(
                f"{name!r} has dtype {registered.dtype!r} but was saved as {stored.dtype!r}"
            )
        elif registered.shape != stored.shape:
            mismatches.append(
                f"{name!r} has shape {registered.shape} but was saved as {stored.shape}"
            )
        # Libraries differ on whether types of a few bits are packed.
        elif registered.size != stored.size:
            mismatches.append(
                f"{name!r} has {registered.size} bytes but was saved with {stored.size}"
            )
    if mismatches:
        shown = mismatches[:_MAX_MISMATCHES_SHOWN]
        omitted_count = len(mismatches) - _MAX_MISMATCHES_SHOWN
        summary = "; ".join(shown) + (f"; and {omitted_count} more" if omitted_count > 0 else "")
        raise RegionMismatch(f"the regions differ from the checkpoint's: {summary}")
