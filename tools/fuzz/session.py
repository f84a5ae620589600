"""Runs seeded random programs against a Session, and compares every byte with a plain model.

    python -m tools.fuzz.session [--seeds N] MEMORY...

Each program is restarted in each MEMORY (host or gpu) in turn, so its log crosses between them.
"""

import argparse
import ctypes
import math
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from concordia import PagedKV, Session
from concordia.log import PAGE
from concordia.session.arrays import DLTensor
from jit_handlers.device import Device, check, cu

MIB = 1 << 20
GUARD, GUARD_BYTE = 64, 0xA5
HANDLERS = ("fingerprint", "shadow", "dense", "immutable", "paged", "tabled")
SIZES = (1, 7, PAGE - 1, PAGE, PAGE + 1, 100_003, 2 * MIB, 2 * MIB + 5, 6 * MIB - 2)

Bytes = NDArray[np.uint8]

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class DLPackArray:
    """Integers at an address, as a DLPack array."""

    def __init__(self, address: int, shape: tuple[int, ...], gpu: bool, width: int = 1) -> None:
        self.address = address
        self._shape = (ctypes.c_int64 * len(shape))(*shape)
        self._tensor = DLTensor(
            address, 2 if gpu else 1, 0, len(shape), 0, 8 * width, 1, self._shape
        )

    def __dlpack__(self) -> object:
        return _new_capsule(ctypes.addressof(self._tensor), b"dltensor", None)


class Buffer(DLPackArray):
    """An array between guard bytes, at any alignment, on a GPU or in host memory."""

    def __init__(
        self, device: Device | None, shape: tuple[int, ...], misalignment: int = 0, width: int = 1
    ) -> None:
        self._device, self.size = device, math.prod(shape) * width
        self._padded = np.full(GUARD + misalignment + self.size + GUARD, GUARD_BYTE, np.uint8)
        self._base = device.allocate(self._padded.nbytes) if device else self._padded.ctypes.data
        self._start = GUARD + misalignment
        super().__init__(self._base + self._start, shape, device is not None, width)
        self.write(-self._start, self._padded)

    def write(self, offset: int, data: NDArray[Any]) -> None:
        address = self.address + offset
        if self._device:
            check(cu.cuMemcpyHtoD(address, data.ctypes.data, data.nbytes))
            check(cu.cuStreamSynchronize(0))
        else:
            ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self) -> Bytes:
        if self._device:
            check(cu.cuMemcpyDtoH(self._padded.ctypes.data, self._base, self._padded.nbytes))
        before, inside, after = np.split(self._padded, [self._start, self._start + self.size])
        assert (before == GUARD_BYTE).all() and (after == GUARD_BYTE).all(), "a guard byte changed"
        return inside


@dataclass
class Region:
    name: str
    handler: str
    model: Bytes  # of shape (planes, blocks, block bytes)

    def attach(self, session: Session, device: Device | None, rng: np.random.Generator) -> None:
        blocks = self.model.shape[1]
        self.buffer = Buffer(device, self.model.shape, int(rng.choice([0, 0, 1, 2, 4, 8])))
        handler: Any = self.handler
        if handler in ("paged", "tabled"):
            self.table, table = np.arange(blocks), None
            if handler == "tabled":  # with shared blocks and unused entries
                width = int(rng.choice([4, 8]))
                self.table = rng.permutation([*range(blocks), 0, 0, -1, -1]).astype(f"i{width}")
                table = Buffer(device, self.table.shape, width=width)
                table.write(0, self.table)
            self.flags = Buffer(device, self.table.shape, misalignment=3)
            self.flags.write(0, np.zeros(len(self.table), np.uint8))
            handler = PagedKV(self.flags, table, axis=1)
        session.register(self.name, self.buffer, handler)

    def change(self, rng: np.random.Generator) -> None:
        flat, (_, blocks, block_bytes) = self.model.reshape(-1), self.model.shape
        touched = np.zeros(blocks, np.bool_)
        for _ in range(0 if self.handler == "immutable" else rng.integers(4)):
            size = min(len(flat), int(rng.choice([1, 1, 3 * PAGE, 70 * PAGE, len(flat)])))
            offset = (
                len(flat) - size if rng.random() < 0.3 else int(rng.integers(len(flat) - size + 1))
            )
            flat[offset : offset + size] = rng.integers(256, size=size, dtype="u1") * (
                rng.random() < 0.7
            )
            self.buffer.write(offset, flat[offset : offset + size])
            touched[
                np.arange(offset // block_bytes, (offset + size - 1) // block_bytes + 1) % blocks
            ] = True
        if self.handler in ("paged", "tabled"):
            assert not self.flags.read().any(), "a dirty flag is set after a checkpoint"
            self.flags.write(0, touched[self.table] | (self.table < 0))


def _count_changed_bytes(before: Bytes, after: Bytes) -> int:
    differs = np.pad((before != after).reshape(-1), (0, -before.size % PAGE))
    return int(differs.reshape(-1, PAGE).any(axis=1).sum()) * PAGE


def run_random_program(
    directory: str, memories: list[Device | None], seed: int, rounds: int = 4
) -> int:
    """Returns how many checkpoints were checked."""
    rng = np.random.default_rng(seed)
    regions = []
    for index, handler in enumerate(HANDLERS + HANDLERS[:2]):
        shape = 1, 1, int(rng.choice(SIZES))
        if handler in ("paged", "tabled"):
            shape = int(rng.integers(1, 3)), 37, int(rng.choice([100, PAGE, 5000, 34 * PAGE + 2]))
        regions.append(Region(f"r{index}", handler, rng.integers(256, size=shape, dtype="u1")))
    step = 0
    for device in [*memories, memories[0]]:
        with Session(directory, fsync="no", staging=4 * MIB) as session:
            for each in regions:
                each.attach(session, device, rng)
                if not step:
                    each.buffer.write(0, each.model)
            assert session.restore() == ({"step": step} if step else None), "wrong meta"
            for each in regions:
                assert np.array_equal(each.buffer.read(), each.model.ravel()), (
                    f"{each.name} differs"
                )
            for _ in range(rounds):
                before = {each.name: each.model * np.uint8(step > 0) for each in regions}
                for each in regions:
                    each.change(rng)
                step += 1
                dirty = session.checkpoint({"step": step}, audit=step % 2 == 0).wait().dirty
                for each in regions:
                    expected = _count_changed_bytes(before[each.name], each.model)
                    actual = dirty.get(each.name, 0)
                    is_valid = actual >= expected if each.handler == "dense" else actual == expected
                    assert is_valid, f"{each.name} has {actual} dirty bytes, and not {expected}"
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("memories", nargs="+", choices=("host", "gpu"))
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    device = Device() if "gpu" in options.memories else None
    memories = [device if name == "gpu" else None for name in options.memories]
    checked = 0
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as directory:
            checked += run_random_program(directory, memories, seed)
    print(f"{checked} checkpoints and {options.seeds * len(memories)} restores match the model")


if __name__ == "__main__":
    main()
