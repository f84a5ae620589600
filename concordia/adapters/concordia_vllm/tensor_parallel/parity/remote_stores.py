"""The engine core's requests to the ranks' parity stores."""

import logging
import os
import time
from collections.abc import Callable
from typing import Any

from concordia_retry import supervisor
from concordia_retry.errors import UnsupportedError, describe_error
from concordia_retry.kv_pool import NO_BLOCK

from ...scheduling import StepTracker
from ...support import check_parity_config, get_page_shape
from .index import ParityIndex

BUDGET_VARIABLE = "CONCORDIA_KV_PARITY_BYTES"  # concordia-run sets it from CONCORDIA_KV_PARITY
_MAX_REBUILD_ATTEMPTS = 2  # in a row, since the rebuild itself may be what faults


class RemoteStores:
    """`call_workers` calls a method of `RankRetry` in every rank, and returns the results."""

    def __init__(
        self,
        core: Any,
        kv_cache_config: Any,
        get_tracker: Callable[[], StepTracker],
        call_workers: Callable[..., list[Any]],
    ) -> None:
        check_parity_config(core.vllm_config, kv_cache_config)
        self._call_workers, self._attempt_count = call_workers, 0
        self._block_size, _ = get_page_shape(kv_cache_config)
        shapes = set(call_workers("create_parity_store", int(os.environ[BUDGET_VARIABLE])))
        if len(shapes) != 1 or None in shapes:
            raise UnsupportedError(f"the ranks' stores have the shapes {shapes}")
        call_workers("warm_up_parity_store")  # collectives, so only once every rank has a store
        self.index = ParityIndex(core, get_tracker, shapes.pop(), self._block_size)

    def rebuild_blocks(
        self, unusable_ids_by_rank: list[set[int]], is_fault_pending: Callable[[], bool]
    ) -> list[set[int]]:
        """Returns the ids that are still unusable, which mean nothing if a fault is pending."""
        start_time, tasks = time.monotonic(), self.index.select_rebuild_tasks(unusable_ids_by_rank)
        if not tasks or self._attempt_count == _MAX_REBUILD_ATTEMPTS:
            self._attempt_count = 0
            return unusable_ids_by_rank
        self._attempt_count += 1
        unusable_ids_by_rank = self._call_workers("rebuild_blocks", tasks)
        if not is_fault_pending():
            self._attempt_count = 0
            lost_ids = {each for task in tasks for each in task.lost_block_ids} - {NO_BLOCK}
            rebuilt_ids = lost_ids.difference(*unusable_ids_by_rank)
            supervisor.report_event(
                "rebuilt",
                total_ms=round(1e3 * (time.monotonic() - start_time), 3),
                token_count=len(rebuilt_ids) * self._block_size,
                rejected_token_count=len(lost_ids - rebuilt_ids) * self._block_size,
                parity_bytes=self.index.get_host_bytes(),
            )
        return unusable_ids_by_rank


def create_remote_stores(*arguments: Any) -> RemoteStores | None:
    """Returns None if parity is off or unsupported. Step retry then recomputes lost KV."""
    if os.environ.get(BUDGET_VARIABLE, "0") == "0":
        return None
    try:
        return RemoteStores(*arguments)
    except Exception as error:
        logger = logging.getLogger("vllm.concordia")
        logger.warning("Concordia keeps no KV parity: %s", describe_error(error))
        return None
