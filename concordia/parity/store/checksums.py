"""Checksums of tensors' contents, computed on their own device. They identify weights."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from xxhash import xxh3_128, xxh3_128_hexdigest

from concordia.parity.store.fingerprint import compute_fingerprint
from concordia.parity.store.redundancy import wait_for_collective


class UnidentifiableError(ValueError):
    """The value cannot be compared with that of an earlier run."""


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # Not view(-1), which keeps the stride of a single element.
    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def compute_checksums(tensors: Sequence[torch.Tensor]) -> list[str]:
    """Returns each tensor's dtype, shape and a 128-bit hash of its bytes, as one string.

    A GPU uses `compute_fingerprint` and is synchronized once. The host uses XXH3, which is faster.
    """
    hashes: dict[int, str] = {}
    gpu_results: dict[torch.device, dict[int, torch.Tensor]] = defaultdict(dict)
    for index, tensor in enumerate(tensors):
        is_packed = hasattr(tensor, "__tensor_flatten__") or tensor.layout != torch.strided
        if tensor.is_meta or is_packed:
            raise UnidentifiableError(
                "a tensor is offloaded, sharded or packed, so it cannot be read"
            )
        data = as_bytes(tensor)
        if data.is_cuda and len(data):
            gpu_results[data.device][index] = compute_fingerprint(data)
        else:
            hashes[index] = xxh3_128_hexdigest(data.cpu().numpy().data)
    for results in gpu_results.values():
        rows = torch.stack(list(results.values())).cpu().numpy()
        hashes |= {index: row.tobytes().hex() for index, row in zip(results, rows, strict=True)}
    return [
        f"{tensor.dtype}{list(tensor.shape)}{hashes[index]}" for index, tensor in enumerate(tensors)
    ]


def identify_weights(
    weights: torch.nn.Module | Iterable[torch.Tensor], group: dist.ProcessGroup | None = None
) -> str:
    """Returns a digest of the tensors, or of a module's parameters and buffers.

    With `group`, this is a collective, and the digest covers all ranks' weights.
    """
    if isinstance(weights, torch.nn.Module):
        weights = [*weights.parameters(), *weights.buffers()]
    if not (tensors := list(weights)):
        raise ValueError("weights has no tensors")
    digest = xxh3_128(" ".join(compute_checksums(tensors)).encode()).digest()
    if group is not None:
        table = torch.zeros(group.size(), len(digest), dtype=torch.int32, device=tensors[0].device)
        table[group.rank()] = torch.tensor(list(digest))
        wait_for_collective(dist.all_reduce(table, group=group, async_op=True))
        digest = xxh3_128(table.cpu().numpy().data).digest()
    return digest.hex()
