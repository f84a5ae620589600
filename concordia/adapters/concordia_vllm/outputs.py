"""Checks the tokens and log-probabilities in the model runner's AsyncOutput."""

from typing import Any

import torch
from concordia_retry.outputs import OutputChecker

from .versions import get_token_scores


def _copy_logprobs(logprobs: Any, arrays: list[Any]) -> Any:
    """Copies a LogprobsTensors out of pinned memory, and appends its three arrays to `arrays`."""
    if logprobs is None:
        return None
    tensors = [each.clone(memory_format=torch.contiguous_format) for each in logprobs[:3]]
    arrays += [each.numpy() for each in tensors]
    return type(logprobs)(*tensors, *logprobs[3:])


def create_checked_output_class(base: Any, checker: OutputChecker) -> Any:
    """A subclass of the model runner's AsyncOutput, whose `get_output` checks what it returns."""

    class CheckedOutput(base):  # type: ignore[misc]
        def __init__(self, **arguments: Any) -> None:
            sampled = arguments["sampler_output"]
            tensors = [sampled.sampled_token_ids, arguments["num_sampled_tokens"]]
            prompt_logprobs = arguments["model_runner_output"].prompt_logprobs_dict
            for logprobs in (sampled.logprobs_tensors, *prompt_logprobs.values()):
                tensors += logprobs[:3] if logprobs is not None else ()
            tensors += get_token_scores(arguments["model_runner_output"]).values()
            self._first_index = checker.record_checksums(tensors)
            super().__init__(**arguments)  # its copies wait for those launches

        def get_output(self) -> Any:
            self.copy_event.synchronize()
            self.sampled_token_ids: Any = self.sampled_token_ids.copy()
            self.num_sampled_tokens_np: Any = self.num_sampled_tokens_np.copy()
            arrays = [self.sampled_token_ids, self.num_sampled_tokens_np]
            self.logprobs_tensors: Any = _copy_logprobs(self.logprobs_tensors, arrays)
            for request_id, logprobs in self.prompt_logprobs_dict.items():
                self.prompt_logprobs_dict[request_id] = _copy_logprobs(logprobs, arrays)
            for request_id, scores in (token_scores := get_token_scores(self)).items():
                token_scores[request_id] = scores.clone(memory_format=torch.contiguous_format)
                arrays.append(token_scores[request_id].view(torch.uint8).numpy())
            self.checksums = checker.verify_checksums(self._first_index, arrays)
            return super().get_output()

    return CheckedOutput
