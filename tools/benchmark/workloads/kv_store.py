"""A KVStore of random bits, with one process for each rank."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from concordia.parity.kv import KVStore, Layout, Recovery
from tools.harness import Harness

_TIMEOUT = 1200  # seconds


def create_random_bits(*shape: int, device: str = "cuda") -> torch.Tensor:
    """As bfloat16, they include NaNs."""
    return torch.empty(shape, dtype=torch.int16, device=device).random_(-(2**15), 2**15)


class Rank(ExitStack[None]):
    """One rank's cache, with chunks on the first axis, and its store with one request."""

    def __init__(self, directory: Path, group: Any, bits: torch.Tensor, **options: Any) -> None:
        super().__init__()
        self.bits, self.expected_bits, self._chunk_length = bits, bits.clone(), bits.shape[-2]
        self.tokens = range(len(bits) * self._chunk_length)
        self.compute: Callable[[int], None] = lambda stop: None
        layout = Layout("random", torch.bfloat16, tuple(bits.shape[1:]), self._chunk_length)
        store = KVStore(directory, layout, group, device=bits.device, **options)
        self._store = self.enter_context(store)
        self._request = store.request("a", self)

    def read(self, start: int, stop: int) -> torch.Tensor:
        return self.bits[start // self._chunk_length].view(torch.bfloat16)

    def write(self, start: int, stop: int, shard: torch.Tensor) -> None:
        self.read(start, stop).copy_(shard)

    def prefill(self, tokens: Sequence[int], start: int, stop: int) -> None:
        self.compute(stop)
        self.bits[start // self._chunk_length] = self.expected_bits[start // self._chunk_length]

    def synchronize(self) -> float:
        """Waits for the work of all ranks, and returns the time."""
        if self.bits.is_cuda:
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter()

    def seal(self) -> float:
        """Returns the seconds until all logs have committed."""
        start_time = self.synchronize()
        self._request.seal(self.tokens)
        self._store.flush()
        return self.synchronize() - start_time

    def recover(self, lost: Sequence[int], rate: float | None = None) -> tuple[float, Recovery]:
        if dist.get_rank() in lost:
            self.bits.zero_()
        start_time = self.synchronize()
        recovery = self._request.recover(self.tokens, rate)
        seconds = self.synchronize() - start_time
        assert torch.equal(self.bits, self.expected_bits), f"wrong KV after losing ranks {lost}"
        return seconds, recovery


def _run_rank(function: Any, directory: Path, device: str, rank: int, rank_count: int) -> list[Any]:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if device == "cuda":
        if torch.cuda.device_count() < rank_count:  # NCCL shares a GPU only between host ids
            os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(rank % torch.cuda.device_count())
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    rendezvous = dist.FileStore(str(directory / "rendezvous"))
    dist.init_process_group("gloo", store=rendezvous, rank=rank, world_size=rank_count)
    group = dist.new_group(backend="nccl" if device == "cuda" else "gloo")
    results = list(function(directory, group, device) or ())
    dist.barrier()
    return results


def run_on_ranks(harness: Harness, function: Any, rank_count: int, device: str = "cuda") -> Any:
    """Calls `function(directory, group, device)` in each rank. Returns what rank 0 yields."""
    directory = Path(harness.enter_context(TemporaryDirectory(dir="/dev/shm")))
    run_rank = partial(_run_rank, function, directory, device, rank_count=rank_count)
    ranks = [harness.start_function(f"rank-{i}", partial(run_rank, i)) for i in range(rank_count)]

    def has_ended() -> bool:
        if failed := [rank for rank in ranks if rank.child.poll()]:
            raise failed[0].create_error(f"exit status {failed[0].child.returncode}")
        return ranks[0].child.returncode is not None

    ranks[0].wait_until(has_ended, "its exit", _TIMEOUT)
    for rank in ranks[1:]:
        rank.finish()
    return ranks[0].get_result()
