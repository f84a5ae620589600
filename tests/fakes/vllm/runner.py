"""The model runner, its outputs and its LoRA slots."""

import sys
import zlib
from types import SimpleNamespace as Namespace
from typing import NamedTuple

import torch

from .scheduler import BLOCK_COUNT, BLOCK_SIZE

LAYER_COUNT, CONTENT_SIZE = 2, 4  # of int32
RUNNER_MODULE = "vllm.v1.worker.gpu.model_runner"


class Logprobs(NamedTuple):
    token_ids: torch.Tensor
    values: torch.Tensor
    ranks: torch.Tensor
    offsets: list[int] | None = None


def create_logprobs(token_ids):
    """The first two tensors are not contiguous, like vLLM's prompt log-probabilities."""
    table = torch.tensor(token_ids)[:, None] + torch.arange(3)
    return Logprobs(table[:, :2], (table / -7)[:, :2], table[:, 2].contiguous(), [0])


class AsyncOutput:
    """The attributes that `get_output` reads stand for pinned memory."""

    def __init__(self, model_runner_output, sampler_output, num_sampled_tokens, gpu):
        self._allocation = gpu.allocate(512)
        is_copied = gpu.run_work("copy")

        def copy_tensor(tensor):
            return tensor.clone() if is_copied else torch.zeros_like(tensor)

        def copy_logprobs(logprobs):
            return logprobs and Logprobs(*map(copy_tensor, logprobs[:3]), logprobs.offsets)

        self.sampled_token_ids = copy_tensor(sampler_output.sampled_token_ids).numpy()
        self.num_sampled_tokens_np = copy_tensor(num_sampled_tokens).numpy()
        self.logprobs_tensors = copy_logprobs(sampler_output.logprobs_tensors)
        self.prompt_logprobs_dict = {
            request_id: copy_logprobs(logprobs)
            for request_id, logprobs in model_runner_output.prompt_logprobs_dict.items()
        }
        self.prompt_token_id_logprobs_dict = {
            request_id: copy_tensor(scores)
            for request_id, scores in model_runner_output.prompt_token_id_logprobs_dict.items()
        }
        self.copy_event = Namespace(synchronize=lambda: gpu.run_work("wait"))

    def get_output(self):
        self.copy_event.synchronize()
        rows = zip(self.sampled_token_ids.tolist(), self.num_sampled_tokens_np, strict=True)
        return Namespace(
            token_ids=[token_ids[:token_count] for token_ids, token_count in rows],
            logprobs=self.logprobs_tensors,
            prompt_logprobs_dict=self.prompt_logprobs_dict,
            token_scores=self.prompt_token_id_logprobs_dict,
        )


class PinnableCache(dict):
    def __init__(self):
        self.pinned_items = set()


class LoraManager:
    """`slots` and `mapping` stand for GPU memory, and each is uploaded only when it changes."""

    def __init__(self):
        self._active_adapters, self._last_mapping = PinnableCache(), None
        self.roll_back()

    def roll_back(self):
        self.slots, self.mapping = set(), None

    def use_adapters(self, *adapter_ids):
        self.slots |= set(adapter_ids) - self._active_adapters.keys()
        self._active_adapters |= dict.fromkeys(adapter_ids)
        if adapter_ids != self._last_mapping:
            self.mapping = self._last_mapping = adapter_ids

    def deactivate_adapter(self, adapter_id):
        del self._active_adapters[adapter_id]

    def _pin_lora_in_gpu_cache(self, adapter_id):
        if adapter_id not in self._active_adapters:
            self._active_adapters[adapter_id] = None
            self.slots.add(adapter_id)
        self._active_adapters.pinned_items.add(adapter_id)


class Runner:
    def __init__(self, gpu, config):
        self._gpu, self.device, self.lora_config = gpu, torch.device("cpu"), config.lora_config
        self.weights = gpu.allocate(4 << 20)
        shape = LAYER_COUNT, BLOCK_COUNT, 1, BLOCK_SIZE, CONTENT_SIZE
        memory = torch.full(shape, 9, dtype=torch.int32)  # as a warm-up leaves it
        self.kv_block = gpu.allocate(memory.nbytes + 512, memory.data_ptr())
        self.kv_caches, self.kv_rows = list(memory), memory.flatten(1, 3).transpose(0, 1)
        self.block_tables = Namespace(slot_mappings=torch.zeros(1, 32, dtype=torch.int64))
        self.max_num_reqs, self.sampler = 2, Namespace()
        backend = Namespace(get_name=lambda: config.attention_config.backend)
        self.attn_groups = [[Namespace(backend=backend)]]
        self.req_states = Namespace(req_id_to_index={}, all_token_ids=Namespace(gpu=torch.ones(1)))
        self.prompt_logprobs_worker = Namespace(in_progress_prompt_logprobs={})
        self.lora_manager = Namespace(_adapter_manager=LoraManager())
        self.execute_model_state = None
        self._token_ids = {}  # in GPU memory, by request id
        gpu.fault_callbacks.append(self._roll_back)

    def get_model(self):
        return Namespace(parameters=lambda: [self._gpu.weight_values])

    def _roll_back(self):
        self._token_ids = {key: [0] * len(value) for key, value in self._token_ids.items()}
        self.lora_manager._adapter_manager.roll_back()

    def _remove_request(self, request_id):
        del self.req_states.req_id_to_index[request_id], self._token_ids[request_id]

    def execute_model(self, scheduler_output):
        slots, sampled_ids, prompt_logprobs = [], [], {}
        self.execute_model_state = self._gpu.allocate(2 << 20)
        for request, span in scheduler_output.requests:
            if request.request_id not in self.req_states.req_id_to_index:
                self.req_states.req_id_to_index[request.request_id] = request.block_ids.start
                self._token_ids[request.request_id] = list(request.token_ids)
            token_ids = self._token_ids[request.request_id]
            first_slot = request.block_ids.start * BLOCK_SIZE
            rows = self.kv_rows[first_slot : first_slot + span.stop]
            slots += [first_slot + position for position in span]
            if self._gpu.run_work("forward"):
                rows[span.start :] = torch.tensor(token_ids[span.start : span.stop])[:, None, None]
                rows[span.start :] += int(self._gpu.weight_values.sum())
            sampled_ids.append(zlib.adler32(rows.contiguous().numpy()) % 997 + 1)
            token_ids.append(sampled_ids[-1])
            if not request.token_outputs and span.stop == request.num_tokens:
                prompt_logprobs[request.request_id] = create_logprobs(token_ids[: span.stop])
        self.block_tables.slot_mappings[0, : len(slots)] = torch.tensor(slots)
        self._gpu.run_work("sample")
        self.execute_model_state = None
        return sys.modules[RUNNER_MODULE].AsyncOutput(
            model_runner_output=Namespace(
                prompt_logprobs_dict=prompt_logprobs,
                prompt_token_id_logprobs_dict={
                    key: each.values for key, each in prompt_logprobs.items()
                },
            ),
            sampler_output=Namespace(
                sampled_token_ids=torch.tensor(sampled_ids).view(-1, 1),
                logprobs_tensors=create_logprobs(sampled_ids),
            ),
            num_sampled_tokens=torch.ones(len(sampled_ids), dtype=torch.int32),
            gpu=self._gpu,
        )
