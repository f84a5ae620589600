"""The tensor checksum of training format 1, which is needed to migrate that state.

It sums 64-bit words, so some changes cancel out. No new state uses it.
"""

import torch
from xxhash import xxh3_128

from concordia.parity.store.checksums import as_bytes

_ROW_BYTES = 32 << 10


def describe_tensor(tensor: torch.Tensor) -> object:
    data = as_bytes(tensor)
    if data.storage_offset() % 8:
        data = data.clone()
    whole_bytes = len(data) - len(data) % _ROW_BYTES
    parts = [data[whole_bytes:]]
    if whole_bytes:
        words = data[:whole_bytes].view(torch.int64).view(-1, _ROW_BYTES // 8)
        parts += [as_bytes(words.sum(0)), as_bytes(words.sum(1))]
    checksum = xxh3_128(torch.cat(parts).cpu().numpy()).hexdigest()
    return [str(tensor.dtype), list(tensor.shape), checksum]
