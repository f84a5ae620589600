"""Replaces the two kernels of vLLM 0.26 that depend on the batch in batch-invariant mode.

With either of them, one request can get different tokens in two runs without a fault.
"""

import os
from typing import Any


def complete_batch_invariance() -> None:
    import vllm

    if os.environ.get("VLLM_BATCH_INVARIANT") != "1" or not vllm.__version__.startswith("0.26."):
        return
    from vllm import _custom_ops
    from vllm.model_executor.layers.batch_invariant import rms_norm_batch_invariant
    from vllm.v1.sample.ops import topk_topp_sampler

    def add_and_normalize(states: Any, residual: Any, weight: Any, epsilon: float) -> None:
        states.copy_(rms_norm_batch_invariant(residual.add_(states), weight, epsilon))

    # In eager mode. The original sums in another order from 256 tokens on.
    _custom_ops.fused_add_rms_norm = add_and_normalize
    # Below 8 requests, the original uses a sort, which keeps other tokens among equal logits.
    topk_topp_sampler.apply_top_k_top_p_pytorch = topk_topp_sampler.apply_top_k_top_p_triton
