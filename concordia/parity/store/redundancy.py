"""The two redundancy schemes for a chunk: a replica on each rank, or parity on one rank.

In both, a record is a table of the ranks' fingerprints followed by shards. A shard is a flat uint8
tensor, and `encoder_rank` stores the chunk's parity. `save`, `connect` and `rebuild` are
collectives.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from concordia.parity.codes.code import MAX_DATA_SHARDS, Code
from concordia.parity.store.fingerprint import compute_fingerprint
from concordia.record_cache.record_transfer import RecordTransfer

FINGERPRINT_BYTES = 16
TABLE_BYTES = MAX_DATA_SHARDS * FINGERPRINT_BYTES
_NO_FINGERPRINT = 0xFF  # zeros would be the fingerprint of a shard of zeros


def wait_for_collective(work: dist.Work | None) -> None:
    """Only an explicit wait raises NCCL's errors, under TORCH_NCCL_BLOCKING_WAIT."""
    if work is not None:
        work.wait()


class ReplicaScheme:
    log_count = 1  # logs among which a request's records rotate

    def __init__(self, transfer: RecordTransfer, rank: int) -> None:
        self._transfer, self._rank = transfer, rank

    def get_covered_ranks(self, encoder_rank: int) -> Sequence[int]:
        """Returns the ranks whose fingerprints are in this rank's record."""
        return [self._rank]

    def get_shard_buffer(self) -> torch.Tensor:
        """The caller fills it before `save`, and before `rebuild` unless this rank is lost."""
        return self._transfer.get_buffer()[TABLE_BYTES:]

    def save(self, key: bytes, encoder_rank: int) -> None:
        _view_table(self._transfer.get_buffer())[self._rank] = compute_fingerprint(
            self.get_shard_buffer()
        ).view(torch.uint8)
        self._transfer.send(key)

    def get_required_bytes(self, encoder_rank: int, lost_ranks: list[int]) -> int:
        """Returns how many bytes of this rank's record `rebuild` needs."""
        return TABLE_BYTES + len(self.get_shard_buffer()) if self._rank in lost_ranks else 0

    def connect(self) -> None:
        """Opens the connections that `rebuild` would otherwise open on first use."""

    def warm_up(self, lost_ranks: Sequence[int]) -> None:
        """Compiles the kernels that `rebuild` needs for `lost_ranks`. It is not a collective."""

    def rebuild(self, encoder_rank: int, lost_ranks: list[int]) -> torch.Tensor:
        """Returns a lost rank's shard. Its contents are undefined if the record was missing."""
        return self.get_shard_buffer()


class ParityScheme:
    def __init__(
        self, transfer: RecordTransfer, group: dist.ProcessGroup, code: Code, shard_bytes: int
    ) -> None:
        self._transfer = transfer
        self._group = group
        self._code = code
        self._shard_bytes = shard_bytes
        self._rank: int = group.rank()
        self.log_count = code.data
        # Each row is a shard, padding that keeps the rows aligned, and the shard's fingerprint.
        self._rows = transfer.get_buffer().new_zeros(
            code.data, shard_bytes + -shard_bytes % FINGERPRINT_BYTES + FINGERPRINT_BYTES
        )
        self._send_buffer = torch.zeros_like(self._rows[0])
        self._data_shards = list(self._rows[:, :shard_bytes])
        self._xor_code = Code(code.data, 1, "xor")
        # Compiles now, so that no request waits for it.
        code.encode(self._data_shards, out=self._get_parity_shards())
        self._reconstruct([0])
        compute_fingerprint(self.get_shard_buffer())

    def get_covered_ranks(self, encoder_rank: int) -> Sequence[int]:
        return range(self._code.data if self._rank == encoder_rank else 0)

    def get_shard_buffer(self) -> torch.Tensor:
        return self._send_buffer[: self._shard_bytes]

    def save(self, key: bytes, encoder_rank: int) -> None:
        self._send_buffer[-FINGERPRINT_BYTES:] = compute_fingerprint(self.get_shard_buffer()).view(
            torch.uint8
        )
        if self._rank != encoder_rank:
            return self._gather(encoder_rank)
        # An aborted NCCL kernel ends as if it had succeeded, and leaves an earlier chunk's rows.
        self._rows[:, -FINGERPRINT_BYTES:] = _NO_FINGERPRINT
        self._gather(encoder_rank)
        self._code.encode(self._data_shards, out=self._get_parity_shards())
        _view_table(self._transfer.get_buffer())[: self._code.data] = self._rows[
            :, -FINGERPRINT_BYTES:
        ]
        return self._transfer.send(key)

    def get_required_bytes(self, encoder_rank: int, lost_ranks: list[int]) -> int:
        """One parity shard is read for each lost rank."""
        return (
            TABLE_BYTES + len(lost_ranks) * self._shard_bytes if self._rank == encoder_rank else 0
        )

    def connect(self) -> None:
        """NCCL connects two ranks when one first sends to the other."""
        sent, received = self._rows.new_zeros(2, self._code.data)
        wait_for_collective(
            dist.all_to_all_single(received, sent, group=self._group, async_op=True)
        )

    def warm_up(self, lost_ranks: Sequence[int]) -> None:
        if len(lost_ranks) > 1:
            self._reconstruct(lost_ranks)  # the rows' contents do not matter

    def rebuild(self, encoder_rank: int, lost_ranks: list[int]) -> torch.Tensor:
        self._gather(encoder_rank)
        if self._rank == encoder_rank:
            self._reconstruct(lost_ranks)
        for rank in lost_ranks:  # NCCL's send would create a communicator per pair of ranks
            shard = self._data_shards[rank]
            wait_for_collective(
                dist.broadcast(shard, group=self._group, group_src=encoder_rank, async_op=True)
            )
        return self._data_shards[self._rank]

    def _reconstruct(self, lost_ranks: Sequence[int]) -> None:
        if (
            len(lost_ranks) == 1
        ):  # every scheme's first parity is the XOR, so one kernel serves all ranks
            surviving_rows = [
                row for rank, row in enumerate(self._data_shards) if rank not in lost_ranks
            ]
            self._xor_code.encode(
                [*surviving_rows, self._get_parity_shards()[0]],
                out=[self._data_shards[lost_ranks[0]]],
            )
            return
        all_shards = [
            None if rank in lost_ranks else row for rank, row in enumerate(self._data_shards)
        ]
        all_shards += [
            row if index < len(lost_ranks) else None
            for index, row in enumerate(self._get_parity_shards())
        ]
        self._code.reconstruct(all_shards, out=[self._data_shards[rank] for rank in lost_ranks])

    def _get_parity_shards(self) -> list[torch.Tensor]:
        return list(self._transfer.get_buffer()[TABLE_BYTES:].split(self._shard_bytes))

    def _gather(self, encoder_rank: int) -> None:
        rows = list(self._rows) if self._rank == encoder_rank else None
        wait_for_collective(
            dist.gather(
                self._send_buffer, rows, group=self._group, group_dst=encoder_rank, async_op=True
            )
        )


def _view_table(record: torch.Tensor) -> torch.Tensor:
    return record[:TABLE_BYTES].view(MAX_DATA_SHARDS, FINGERPRINT_BYTES)
