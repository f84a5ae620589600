"""KV shaped like a 70B model's, at 8:2, with logs on tmpfs. `Code` has 64k tokens (20 GiB) on one
GPU; medians of seven. The store has 16k tokens in eight NCCL processes, which use sockets if they
share a GPU; means of five.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention, silu

from concordia.parity import Code
from tools.benchmark.results import Comparison, Figure
from tools.benchmark.workloads.kv_store import Rank, create_random_bits, run_on_ranks
from tools.harness import Harness
from tools.machine import measure_seconds

RANK_COUNT, PARITY = 8, 2
LAYER_COUNT, HEAD, WIDTH, INNER = 80, 128, 8192, 28672  # a rank has one KV head
CHUNK_LENGTH = 1024
CHUNK_SHAPE = LAYER_COUNT, 2, CHUNK_LENGTH, HEAD
PREFILL_DEPTHS = LAYER_COUNT, 3, 1  # layers: from rebuilding being faster to recomputing
GIB = 2**30


def time_on_gpu(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    return measure_seconds(lambda: (work(), torch.cuda.synchronize()))


class Prefill:
    """One rank's share of a prefill's arithmetic, without all-reduces. Layers share weights."""

    def __init__(self, token_count: int, device: str) -> None:
        def create_matrix(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device) / shape[-2] ** 0.5

        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length and thread
        self.layer_count, self._head_count = LAYER_COUNT, WIDTH // HEAD // RANK_COUNT
        self._input = create_matrix(CHUNK_LENGTH, WIDTH)
        self._kv = create_matrix(2, 1, 1, token_count, HEAD)
        self._qkv = create_matrix(WIDTH, (self._head_count + 2) * HEAD)
        self._output = create_matrix(self._head_count * HEAD, WIDTH)
        self._up = create_matrix(WIDTH, 2 * INNER // RANK_COUNT)
        self._down = create_matrix(INNER // RANK_COUNT, WIDTH)

    def __call__(self, stop: int) -> None:
        for _ in range(self.layer_count):
            heads = (self._input @ self._qkv).view(1, CHUNK_LENGTH, -1, HEAD).transpose(1, 2)
            queries, (keys, values) = heads[:, : self._head_count], self._kv[..., :stop, :]
            attended = scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
            hidden = attended.transpose(1, 2).reshape(CHUNK_LENGTH, -1) @ self._output
            gate, up = (hidden @ self._up).chunk(2, 1)
            _ = (silu(gate) * up) @ self._down


def measure_code() -> Iterator[Figure]:
    """The full copy passes four times through the pinned memory that parity fills once."""
    kv = [create_random_bits(64, *CHUNK_SHAPE) for _ in range(RANK_COUNT)]
    code, staging = Code(RANK_COUNT, PARITY), kv[0].new_empty(2, PARITY, *CHUNK_SHAPE)
    streams = [torch.cuda.Stream() for _ in staging]
    # `pin_memory` would round the size up to a power of two.
    host = torch.zeros(PARITY, *kv[0].shape, dtype=torch.int16)
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))

    def copy() -> None:
        for rank, bits in enumerate(kv):
            host[rank % PARITY].copy_(bits, non_blocking=True)

    def encode() -> None:
        for index, shards in enumerate(zip(*kv, strict=True)):
            with torch.cuda.stream(streams[index % 2]):
                for row, parity in zip(host, code.encode(shards, staging[index % 2]), strict=True):
                    row[index].copy_(parity, non_blocking=True)

    def rebuild() -> None:
        for index, (lost, *others) in enumerate(zip(*kv, strict=True)):
            with torch.cuda.stream(streams[index % 2]):
                parity = staging[index % 2, 0].copy_(host[0, index], non_blocking=True)
                code.reconstruct([None, *others, parity, None], [lost])

    expected = torch.empty_like(kv[0])
    copy_back = partial(expected.copy_, host[0], non_blocking=True)
    copy_back_seconds = median(time_on_gpu(copy_back) for _ in range(7))
    samples = [(time_on_gpu(copy), time_on_gpu(encode)) for _ in range(7)]  # PCIe's speed drifts
    copy_seconds, seconds = map(median, zip(*samples, strict=True))
    speedup = copy_seconds / seconds
    measured = f"{seconds:.3f} s, full copy {copy_seconds:.3f}: {speedup:.2f} times"
    comparison = Comparison("saving 20 GiB of KV as parity", seconds, "a full copy", copy_seconds)
    yield Figure("`Code`: parity to pinned memory", measured, "3.6", speedup >= 3.6, comparison)
    expected.copy_(kv[0])
    kv[0].zero_()
    seconds = median(time_on_gpu(rebuild) for _ in range(7))
    assert torch.equal(kv[0], expected), "the rebuilt shard differs"
    yield Figure("`Code`: one shard back", f"{seconds:.3f} s, full copy {copy_back_seconds:.3f}")


def measure_hybrid(rank: Rank, device: str) -> Iterator[Figure]:
    """Only rank 0 computes. The strategies alternate, so that drift favours none."""
    prefill = Prefill(len(rank.tokens), device)
    if dist.get_rank() == 0:
        rank.compute = prefill
    for prefill.layer_count in PREFILL_DEPTHS:
        times = [rank.synchronize()]
        for _ in range(3):
            rank.compute(len(rank.tokens) // 2)
            times.append(rank.synchronize())
        rate = torch.tensor(CHUNK_LENGTH / (times[-1] - times[-2]))
        dist.broadcast(rate, 0)
        # Three losses are more than parity can repair, so everything is recomputed.
        strategies = ([0], rate.item()), ([0], None), ([0, 1, 2], None)
        samples = [[rank.recover(*each)[0] for each in strategies] for _ in range(5)]
        hybrid, rebuilding, recomputing = map(mean, zip(*samples, strict=True))
        measured = (
            f"hybrid {hybrid:.3f} s, rebuilding {rebuilding:.3f}, recomputing {recomputing:.3f}"
        )
        is_met = hybrid <= 1.05 * min(rebuilding, recomputing)
        name = f"store: one shard back, {prefill.layer_count} layers"
        yield Figure(name, measured, "105% of the faster", is_met)


def measure_store(directory: Path, group: Any, device: str) -> Iterator[Figure]:
    bits = create_random_bits(16, *CHUNK_SHAPE, device=device)
    total_bytes = RANK_COUNT * bits.nbytes
    for name, parity in ("parity", PARITY), ("plain copies", RANK_COUNT):
        options = {"parity": parity, "budget": 2 * total_bytes + GIB}
        with Rank(directory / name, group, bits, **options) as rank:
            seconds = rank.seal()
            log_bytes = sum(
                each.stat().st_blocks * 512 for each in directory.glob(f"{name}/*/*.log")
            )
            ratio = log_bytes / total_bytes
            measured = f"{seconds:.3f} s, {ratio:.1%} of the KV's size"
            goal = "26%" if name == "parity" else ""
            yield Figure(f"store: sealing {name}", measured, goal, not goal or ratio < 0.26)
            yield Figure(f"store: first recovery from {name}", f"{rank.recover([0])[0]:.3f} s")
            if name == "parity":
                yield from measure_hybrid(rank, device)


def measure(harness: Harness) -> Iterator[Figure]:
    yield from harness.call(measure_code)
    yield from run_on_ranks(harness, measure_store, RANK_COUNT)
