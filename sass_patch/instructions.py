"""The few SASS instructions that stubs are made of, for sm_80 to sm_120.

An instruction is one 128-bit integer: opcode in bits 0-11, guard predicate in 12-15, destination in
16-23, sources from 24, and from bit 105 the schedule that the compiler chose for it. Hardware does
not wait for a fixed-latency result, so each instruction here stalls until its own can be read.
One of variable latency signals a scoreboard, which its reader waits on.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from sass_patch.errors import Buffer

SIZE = 16
RZ, ALWAYS = 255, 7
NO_SCOREBOARD = 7
REUSE_FLAGS = 0xF << 122
GLOBAL_TIMER = 0x52  # special register: the low half of the GPU's clock, in nanoseconds

# An opcode's low 9 bits name the operation; the other 3 say what kind its operands are.
CS2R, SEL, FSEL, FSETP, ISETP, IADD3, LEA, LOP3 = 0x05, 0x07, 0x08, 0x0B, 0x0C, 0x10, 0x11, 0x12
R2P, VOTE, PLOP3, IMAD, IMAD_WIDE, IMAD_HI = 0x04, 0x06, 0x1C, 0x24, 0x25, 0x27
MOV, VIADD, ULDC, S2R = 0x02, 0x36, 0xB9, 0x119
CS2UR, NOP, ENDCOLLECTIVE, BAR = 0xCB, 0x118, 0x11B, 0x11D
CALL_ABSOLUTE, BRA, WARPSYNC, EXIT, NANOSLEEP = 0x143, 0x147, 0x148, 0x14D, 0x15D
LD, LDG, LDC, LDL, STL, S2UR, WARPGROUP = 0x180, 0x181, 0x182, 0x183, 0x187, 0x1C3, 0x1C5
UR2UP, UISETP, UPLOP3, R2UR, R2UR_80, REDUX, LDCU = 0x84, 0x8C, 0x9C, 0xCA, 0x1C2, 0x1C4, 0x1AC
UNIFORM = range(0x80, 0xC0)
CONTROL_FLOW = range(0x140, 0x160)

_SCOREBOARD = 5  # the compiler allocates from 0, so this one is the least likely to be busy
_LATENCY, _PREDICATE_LATENCY = 6, 13


def _encode_schedule(stall: int = _LATENCY, signals: bool = False, waits: bool = False) -> int:
    written = _SCOREBOARD if signals else NO_SCOREBOARD
    keep_issuing = stall < 12  # with this bit set, a longer stall is not a valid encoding
    wait_mask = waits << _SCOREBOARD
    return (stall | keep_issuing << 4 | written << 5 | NO_SCOREBOARD << 8 | wait_mask << 11) << 105


def _encode(
    opcode: int, destination: int = 0, source_a: int = 0, source_b: int = 0, high: int = 0
) -> int:
    return opcode | ALWAYS << 12 | destination << 16 | source_a << 24 | source_b << 32 | high << 64


def strip_schedule(instruction: int) -> int:
    return instruction & (1 << 105) - 1


def reschedule_displaced(instruction: int) -> int:
    """Adds a stall for a following branch: a barrier takes a few cycles to stop its warp."""
    stall = instruction >> 105 & 0xF
    return instruction & ~(REUSE_FLAGS | 0xF << 105) | max(stall, _LATENCY) << 105


def get_write_scoreboard(instruction: int) -> int:
    """The scoreboard that `instruction` signals when its result is ready."""
    return instruction >> 110 & 7


def add_scoreboard_wait(scoreboard: int, instruction: int) -> int:
    return instruction if scoreboard == NO_SCOREBOARD else instruction | 1 << 116 + scoreboard


PADDING = _encode(0x918) | 0xFC0 << 104
WAIT = _encode(0x918) | _encode_schedule(2, waits=True)
TRAP = _encode(0x95C, source_b=4, high=0x300000) | _encode_schedule()


def move(destination: int, value: int) -> int:
    return _encode(0x802, destination, source_b=value, high=0xF00) | _encode_schedule()


def move_uniform(destination: int, value: int) -> int:
    return _encode(0x882, destination, source_b=value) | _encode_schedule(15)


def copy_to_uniform(arch: int, destination: int, source: int) -> list[int]:
    """The result is not ready immediately: only the next execution of a stub reads it."""
    if arch < 90:
        return [
            _encode(0x3C2, destination, source, high=0xE0000) | _encode_schedule(2, signals=True),
            WAIT,
        ]
    return [_encode(0x2CA, destination, source, high=0xE0000) | _encode_schedule(2)]


def read_timer(destination: int) -> int:
    return _encode(0x805, destination, high=GLOBAL_TIMER << 8) | _encode_schedule()


def xor_uniform(register: int, uniform: int) -> int:
    return _encode(0xC12, register, register, uniform, 0xF8E3CFF) | _encode_schedule()


def shift_left(register: int, bits: int) -> int:
    """Waits for a pending load of `register` first."""
    return _encode(0x819, register, register, bits, 0x6FF) | _encode_schedule(waits=True)


def test_bits(predicate: int, register: int, mask: int) -> int:
    high = 0x780C0FF | predicate << 17
    return _encode(0x812, RZ, register, mask, high) | _encode_schedule(_PREDICATE_LATENCY)


def compare_at_least(predicate: int, register: int, value: int) -> int:
    high = 0x3F06070 | predicate << 17
    return _encode(0x80C, 0, register, value, high) | _encode_schedule(_PREDICATE_LATENCY)


def save_predicate(register: int, predicate: int) -> int:
    """Stores the predicate in bit `predicate` of `register`, and preserves the other bits."""
    return _encode(0x803, register, register, 1 << predicate) | _encode_schedule(8)


def restore_predicate(register: int, predicate: int) -> int:
    return _encode(0x804, 0, register, 1 << predicate) | _encode_schedule(_PREDICATE_LATENCY)


def load(destination: int, pair: int) -> int:
    """A system-scope load, in the form that needs no memory descriptor."""
    return _encode(0x381, destination, pair, high=0x1F4900) | _encode_schedule(2, signals=True)


def load_through_uniform(destination: int, pair: int) -> int:
    return _encode(0x981, destination, RZ, pair, 0x81F4900) | _encode_schedule(2, signals=True)


def _load_constant(destination: int, offset: int) -> int:
    return _encode(0xB82, destination, RZ, offset << 6, 0x800)


def fetch_constant(offset: int) -> int:
    """Prefetches the cache line at `offset` in the launch's constant bank, without waiting."""
    return _load_constant(RZ, offset) | _encode_schedule(1)


