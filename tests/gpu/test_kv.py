"""The KV store, and the block store of the vLLM connector."""

import itertools
from functools import partial

import pytest
import torch

from concordia.parity.store.fingerprint import compute_fingerprint
from concordia.record_cache.archive import compute_digest
from concordia.record_cache.blocks import BlockStore, Chunk
from tools.benchmark.workloads.kv_store import Rank, create_random_bits, run_on_ranks


@pytest.mark.isolated
def test_fingerprints_equal_the_hosts():
    sizes = 1, 4095, 4096, 4097, (5 << 20) + 3
    bits = create_random_bits(max(sizes)).view(torch.uint8)
    for size, offset in itertools.product(sizes, (0, 1)):
        shard = bits[offset : offset + size]
        assert torch.equal(compute_fingerprint(shard).cpu(), compute_fingerprint(shard.cpu()))


@pytest.mark.isolated
@pytest.mark.parametrize("width", [64, 200_001])  # the second chunk size exceeds the pinned ring
def test_paged_blocks_load_into_other_blocks(tmp_path, width):
    pool = create_random_bits(12, 3, 16, 2, width)
    expected = pool.flip(0)
    store = BlockStore(tmp_path, {}, [layer.transpose(1, 2) for layer in pool.unbind(1)], 2)
    for index in range(6):
        store.save(Chunk(compute_digest(index), [index, 11 - index]))
    pool.zero_()
    assert (
        store.load([Chunk(compute_digest(index), [11 - index, index]) for index in range(6)]) == 6
    )
    store.archive.close()
    assert torch.equal(pool, expected)


def check_losses(directory, group, device, scheme, parity):
    """The shard's size is not aligned. `recover` compares every bit."""
    bits = create_random_bits(5, 3, 1001, device=device)
    with Rank(directory, group, bits, scheme=scheme, parity=parity) as rank:
        rank.seal()
        for count in 1, 2, 3:
            for lost in itertools.combinations(range(4), count):
                assert len(rank.recover(lost)[1].rebuilt) == (5 if count <= parity else 0), lost
        if group.rank() == 3:  # a corrupt survivor must be detected
            bits[2, 1, 7] ^= 1
        assert rank.recover(range(parity))[1].recomputed == [2]


def check_hybrid_and_copies(directory, group, device):
    bits = create_random_bits(16, 4, 2, 256, 128, device=device)
    for parity in 2, 4:  # parity for every rank means plain copies
        with Rank(directory / str(parity), group, bits, parity=parity, budget="1GiB") as rank:
            rank.seal()
            for prefill_rate in None, 1.0, 1e5, 1e9:
                rank.recover([0], prefill_rate)


@pytest.mark.parametrize(("scheme", "parity"), [("rs", 2), ("rdp", 2), ("xor", 1)])
def test_every_loss_among_four_ranks(harness, scheme, parity):
    run_on_ranks(harness, partial(check_losses, scheme=scheme, parity=parity), 4)


def test_hybrid_recovery_and_plain_copies(harness):
    run_on_ranks(harness, check_hybrid_and_copies, 4)
