"""Makes vLLM use only NCCL between its ranks. Its other all-reduces map their peers' memory."""

import logging
import os
from typing import Any

_DISABLED_VARIABLES = (
    "VLLM_ALLREDUCE_USE_SYMM_MEM",
    "VLLM_ALLREDUCE_USE_FLASHINFER",
    "NCCL_NVLS_ENABLE",
)


def select_nccl(config: Any, rank: int) -> None:
    """Call in each worker before it joins its process groups. A variable that is set stays."""
    config.parallel_config.disable_custom_all_reduce = True
    config.compilation_config.pass_config.fuse_allreduce_rms = False
    for name in _DISABLED_VARIABLES:
        os.environ.setdefault(name, "0")
    if not rank:
        logging.getLogger("vllm.concordia").warning(
            "Concordia makes vLLM use NCCL without NVLS for all-reduces, which can be slower: "
            "the others cannot survive a GPU fault"
        )
