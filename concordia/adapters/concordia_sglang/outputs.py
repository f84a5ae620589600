"""The tensors of a GenerationBatchResult that `copy_to_cpu` moves to pinned memory."""

from collections.abc import Callable
from typing import Any

import torch

# The prompt's other log-probabilities are copied to pageable memory during the forward pass.
_LOGPROB_FIELDS = (
    "next_token_logprobs",
    "input_token_logprobs",
    "next_token_top_logprobs_val",
    "next_token_top_logprobs_idx",
    "next_token_token_ids_logprobs_val",
)


def map_outputs(result: Any, has_logprobs: bool, function: Callable[[Any], Any]) -> list[Any]:
    """Replaces each output tensor by what `function` returns for it, and lists the new ones."""
    result.next_token_ids = function(result.next_token_ids)
    tensors = [result.next_token_ids]
    for name in _LOGPROB_FIELDS if has_logprobs else ():
        value = getattr(result.logits_output, name)
        rows = value if isinstance(value, list) else [value]
        rows = [function(each) if torch.is_tensor(each) else each for each in rows]
        tensors += filter(torch.is_tensor, rows)
        setattr(result.logits_output, name, rows if isinstance(value, list) else rows[0])
    return tensors


def copy_to_pageable(tensor: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def view_bytes(tensor: Any) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()
