"""A shard's fingerprint, computed on the shard's device so that the shard never crosses PCIe.

It is a tree of multilinear hashes. docs/kv.md defines it.
"""

import functools
import hashlib
import itertools
from pathlib import Path

import torch

_ROW_BYTES = 4096  # each row hashes to two 64-bit words
_BATCH_ROWS = 1024  # their products take 16 MiB
_WARP_THREADS = 32
_KERNEL_SOURCE = Path(__file__).with_suffix(".cu").read_text()


@functools.cache
def _derive_keys(level: int, device: torch.device) -> torch.Tensor:
    key_bytes = hashlib.shake_256(b"concordia kv print %d" % level).digest(4 * _ROW_BYTES)
    return torch.frombuffer(bytearray(key_bytes), dtype=torch.int64).view(2, -1).to(device)


def compute_fingerprint(data: torch.Tensor) -> torch.Tensor:
    """Returns two int64 words for a flat uint8 tensor, on its device."""
    hash_rows = _hash_on_gpu if data.is_cuda else _hash_on_host
    for level in itertools.count():
        sums = hash_rows(data, _derive_keys(level, data.device))
        if len(sums) == 2:
            break
        data = sums.view(torch.uint8)
    return sums


def _hash_on_host(data: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(data, (0, -len(data) % _ROW_BYTES))
    rows = padded.view(torch.int32).view(-1, 1, _ROW_BYTES // 4)
    return torch.cat([(batch * keys).sum(2) for batch in rows.split(_BATCH_ROWS)]).view(-1)


def _hash_on_gpu(data: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    from concordia.parity.codes import gpu  # imported lazily, since the host needs no CUDA

    row_count, device = -(-len(data) // _ROW_BYTES), data.get_device()
    sums = keys.new_empty(2 * row_count)
    words = data.data_ptr(), len(data), keys.data_ptr(), sums.data_ptr()
    kernel = gpu.load_kernel(_KERNEL_SOURCE, "hash_rows", device)
    stream = torch.cuda.current_stream(device).cuda_stream
    gpu.launch_kernel(kernel, device, stream, row_count * _WARP_THREADS, [[word] for word in words])
    return sums
