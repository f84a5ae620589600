"""vLLM's own calls to its workers, other than steps.

After one rank's exception, vLLM 0.26 leaves the later ranks' replies in their queues. Its steps
read only rank 0's queue, but under step retry they read all. So exceptions are sent as values.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from .messages import Reply


def call_workers(collective_rpc: Callable[..., Any], method: Any, *args: Any, **kwargs: Any) -> Any:
    """The other parameters and the result are those of `collective_rpc`."""
    if kwargs.get("non_block") or kwargs.get("unique_reply_rank") is not None:
        return collective_rpc(method, *args, **kwargs)
    replies: list[Reply] = collective_rpc(partial(_call_method, method), *args, **kwargs)
    for reply in replies:
        if reply.error is not None:
            raise RuntimeError(
                f"Worker failed with error '{reply.error}', please check the stack trace above "
                "for the root cause"
            )
    return [each.value for each in replies]


def _call_method(method: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Reply:
    """Runs in each worker process."""
    try:
        function = getattr(wrapper, method) if isinstance(method, str) else partial(method, wrapper)
        return Reply(function(*args, **kwargs))
    except Exception as error:
        logging.getLogger("vllm.concordia").exception("The worker's call raised an exception")
        return Reply(error=str(error))
