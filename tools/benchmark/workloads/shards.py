"""Shards for the erasure codes."""

from collections.abc import Sequence
from typing import Any

import torch


def create_shards(count: int, size: int) -> list[Any]:
    return [torch.randint(256, (size,), dtype=torch.uint8, device="cuda") for _ in range(count)]


def drop_shards(shards: Sequence[Any], lost: Sequence[int]) -> list[Any]:
    return [None if index in lost else shard for index, shard in enumerate(shards)]


def are_equal(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return all(torch.equal(a, b) for a, b in zip(left, right, strict=True))
