"""Eight data shards of 256 MiB. GB/s read and written, encoding and reconstructing."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from statistics import median

import torch

from concordia.parity import Code
from tools.benchmark.results import Figure
from tools.benchmark.workloads.shards import are_equal, create_shards, drop_shards
from tools.harness import Harness

SHARD_BYTES = 256 << 20
CASES: list[tuple[Code, list[tuple[int, ...]]]] = [
    (Code(8, 2), [(3,), (0, 1), (2, 6), (5, 8)]),
    (Code(8, 2, "rdp"), [(2, 6)]),
    (Code(8, 1, "xor"), [(3,)]),
]


def measure_rate(work: Callable[[], object], byte_count: int) -> float:
    """GB/s, from the median of 20 runs that are queued back to back."""
    work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    work()
    for event in events:
        work()
        event.record()
    torch.cuda.synchronize()
    return byte_count / float(median(a.elapsed_time(b) for a, b in pairwise(events))) / 1e6


def measure(harness: Harness) -> Iterator[Figure]:
    source = create_shards(1, 8 * SHARD_BYTES)[0].view(torch.float32)
    copy_rate = measure_rate(partial(torch.empty_like(source).copy_, source), 2 * source.nbytes)
    hbm_rate = max(copy_rate, measure_rate(source.sum, source.nbytes))
    for code, losses in CASES:
        data, parity, buffers = (create_shards(n, SHARD_BYTES) for n in (code.data, code.parity, 2))
        encode = partial(code.encode, data, parity)
        rates = [measure_rate(encode, (code.data + code.parity) * SHARD_BYTES)]
        for lost in losses:
            outputs = buffers[: sum(index < code.data for index in lost)]
            rebuild = partial(code.reconstruct, drop_shards(data + parity, lost), outputs)
            rates.append(measure_rate(rebuild, (code.data + len(outputs)) * SHARD_BYTES))
            assert are_equal(rebuild(), data), f"{code} is wrong after losing {lost}"
        ratio, goal = min(rates) / hbm_rate, "70%" if code.scheme == "rs" else ""
        measured = ", ".join(f"{each:.0f}" for each in rates) + f": {ratio:.0%} of HBM bandwidth"
        yield Figure(f"`{code.scheme}` 8:{code.parity}", measured, goal, not goal or ratio >= 0.7)
