"""8:2 on one core, with two data shards lost. GB/s of data, encoding and reconstructing, with 1 MiB
shards and then 32 MiB. pyeclib also copies the data into fragments.
"""

import importlib
import os
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np

from concordia.parity import Code
from tools.benchmark.results import Figure
from tools.harness import Harness

LOST, KEPT = (2, 6), (0, 1, 3, 4, 5, 7, 8, 9)
Work = Callable[[], object]


def create_cases(size: int) -> Iterator[tuple[str, Work, Work]]:
    """pyeclib and zfec are included if they are installed."""
    data = [row.tobytes() for row in np.random.default_rng(0).integers(0, 256, (8, size), np.uint8)]
    for code in Code(8, 2), Code(8, 2, "rdp"):
        encode = partial(code.encode, data)
        shards = [each if index in KEPT else None for index, each in enumerate(data + encode())]
        rebuild, outputs = partial(code.reconstruct, shards), [np.empty(size, "u1") for _ in LOST]
        yield f"`{code.scheme}`", encode, rebuild
        yield f"`{code.scheme}`, `out`", partial(encode, outputs), partial(rebuild, outputs)
    if find_spec("pyeclib"):
        interface = importlib.import_module("pyeclib.ec_iface")
        driver, joined = interface.ECDriver(k=8, m=2, ec_type="isa_l_rs_cauchy"), b"".join(data)
        fragments = driver.encode(joined)
        decode = partial(driver.decode, [fragments[index] for index in KEPT])
        yield "pyeclib, ISA-L", partial(driver.encode, joined), decode
    if find_spec("zfec"):
        zfec = importlib.import_module("zfec")
        blocks = zfec.Encoder(8, 10).encode(data)
        yield (
            "zfec",
            partial(zfec.Encoder(8, 10).encode, data, [8, 9]),
            lambda: zfec.Decoder(8, 10).decode([blocks[index] for index in KEPT], list(KEPT)),
        )


def measure(harness: Harness) -> Iterator[Figure]:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rates: dict[str, list[float]] = {}
    for size in 1 << 20, 32 << 20:
        for name, *works in create_cases(size):
            times = (min(timeit.repeat(work, number=1, repeat=9)) for work in works)
            rates.setdefault(name, []).extend(8 * size / seconds / 1e9 for seconds in times)
    for name, values in rates.items():
        yield Figure(name, "{:.1f}/{:.1f}; {:.1f}/{:.1f}".format(*values))
