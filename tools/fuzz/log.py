"""Kills a program that checkpoints, and cuts and flips its log. No restore may give wrong data.

    python -m tools.fuzz.log [--kills N] [--stride N] [--dir DIR]

The state after each step follows from the step's number, so a restore is checked byte for byte.
"""

import argparse
import mmap
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from concordia import LogError, PagedKV, Session
from concordia.log import PAGE, Log
from concordia.log.directory import LOG_NAME
from concordia.settings import FSYNC_POLICIES

BLOCKS = 200
BUDGET = 8 << 20  # so tight that compaction runs all the time
ACKNOWLEDGED, COMPACTING = range(2)  # words that a writer shares with its parent


class State:
    def __init__(self) -> None:
        self.step = 0
        self.dirty = np.zeros(BLOCKS, np.bool_)
        self.arrays = [np.zeros((BLOCKS, size), np.uint8) for size in (2 * PAGE, 5000, 100, 30)]

    def register(self, session: Session) -> None:
        handlers: list[Any] = ["fingerprint", PagedKV(self.dirty), "shadow", "dense"]
        for index, (array, handler) in enumerate(zip(self.arrays, handlers, strict=True)):
            session.register(f"r{index}", array, handler)

    def restore(self, session: Session) -> None:
        self.step = (session.restore() or {"step": 0})["step"]

    def advance(self) -> None:
        self.step += 1
        rng = np.random.default_rng(self.step)
        blocks = rng.choice(BLOCKS, 20, replace=False)
        self.dirty[blocks] = True
        for array in self.arrays:
            array[blocks] = rng.integers(256, size=(20, array.shape[1]), dtype=np.uint8)
            array[blocks[0]] = 0


def _run_writer(directory: Path, fsync: str, shared: NDArray[np.int64]) -> NoReturn:
    compact = Log.compact

    def compact_with_flag(log: Log) -> bool:
        shared[COMPACTING] = 1
        has_more = compact(log)
        shared[COMPACTING] = 0
        return has_more

    try:
        with mock.patch.object(Log, "compact", compact_with_flag):
            session, state = Session(directory, fsync=fsync, budget=BUDGET), State()
            state.register(session)
            state.restore(session)
            while True:
                state.advance()
                session.checkpoint({"step": state.step}).wait()
                shared[ACKNOWLEDGED] = state.step
    except Exception:
        traceback.print_exc()
    os._exit(1)


def kill_writers(directory: Path, count: int) -> Counter[str]:
    rng, counts, expected = random.Random(0), Counter[str](), State()
    shared = np.frombuffer(mmap.mmap(-1, 16), np.int64)
    with Session(directory / "warm-up") as session:  # so that no writer has to compile
        expected.register(session)
        session.checkpoint()
    for index in range(count):
        shared[COMPACTING], before = 0, shared[ACKNOWLEDGED]
        pid = os.fork()
        if not pid:
            _run_writer(directory / "killed", FSYNC_POLICIES[index % 3], shared)
        # One kill in four may land while the writer opens and restores.
        while index % 4 and shared[ACKNOWLEDGED] == before and _is_running(pid):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.04))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "the writer exited by itself"
        actual = State()
        # This creates the log if the writer had not yet, and the budget sets its segment size.
        with Session(directory / "killed", budget=BUDGET) as session:
            actual.register(session)
            actual.restore(session)
        assert actual.step >= shared[ACKNOWLEDGED], f"step {actual.step} is older than acknowledged"
        while expected.step < actual.step:
            expected.advance()
        assert all(map(np.array_equal, actual.arrays, expected.arrays)), (
            f"step {actual.step} differs"
        )
        counts["whole restores"] += 1
        counts["killed while compacting"] += int(shared[COMPACTING])
        counts["checkpoints"] = actual.step
    return counts


def _is_running(pid: int) -> bool:
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None


def corrupt_log(directory: Path, stride: int) -> Counter[str]:
    """Cuts the log at every `stride`-th offset, and flips every `stride`-th bit.

    Bytes of the file that are zero take one flip each, since nearly all are unused.
    """
    expected = np.random.default_rng(0).integers(1, 256, size=PAGE + 100, dtype=np.uint8)
    with Session(directory, budget=160 << 10) as session:
        session.register("x", saved := expected.copy())
        saved[-1] += 1
        session.checkpoint({"step": 1}).wait()
        saved[-1] -= 1
        session.checkpoint({"step": 2}).wait()
    path, counts = directory / LOG_NAME, Counter[str]()
    image = path.read_bytes()

    def check_restore(kind: str, damaged: bytes) -> None:
        path.write_bytes(damaged)
        array = np.zeros_like(expected)
        try:
            with Session(directory) as session:
                session.register("x", array)
                meta = session.restore()
        except LogError:
            assert not array.any(), "a failed restore wrote to the array"
            counts[f"{kind} refused"] += 1
        else:
            assert meta == {"step": 2} and np.array_equal(array, expected), (
                f"wrong data after {kind}"
            )
            counts[f"{kind} harmless"] += 1
        assert path.read_bytes() == damaged, "a restore changed the log"

    for size in range(0, len(image), stride):
        check_restore("cuts", image[:size])
    bits = [
        (offset, bit)
        for offset, byte in enumerate(image)
        for bit in (range(8) if byte else [offset % 8])
    ]
    for offset, bit in bits[::stride]:
        check_restore(
            "flips", image[:offset] + bytes([image[offset] ^ 1 << bit]) + image[offset + 1 :]
        )
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--stride", type=int, default=1)
    parser.add_argument("--dir", help="a directory on the file system to try")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as directory:
        counts = kill_writers(Path(directory), options.kills)
        counts += corrupt_log(Path(directory, "damaged"), options.stride)
    for name, count in counts.items():
        print(f"{count} {name}")


if __name__ == "__main__":
    main()