def get_stack_pointer_offset(arch: int) -> int:
    return 0x28 if arch < 100 else 0x37C


def load_stack_pointer(arch: int) -> int:
    return _load_constant(1, get_stack_pointer_offset(arch)) | _encode_schedule(2, signals=True)


def is_stack_pointer_load(arch: int, instruction: int) -> bool:
    moves = (_encode(0xA02, 1, source_b=0xA00, high=0xF00), _encode(0x624, 1, RZ, 0xA00, 0x78E00FF))
    return strip_schedule(instruction) in (strip_schedule(load_stack_pointer(arch)), *moves)


def encode_branch(arch: int, distance: int, guard: int = ALWAYS) -> int:
    """`distance` counts bytes from the branch itself. A guard of 8 + n is "not Pn"."""
    return retarget_branch(arch, 0x947 | guard << 12 | ALWAYS << 87 | _encode_schedule(), distance)


def retarget_branch(arch: int, instruction: int, distance: int) -> int:
    words, offset_mask = (distance - SIZE) >> 2, (1 << 48) - 1
    if arch < 90:
        return instruction & ~(offset_mask << 34) | (words & offset_mask) << 34
    cleared = instruction & ~(offset_mask << 34 | 0xFF << 16)
    return cleared | (words & 0xFF) << 16 | (words >> 8 & offset_mask) << 34


def assemble(instructions: list[int]) -> bytes:
    return b"".join(instruction.to_bytes(SIZE, "little") for instruction in instructions)


@functools.cache
def _create_membership_table(operations: tuple[int, ...]) -> NDArray[np.bool_]:
    return np.isin(np.arange(1 << 9), operations)


class Code:
    """A function's instructions, with each field as an array over all of them."""

    def __init__(self, arch: int, text: Buffer) -> None:
        self.arch = arch
        self._text = text
        self._halves = np.frombuffer(text, "<i8").reshape(-1, 2).T.copy()
        self.operation = self.get_field(0, 9)

    def __len__(self) -> int:
        return len(self.operation)

    def __getitem__(self, index: int) -> int:
        return int.from_bytes(self._text[index * SIZE : (index + 1) * SIZE], "little")

    def get_field(self, bit: int, width: int) -> NDArray[np.int64]:
        values: NDArray[np.int64] = self._halves[bit // 64] >> bit % 64 & (1 << width) - 1
        return values

    def match_operations(self, *operations: int) -> NDArray[np.bool_]:
        return _create_membership_table(operations)[self.operation]

    @functools.cached_property
    def branch_targets(self) -> NDArray[np.int64]:
        """The index that each instruction would branch to, if it is a relative branch."""
        words: NDArray[np.int64] = self._halves[0] >> 34  # signed, and enough for 4 GiB of code
        if self.arch >= 90:
            words = words << 8 | self.get_field(16, 8)
        return np.arange(1, len(self) + 1) + (words >> 2)
