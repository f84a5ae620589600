"""What the engine core and its workers exchange through vLLM's `collective_rpc`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

RPC_METHOD = "concordia_handle_request"  # an attribute of each worker's wrapper


class CoreState(NamedTuple):
    """Sent with every request."""

    scheduled_step_number: int = 0
    accepted_step_number: int = 0
    is_sleeping: bool = False
    is_log_full: bool = False  # in any rank


class Reply(NamedTuple):
    """Every rank replies to every request. None raises: vLLM 0.26 would then leave the other
    ranks' replies in their queues.
    """

    value: Any = None
    error: str | None = None
    status: int = 0  # the shim's
    needs_baseline: bool = False
    checksums: Sequence[int] = ()  # of a step's output
    is_standby_pending: bool = False


class RetryResult(NamedTuple):
    unusable_block_ids: set[int]  # by the newest verification. A row stays so until it is written
    damaged_block_count: int = 0  # in this `recover` request, like the next
    may_keep_kv: bool = True
    recovery_count: int = 0


class ParityShape(NamedTuple):
    rank_count: int
    chunk_block_count: int
    entry_count: int  # in all ranks. An entry holds one chunk's parity
    chunk_bytes: int  # of one rank's shard, and of an entry
    pinned_bytes: int  # in each rank

    def get_encoder(self, entry_index: int) -> int:
        return entry_index % self.rank_count


class SealTask(NamedTuple):
    entry_index: int
    block_ids: list[int]


class RebuildTask(NamedTuple):
    entry_index: int
    block_ids: list[int]
    lost_rank: int
    lost_block_ids: list[int]  # `block_ids`, with NO_BLOCK for each that is intact in that rank
