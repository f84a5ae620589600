"""A decoder's outputs for each position of one generation, kept as named state.

A position is one row of bytes: its tokens, its last hidden state, then each layer's keys and
values. Rows are in host memory, so they use no GPU memory, and a new token dirties only one.
"""

import math
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from concordia.integrations.huggingface.identity import compute_digest
from concordia.integrations.huggingface.packing import from_bytes, get_dtype_name
from concordia.log import LogDamaged, LogError, LogInUse, StateDirectory
from concordia.parity.store.checksums import as_bytes
from concordia.session import PagedKV, Session

FORMAT = 2  # part of the directory's name, so a release never reads another format's history
BLOCK_POSITIONS = 256  # positions in a region
MAX_UNFINISHED_COUNT = 16
_PREFIX = "generate-"
_DIGEST_PATTERN = "[0-9a-f]" * 32


class DecodeHistory:
    """Each tensor that is read or written has the position as its last dimension but one."""

    def __init__(self, root: Path, call_identity: object, random_state: torch.Tensor) -> None:
        """`random_state` is saved, or filled with the one that the generation first began with."""
        self._blocks: list[tuple[torch.Tensor, torch.Tensor]] = []  # rows, and their dirty flags
        directory = root / f"{_PREFIX}v{FORMAT}-{compute_digest(call_identity, strict=True)}"
        for legacy_directory in root.glob(_PREFIX + _DIGEST_PATTERN):
            warnings.warn(
                f"{str(legacy_directory)!r} is not resumed, and can be removed: it has format 1, "
                "which does not identify the model's weights and code reliably",
                RuntimeWarning,
                stacklevel=1,
            )
        try:
            self._open(directory, random_state)
        except LogDamaged:  # generating again rebuilds all that it held
            shutil.rmtree(directory, ignore_errors=True)
            raise
        _remove_oldest_histories(root)

    def _open(self, directory: Path, random_state: torch.Tensor) -> None:
        self._session = session = Session(directory)
        try:
            meta = session.saved_meta or {"length": 0, "parts": [], "output": None}
            self.length: int = meta["length"]
            self.output: Any = meta["output"]  # the caller's description of the decoder's output
            self._parts: list[Any] = meta["parts"]
            session.register("random", random_state, "immutable")
            self._register_blocks(len(session.saved) - 1)
            session.restore()
        except BaseException:
            session.close()
            raise

    def read(self, start: int, stop: int) -> Iterator[torch.Tensor]:
        """Yields the tensors of these positions, each with the strides of a new tensor."""
        rows = torch.cat(
            [self._blocks[block][0][span] for block, span in _split_into_blocks(start, stop)]
        )
        pieces = rows.split(self._get_widths(), dim=1)
        for piece, (dtype, shape, device) in zip(pieces, self._parts, strict=True):
            stack = from_bytes(piece, dtype, [stop - start, *shape], "cpu").movedim(0, -2)
            # contiguous() would keep the stride of a size of one, by which matmul picks a kernel.
            stack = stack.clone(memory_format=torch.contiguous_format)
            # A prompt's stack is moved tensor by tensor, or it would double the cache's GPU memory.
            for tensor in (stack.to(device) if stop - start == 1 else stack).unbind():
                yield tensor.to(device)

    def write(self, start: int, position_count: int, tensors: Sequence[torch.Tensor]) -> None:
        """Stores the tensors' last `position_count` positions from `start` on, and checkpoints."""
        # Tensors of one shape are stacked, so a token takes a few copies, not a few per layer.
        groups = [list(group) for _, group in groupby(tensors, _get_group_key)]
        self._parts = [
            [
                get_dtype_name(tensor),
                [len(group), *tensor.shape[:-2], tensor.shape[-1]],
                str(tensor.device),
            ]
            for group in groups
            for tensor in group[:1]
        ]
        self._register_blocks(-(-(start + position_count) // BLOCK_POSITIONS))
        remaining_count = position_count
        for block, span in _split_into_blocks(start, start + position_count):
            rows, dirty = self._blocks[block]
            size = span.stop - span.start
            for group, out in zip(groups, rows[span].split(self._get_widths(), dim=1), strict=True):
                stack = torch.stack(
                    [_slice_positions(tensor, remaining_count, size) for tensor in group]
                )
                out.copy_(as_bytes(stack.movedim(-2, 0)).view(out.shape))
            dirty[span] = True
            remaining_count -= size
        self.length = start + position_count
        meta = {"length": self.length, "parts": self._parts, "output": self.output}
        self._session.checkpoint(meta, audit=False)  # only this method writes rows, and marks them

    def close(self, keep: bool) -> None:
        if not keep:  # under the lock, so that no other process is opening it
            shutil.rmtree(self._session.state_dir, ignore_errors=True)
        with suppress(LogError, OSError):  # after a failed checkpoint, the previous one remains
            self._session.close()

    def _get_widths(self) -> list[int]:
        return [
            math.prod(shape) * getattr(torch, dtype).itemsize for dtype, shape, _ in self._parts
        ]

    def _register_blocks(self, block_count: int) -> None:
        for block_index in range(len(self._blocks), block_count):
            rows = torch.from_numpy(np.zeros((BLOCK_POSITIONS, sum(self._get_widths())), np.uint8))
            dirty = torch.zeros(BLOCK_POSITIONS, dtype=torch.bool)
            self._session.register(
                f"positions/{block_index * BLOCK_POSITIONS}", rows, PagedKV(dirty)
            )
            self._blocks.append((rows, dirty))


def _split_into_blocks(start: int, stop: int) -> Iterator[tuple[int, slice]]:
    for block in range(start // BLOCK_POSITIONS, -(-stop // BLOCK_POSITIONS)):
        base = block * BLOCK_POSITIONS
        yield block, slice(max(start - base, 0), min(stop - base, BLOCK_POSITIONS))


def _get_group_key(tensor: torch.Tensor) -> object:
    shape = tensor.shape
    return shape[:-2], shape[-1], tensor.dtype, tensor.device


def _slice_positions(tensor: torch.Tensor, from_end: int, size: int) -> torch.Tensor:
    first = tensor.shape[-2] - from_end
    if first >= 0:
        return tensor.narrow(-2, first, size)
    # A sliding window has dropped a long prompt's beginning, and will drop these zeros too.
    tail = tensor[..., : max(0, first + size), :]
    return torch.nn.functional.pad(tail, (0, 0, size - tail.shape[-2], 0))


def _remove_oldest_histories(root: Path) -> None:
    """Bounds the storage of generations that are never resumed."""
    with suppress(OSError):  # a directory was just removed; the next call cleans up
        directories = sorted(
            root.glob(f"{_PREFIX}*{_DIGEST_PATTERN}"), key=lambda path: path.stat().st_mtime
        )
        for directory in directories[:-MAX_UNFINISHED_COUNT]:
            try:
                StateDirectory(directory, write=False).close()
            except LogInUse:
                continue
            except LogError:
                pass
            shutil.rmtree(directory, ignore_errors=True)
