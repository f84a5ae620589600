"""The saved state of a launch. It holds PTX's registers and variables, none of the hardware's.

    header      u64 failed_check: 0, or 1 + the number of the check that failed in the last resume
                u64 for each check: the kernel's fingerprint, the launch's shape, then bases
    each block  u32 pending: 1 if it has work left
                u32 cursor, the next chunk of shared memory that a saving thread may claim
                a record for each thread
                shared variables, packed, then dynamic shared memory; padded to 8
    a record    u32 position: START, FINISHED, or FIRST_SITE + the number of a barrier; u32 unused
                the registers live at that barrier, widest first, with their bases subtracted
                local variables, packed; padded to 8

Blocks and threads are in x, y, z order. Integers are little-endian.
"""

import struct
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from ptx_rewriter.addresses import Base
from ptx_rewriter.errors import CheckpointError
from ptx_rewriter.registers import Symbol

START, FINISHED, FIRST_SITE = range(3)
PENDING, CURSOR, RECORDS = 0, 4, 8
REGISTERS = 8

SHAPE = (
    *(f"%{register}.{axis}" for register in ("nctaid", "ntid") for axis in "xyz"),
    "%dynamic_smem_size",
)
# A kernel may have branched on a pointer's alignment, so a relocated buffer must preserve it.
ALIGNMENT = 256


class Slot(NamedTuple):
    """A register's offset in a thread's record, and the bases to subtract from it."""

    register: Symbol
    offset: int
    relocation: dict[Base, int]


def get_width(register: Symbol) -> int:
    return max(register.variable.size, 1)


def _align_to_8(size: int) -> int:
    return -(-size // 8) * 8


@dataclass(frozen=True)
class Layout:
    fingerprint: int
    pinned: list[Base]
    movable: list[Base]  # pointer arguments, which may change by a multiple of ALIGNMENT
    slots: dict[int, list[Slot]]  # by the barrier's statement
    local: list[Symbol]
    shared: list[Symbol]
    dynamic: Symbol | None

    @property
    def header_size(self) -> int:
        return 8 * (2 + len(SHAPE) + len(self.pinned) + len(self.movable))

    @property
    def local_offset(self) -> int:
        ends = (s.offset + get_width(s.register) for slots in self.slots.values() for s in slots)
        return max(ends, default=REGISTERS)

    @property
    def record_size(self) -> int:
        return _align_to_8(self.local_offset + sum(symbol.variable.size for symbol in self.local))

    @property
    def shared_size(self) -> int:
        return sum(symbol.variable.size for symbol in self.shared)

    def get_block_size(self, threads: int, dynamic_shared: int) -> int:
        return RECORDS + threads * self.record_size + _align_to_8(self.shared_size + dynamic_shared)

    def count_pending_blocks(self, state: bytes | bytearray | memoryview) -> int:
        view = memoryview(state).cast("B")
        fixed_header = struct.Struct(f"<{2 + len(SHAPE)}Q")
        if len(view) < fixed_header.size:
            raise CheckpointError(f"the state is truncated: it has only {len(view)} bytes")
        failed_check, fingerprint, *shape, dynamic_shared = fixed_header.unpack_from(view)
        if fingerprint != self.fingerprint:
            raise CheckpointError("the state was not saved by this kernel's PTX")
        if failed_check:
            raise CheckpointError(
                f"the kernel did not resume: {self._describe_failed_check(failed_check)}"
            )
        stride = self.get_block_size(prod(shape[3:]), dynamic_shared)
        size = self.header_size + prod(shape[:3]) * stride
        if len(view) < size:
            raise CheckpointError(f"the state is truncated: it has {len(view)} of {size} bytes")
        return sum(view[self.header_size + PENDING : size : stride])

    def _describe_failed_check(self, failed_check: int) -> str:
        causes = [
            "its PTX is not the one that saved the state",
            *["the grid's shape has changed"] * 3,
            *["the block's shape has changed"] * 3,
            "the amount of dynamic shared memory has changed",
            *(f"{base} has changed, and the saved values depend on it" for base in self.pinned),
            *(
                f"{base} has changed by other than a multiple of {ALIGNMENT}"
                for base in self.movable
            ),
        ]
        return causes[failed_check - 1] if failed_check <= len(causes) else "the state is corrupt"
