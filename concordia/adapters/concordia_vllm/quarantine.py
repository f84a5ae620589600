"""Identifies a vLLM request that is sent again."""

import hashlib
from array import array
from typing import Any

from concordia_retry.quarantine import BaseQuarantine


class Quarantine(BaseQuarantine):
    """Takes a scheduler's Request or an EngineCoreRequest. Only prompts of token ids are kept."""

    def compute_digest(self, request: Any) -> bytes | None:
        if request.prompt_token_ids is None or request.prompt_embeds is not None:
            return None
        parameters = request.sampling_params or request.pooling_params
        values = [getattr(parameters, name) for name in parameters.__struct_fields__]
        digest = hashlib.sha256(repr((values, request.lora_request)).encode())
        digest.update(array("q", request.prompt_token_ids))
        return digest.digest()
