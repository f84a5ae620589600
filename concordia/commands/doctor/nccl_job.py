"""The doctor's NCCL job: one rank on each GPU, which all-reduce across injected faults.

Usage: nccl_job.py RANK RANK_COUNT runs one rank, which `run_job` controls through stdin.
"""

import ctypes
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from concordia import control
from concordia.commands.doctor.status import wait_for_status
from jit_handlers.device import Device, DriverError

_WORD_COUNT = 1 << 20
_NCCL_UINT32, _NCCL_SUM = 3, 0


class _NcclId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def load_nccl() -> ctypes.CDLL | None:
    """Returns the NCCL on the loader's path, else the one from a wheel, else None."""
    with suppress(OSError):
        return ctypes.CDLL("libnccl.so.2")
    with suppress(DynamicLibNotFoundError):
        return ctypes.CDLL(load_nvidia_dynamic_lib("nccl").abs_path)
    return None


def _call_nccl(nccl: ctypes.CDLL, name: str, *arguments: object) -> None:
    if result := getattr(nccl, name)(*arguments):
        sys.exit(f"{name} returned {result}; run with NCCL_DEBUG=WARN for details")


def _run_rank(rank: int, rank_count: int) -> None:
    """Prints NCCL's id if `rank` is 0, and reads it otherwise. Each later line starts a step."""
    device, nccl_id, comm = Device(rank), _NcclId(), ctypes.c_void_p()
    if not (nccl := load_nccl()):
        sys.exit("libnccl.so.2 is not found")
    # NCCL_DEBUG writes to stdout, so replies use a copy of it.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    if rank == 0:
        _call_nccl(nccl, "ncclGetUniqueId", ctypes.byref(nccl_id))
        print(bytes(nccl_id).hex(), file=replies)
    else:
        nccl_id = _NcclId.from_buffer_copy(bytes.fromhex(input()))
    _call_nccl(nccl, "ncclCommInitRank", ctypes.byref(comm), rank_count, nccl_id, rank)
    initial = np.arange(_WORD_COUNT, dtype=np.uint32)
    expected, actual = initial.copy(), np.empty_like(initial)
    address = device.allocate(initial.nbytes)
    device.upload(address, initial)
    buffer, stream = ctypes.c_void_p(address), ctypes.c_void_p(int(device.stream))
    arguments = buffer, buffer, ctypes.c_size_t(_WORD_COUNT), _NCCL_UINT32, _NCCL_SUM, comm, stream
    for _ in sys.stdin:
        _call_nccl(nccl, "ncclAllReduce", *arguments)
        expected *= rank_count
        device.download(actual, address)
        device.synchronize()
        if not np.array_equal(actual, expected):
            sys.exit(f"rank {rank} has a wrong all-reduce result")
        print("done", file=replies)
    _call_nccl(nccl, "ncclCommDestroy", comm)


class _RankProcess:
    def __init__(self, rank: int, rank_count: int) -> None:
        command = [sys.executable, "-P", "-m", __name__, str(rank), str(rank_count)]
        self._rank = rank
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        )
        self.pid = self._process.pid

    def send_line(self, line: str) -> None:
        with suppress(BrokenPipeError):  # `read_line` reports it
            print(line, file=self._process.stdin)

    def read_line(self) -> str:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            sys.exit(f"rank {self._rank} has exited with {self._process.wait()}")
        return str(line).strip()

    def close_input(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()

    def wait(self) -> None:
        if status := self._process.wait():
            sys.exit(f"rank {self._rank} has exited with {status}")

    def kill(self) -> None:
        self._process.kill()


def _run_step(ranks: Sequence[_RankProcess]) -> None:
    for rank in ranks:
        rank.send_line("step")
    for rank in ranks:
        rank.read_line()


def run_job(rank_count: int, faults: Sequence[tuple[int, control.Operation]]) -> None:
    """Runs under concordia-run. Each of `faults` is a rank and the operation to apply to it."""
    with ExitStack() as stack:
        ranks = [_RankProcess(rank, rank_count) for rank in range(rank_count)]
        for rank in ranks:
            stack.callback(rank.kill)
        nccl_id = ranks[0].read_line()
        for rank in ranks[1:]:
            rank.send_line(nccl_id)
        for previous_count, (faulting_rank, operation) in enumerate(faults):
            _run_step(ranks)
            step_time = time.monotonic()
            clients = [wait_for_status(rank.pid, checkpoint_after=step_time) for rank in ranks]
            _run_step(ranks)  # the recovery replays it, unless another checkpoint comes first
            clients[faulting_rank].operate(ranks[faulting_rank].pid, operation)
            for rank in ranks:
                wait_for_status(rank.pid, recovery_count=previous_count + 1)
        _run_step(ranks)
        for rank in ranks:
            rank.close_input()
        for rank in ranks:
            rank.wait()


if __name__ == "__main__":
    try:
        _run_rank(*map(int, sys.argv[1:]))
    except DriverError as error:
        sys.exit(str(error))
