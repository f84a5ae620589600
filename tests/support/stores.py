"""KV stores with a thread for each rank, and real gloo groups over loopback."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist

from concordia.parity.kv import KVStore, Layout

CHUNK_TOKENS, CHUNK_COUNT, WIDTH = 3, 4, 1001
LAYOUT = Layout("tiny", torch.bfloat16, (CHUNK_TOKENS, WIDTH), CHUNK_TOKENS)
TOKENS = list(range(CHUNK_TOKENS * CHUNK_COUNT + 1))
ALL_CHUNKS = list(range(CHUNK_COUNT))


class FakeCache:
    """Random bits, including NaNs. `prefill` asserts that the KV before `start` is valid."""

    def __init__(self, seed):
        bits = np.random.default_rng(seed).integers(-(2**15), 2**15, (len(TOKENS), WIDTH), "i2")
        self.expected_bits = torch.from_numpy(bits)
        self.bits = self.expected_bits.clone()

    def read(self, start, stop):
        return self.bits[start:stop].view(torch.bfloat16)

    def write(self, start, stop, shard):
        self.bits[start:stop] = shard.view(torch.int16)

    def prefill(self, tokens, start, stop):
        assert torch.equal(self.bits[:start], self.expected_bits[:start])
        self.bits[start:stop] = self.expected_bits[start:stop]

    def recover_and_verify(self, request, rate=None):
        recovery = request.recover(TOKENS, rate)
        assert torch.equal(self.bits, self.expected_bits)
        return recovery


def flip_bit_in_logs(directory, payload):
    """Flips a bit in the record that contains `payload`."""
    for file in directory.glob("*/concordia.log"):
        if (offset := file.read_bytes().find(payload)) >= 0:
            with file.open("r+b") as opened:
                opened.seek(offset)
                opened.write(bytes([payload[0] ^ 1]))
            return
    raise AssertionError("no log holds the payload")


def run_on_ranks(directory, rank_count, task, **options):
    rendezvous_store = dist.HashStore()

    def run_rank(rank):
        gloo = dist.ProcessGroupGloo(rendezvous_store, rank, rank_count, timedelta(seconds=20))
        group = dist.ProcessGroup(rendezvous_store, rank, rank_count)
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
        with KVStore(directory, LAYOUT, group, **options) as store:
            cache = FakeCache(rank)
            return task(rank, store, cache, store.request("a", cache))

    with ThreadPoolExecutor(rank_count) as pool:
        results = list(pool.map(run_rank, range(rank_count)))
    assert all(recovery == results[0] for recovery in results)
    return results[0]


def seal_tokens(rank, store, cache, request):
    for length in range(len(TOKENS) + 1):
        request.seal(TOKENS[:length])


def create_recovery_task(*lost_ranks, rate=None):
    def task(rank, store, cache, request):
        if rank in lost_ranks:
            cache.bits.zero_()
        return cache.recover_and_verify(request, rate)

    return task
