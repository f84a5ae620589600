"""Shards and loss patterns for the tests of the erasure codes."""

import itertools

import numpy as np


def create_random_shards(count, size):
    return list(np.random.default_rng(size).integers(0, 256, (count, size), np.uint8))


def list_loss_patterns(code):
    shard_indices = range(code.data + code.parity)
    return [
        lost for n in range(code.parity + 1) for lost in itertools.combinations(shard_indices, n)
    ]


def erase_shards(shards, lost):
    return [None if index in lost else shard for index, shard in enumerate(shards)]
