"""The code that a hooked instruction jumps to.

Reading the control word is far too slow to do at every hook, so a stub first reads the GPU's
clock, which needs no memory access. An entry hook reads the word only in the first WINDOW_NS of
each PERIOD_NS. Any other hook reads it only if its warp has not yet done so in this period.

Stubs add no registers, and never make a warp diverge. At entry nothing is live. Later hooks use R1,
the stack pointer of a kernel that has no stack; one predicate, kept meanwhile in a low bit of R1 if
the kernel needs it; and uniform registers below UR4, which the compiler does not use. Divergent
parts of a warp can safely share those: UR0 and UR1 only get one value, and UR3 only determines
when to poll.

Most of a hook's cost is the jump to its stub, which misses the instruction cache. A kernel begins
with another miss, for its parameters, so the entry hook prefetches those before it jumps.
"""

import functools
from dataclasses import dataclass, replace
from enum import IntEnum

from sass_patch import instructions as isa

PERIOD_NS = 1 << 18
WINDOW_NS = 1 << 11  # two ticks of the coarsest clock, sm_80's

_FETCH_STEP, _MAX_FETCHES = 256, 2  # bytes apart; by measurement, more cost more than they save

_SCRATCH, _ADDRESS, _LAST_POLL = 1, 0, 3  # R1, UR0 with UR1, UR3
_SPARE_BITS = 8  # below the control word's value, to hold the predicate
_NEGATE = 8
_CACHE_LINE_BYTES = (
    128  # of the instruction cache: a common path that starts on one costs the fewest misses
)


class Control(IntEnum):
    """The values of the 32-bit control word."""

    RUN = 0
    PAUSE = 1
    END = 2  # trap, so that an interrupted kernel cannot appear to have completed


@dataclass(frozen=True)
class EntryResources:
    """The kernel's predicate and stack pointer, as the hooks after its entry use them."""

    predicate: int
    restores_predicate: bool  # for a kernel that uses it
    restores_stack_pointer: bool  # for a kernel that calls a function, such as assert
    scoreboard: int  # on which the load of that stack pointer may still be pending

    def without_restore(self) -> "EntryResources":
        """At an exit nothing has to be restored."""
        return replace(self, restores_predicate=False, restores_stack_pointer=False)


@dataclass(frozen=True)
class Stub:
    """The common path is `test`, the displaced instruction and a branch back. `poll` follows."""

    test: bytes
    poll: bytes

    def wrap_instruction(self, displaced: int, back: int) -> bytes:
        return self.test + isa.assemble([displaced, back]) + self.poll


def create_parameter_fetches(parameters: range) -> list[int]:
    return list(map(isa.fetch_constant, parameters[::_FETCH_STEP][:_MAX_FETCHES]))


@functools.lru_cache(maxsize=256)
def create_entry_stub(
    arch: int,
    address: int,
    fetches: tuple[int, ...],
    stack_pointer_load: int | None,
    records_time: bool,
) -> Stub:
    """`stack_pointer_load` is the kernel's first instruction, or None if it is not needed."""
    record_time = isa.copy_to_uniform(arch, _LAST_POLL, 0) if records_time else []
    test = [
        isa.fetch_constant(
            isa.get_stack_pointer_offset(arch)
        ),  # the launch's shape is in this line
        *fetches,
        isa.read_timer(0),
        *record_time,
        isa.test_bits(0, 0, PERIOD_NS - WINDOW_NS),
    ]
    read = [
        isa.move(0, address & 0xFFFFFFFF),
        isa.move(1, address >> 32),
        isa.load(_SCRATCH, 0),
        isa.shift_left(_SCRATCH, _SPARE_BITS),
    ]
    return _assemble_stub(
        arch, test, _NEGATE, [stack_pointer_load] if stack_pointer_load else [], read, predicate=0
    )


@functools.lru_cache(maxsize=256)
def create_later_stub(arch: int, address: int, resources: EntryResources) -> Stub:
    predicate = resources.predicate
    save = [isa.save_predicate(_SCRATCH, predicate)] if resources.restores_predicate else []
    restore = [isa.restore_predicate(_SCRATCH, predicate)] if save else []
    test = [
        isa.add_scoreboard_wait(resources.scoreboard, isa.read_timer(_SCRATCH)),
        isa.xor_uniform(_SCRATCH, _LAST_POLL),
        *save,
        isa.compare_at_least(predicate, _SCRATCH, PERIOD_NS),
    ]
    read = [
        *restore,
        isa.read_timer(_SCRATCH),
        *isa.copy_to_uniform(arch, _LAST_POLL, _SCRATCH),
        isa.move_uniform(_ADDRESS, address & 0xFFFFFFFF),
        isa.move_uniform(_ADDRESS + 1, address >> 32),
        isa.load_through_uniform(_SCRATCH, _ADDRESS),
        isa.shift_left(_SCRATCH, _SPARE_BITS),
        *save,
    ]
    # The stub waits for the load, because the kernel assumes that its stack pointer is ready.
    stack = [isa.load_stack_pointer(arch), isa.WAIT] if resources.restores_stack_pointer else []
    return _assemble_stub(arch, test, predicate, [*restore, *stack], read, predicate)


def _assemble_stub(
    arch: int,
    test: list[int],
    poll_guard: int,
    epilogue: list[int],
    read: list[int],
    predicate: int,
) -> Stub:
    """Joins a stub's parts: `read` runs if `poll_guard` holds after `test`, until RUN."""
    epilogue_index = len(test) + 1
    read_index = epilogue_index + len(epilogue) + 2
    poll = list(read)

    def branch_to(index: int, guard: int) -> None:
        poll.append(isa.encode_branch(arch, (index - read_index - len(poll)) * isa.SIZE, guard))

    poll.append(isa.compare_at_least(predicate, _SCRATCH, Control.PAUSE << _SPARE_BITS))
    branch_to(epilogue_index, _NEGATE | predicate)
    poll.append(isa.compare_at_least(predicate, _SCRATCH, Control.END << _SPARE_BITS))
    branch_to(read_index, _NEGATE | predicate)  # no NANOSLEEP: a warp may wake from it diverged
    poll.append(isa.TRAP)
    branch_to(read_index, isa.ALWAYS)
    poll += [isa.PADDING] * (-(read_index + len(poll)) % (_CACHE_LINE_BYTES // isa.SIZE))

    branch_to_read = isa.encode_branch(arch, (read_index - len(test)) * isa.SIZE, poll_guard)
    return Stub(isa.assemble([*test, branch_to_read, *epilogue]), isa.assemble(poll))


def create_trailer(arch: int) -> bytes:
    """The padding with which the compiler ends a function, because of instruction prefetch."""
    return isa.assemble([isa.encode_branch(arch, 0)] + [isa.PADDING] * 15)
