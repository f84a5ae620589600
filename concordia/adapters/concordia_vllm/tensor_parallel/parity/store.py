"""One rank's part of the parity. All ranks make the same calls, inside steps, on one stream."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from concordia_retry.errors import UnsupportedError
from concordia_retry.kv_pool import MAX_COPIED_BLOCK_COUNT, NO_BLOCK, KVPool
from vllm.distributed import get_tp_group

from ..messages import ParityShape, RebuildTask, SealTask

# The limit on a chunk's shard, unless one block is larger. A rank has two on its GPU, and pins one.
CHUNK_BYTES = 16 << 20
_NCCL_UINT8, _NCCL_SUM = 1, 0


class ParityStore:
    """Entry i is in the memory of rank i modulo the number of ranks, which is its encoder."""

    def __init__(self, pool: KVPool, device: Any, budget_bytes: int) -> None:
        communicator = getattr(get_tp_group().device_communicator, "pynccl_comm", None)
        if communicator is None or communicator.disabled:
            raise UnsupportedError("vLLM has no NCCL communicator of its own")
        self._pool, self._communicator = pool, communicator
        self._rank, self._rank_count = communicator.rank, communicator.world_size
        block_count = min(max(1, CHUNK_BYTES // pool.copied_block_bytes), MAX_COPIED_BLOCK_COUNT)
        chunk_bytes = block_count * pool.copied_block_bytes
        pinned_bytes = 1 << (chunk_bytes - 1).bit_length()  # as PyTorch rounds it
        entry_count = (budget_bytes // self._rank_count - pinned_bytes) // chunk_bytes
        if entry_count < 1:
            minimum_bytes = self._rank_count * (pinned_bytes + chunk_bytes)
            raise UnsupportedError(f"CONCORDIA_KV_PARITY is less than {minimum_bytes} bytes")
        self.shape = ParityShape(
            self._rank_count, block_count, entry_count * self._rank_count, chunk_bytes, pinned_bytes
        )

        # Pageable, so that no kernel can overwrite it, and an entry takes memory once it is used.
        self._entries = torch.empty(entry_count, chunk_bytes, dtype=torch.uint8, device="cpu")
        self._pinned = torch.zeros(chunk_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._shard, self._parity = torch.zeros(2, chunk_bytes, dtype=torch.uint8, device=device)
        self._download_event = torch.cuda.Event()
        self._pinned_entry_index: int | None = None  # of the parity on its way through `_pinned`

    def warm_up(self) -> None:
        """Loads the kernels and connects NCCL's ring before the baseline. It touches no row."""
        ranks, block_ids = range(self._rank_count), [NO_BLOCK]
        self.seal_chunks([SealTask(rank, block_ids) for rank in ranks])
        self.rebuild_blocks([RebuildTask(rank, block_ids, rank, block_ids) for rank in ranks])
        torch.cuda.synchronize()

    def seal_chunks(self, tasks: Sequence[SealTask]) -> None:
        """Stores the previous call's parity, and queues `tasks`, which have different encoders."""
        self._store_pinned_parity()
        for task in tasks:
            self._pool.read_blocks(task.block_ids, self._shard)
            self._sum_shards(self._parity, self.shape.get_encoder(task.entry_index))
        for task in tasks:  # afterwards, so that the encoders' downloads overlap
            if self.shape.get_encoder(task.entry_index) == self._rank:
                self._pinned.copy_(self._parity, non_blocking=True)
                self._download_event.record()
                self._pinned_entry_index = task.entry_index

    def rebuild_blocks(self, tasks: Sequence[RebuildTask]) -> None:
        """Verify the pool afterwards in each rank that is a task's `lost_rank`."""
        self._store_pinned_parity()
        tasks_by_encoder = [
            [each for each in tasks if self.shape.get_encoder(each.entry_index) == rank]
            for rank in range(self._rank_count)
        ]
        for batch in zip_longest(*tasks_by_encoder):
            if own_task := batch[self._rank]:  # first, so that the encoders' uploads overlap
                self._parity.copy_(self._get_entry(own_task.entry_index))
            for task in filter(None, batch):
                self._rebuild_shard(task, is_encoder=task is own_task)

    def _rebuild_shard(self, task: RebuildTask, is_encoder: bool) -> None:
        """The survivors' sum less the parity is the negated lost shard."""
        if task.lost_rank == self._rank:
            self._shard.zero_()
        else:
            self._pool.read_blocks(task.block_ids, self._shard)
        if is_encoder:
            self._shard.sub_(self._parity)
        self._sum_shards(self._shard, task.lost_rank)
        if task.lost_rank == self._rank:
            self._pool.write_blocks(task.lost_block_ids, self._shard.neg_())

    def _sum_shards(self, result: Any, root_rank: int) -> None:
        self._communicator.nccl.ncclReduce(
            self._shard.data_ptr(),
            result.data_ptr(),
            self.shape.chunk_bytes,
            _NCCL_UINT8,
            _NCCL_SUM,
            root_rank,
            self._communicator.comm,
            torch.cuda.current_stream(result.device).cuda_stream,
        )

    def _store_pinned_parity(self) -> None:
        if self._pinned_entry_index is not None:
            self._download_event.synchronize()
            self._get_entry(self._pinned_entry_index).copy_(self._pinned)
            self._pinned_entry_index = None

    def _get_entry(self, entry_index: int) -> Any:
        return self._entries[entry_index // self._rank_count]
