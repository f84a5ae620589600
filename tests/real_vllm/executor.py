"""Runs the scheduler's output on a FakeGpu, with the V2 model runner's protocol."""

from concurrent.futures import Future
from dataclasses import dataclass

import numpy
import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput

from .model import BLOCK_SIZE, VOCABULARY_SIZE, compute_row, sample_token

LAYER_SHAPE = {"block_size": BLOCK_SIZE, "num_kv_heads": 1, "head_size": 8, "dtype": torch.float16}


@dataclass
class RequestState:
    tokens: list[int]  # device memory: the sampling kernel appends to it
    prefill_length: int
    block_tables: list[list[int]]
    computed_count: int


class OutputFuture(Future):
    """Like vLLM's, it synchronizes with the stream only when its result is read."""

    def __init__(self, read_output):
        super().__init__()
        self.read_output = read_output

    def result(self, timeout=None):
        return self.read_output()


def create_output(request_ids, sampled_tokens):
    fields = {"req_ids": request_ids, "sampled_token_ids": sampled_tokens}
    if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:  # 0.26
        fields["req_id_to_index"] = {each: index for index, each in enumerate(request_ids)}
    return ModelRunnerOutput(**fields)


def get_slot(block_table, position):
    return block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE


class FakeExecutor:
    def __init__(self, gpu, windows):
        self.gpu, self.windows = gpu, windows
        self.requests = {}
        self.batch = []
        self.draft_token_ids = None
        self.get_step_number = lambda: 0
        self.admissions = []  # (request id, tokens found in the prefix cache)
        # Gets the positions that a step computes, by request id.
        self.is_faulting_batch = lambda positions: False

    # Start-up. Each group of layers has one layer, in the order of `windows`.

    def get_kv_cache_specs(self):  # 0.26
        specs = [
            kv_cache_interface.SlidingWindowSpec(**LAYER_SHAPE, sliding_window=window)
            if window
            else kv_cache_interface.FullAttentionSpec(**LAYER_SHAPE)
            for window in self.windows
        ]
        return [{f"layers.{index}": spec for index, spec in enumerate(specs)}]

    def get_kv_cache_layer_configs(self):  # 0.36
        spec = kv_cache_interface.AttentionSpec(**LAYER_SHAPE)
        configs = [
            managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
            if window
            else managers.FullAttentionManager.layer_config(spec)
            for window in self.windows
        ]
        return [{f"layers.{index}": config for index, config in enumerate(configs)}]

    def get_supported_kv_cache_layouts(self):  # 0.36
        return [["LBHNC"]]

    def set_kv_cache_layout(self, *arguments):  # 0.36
        pass

    def compile_or_warm_up_model(self):  # 0.36
        return []

    def determine_available_memory(self):
        return [1 << 30]  # `num_gpu_blocks_override` sets the pool's size

    def initialize_from_config(self, configs):
        layer_names = [group.layer_names for group in configs[0].kv_cache_groups]
        assert layer_names == [[f"layers.{index}"] for index in range(len(self.windows))]

    # Steps.

    def execute_model(self, scheduler_output, non_block=False):
        self.gpu.enter_host_call()
        self.update_requests(scheduler_output)
        self.batch = []
        slots = []
        positions = {
            request_id: range(start := self.requests[request_id].computed_count, start + count)
            for request_id, count in scheduler_output.num_scheduled_tokens.items()
        }
        if positions and self.is_faulting_batch(positions):
            self.gpu.launch_kernel(self.gpu.inject_fault)
        for request_id, token_count in scheduler_output.num_scheduled_tokens.items():
            state = self.requests[request_id]
            end = state.computed_count + token_count
            for position in range(state.computed_count, end):
                self.gpu.launch_kernel(self.write_rows, state, position)
                slots += [get_slot(table, position) for table in state.block_tables]
            self.batch.append((request_id, state, end))
        self.gpu.launch_kernel(self.gpu.record_fingerprints, slots, self.get_step_number())
        future = Future()
        future.set_result(None if self.batch else create_output([], []))
        return future

    def sample_tokens(self, grammar_output, non_block=False):
        self.gpu.enter_host_call()
        batch, allowed_tokens, sampled_tokens = self.batch, {}, []
        if grammar_output:
            for index, request_id in enumerate(grammar_output.structured_output_request_ids):
                mask = grammar_output.grammar_bitmask[index].view(numpy.uint8)
                bits = numpy.unpackbits(mask, bitorder="little")
                allowed_tokens[request_id] = bits.nonzero()[0].tolist()
        self.gpu.launch_kernel(self.sample_batch, batch, allowed_tokens, sampled_tokens)

        def read_output():
            while self.gpu.stream and not sampled_tokens:
                self.gpu.run_kernel()
            self.gpu.enter_host_call()
            tokens = sampled_tokens
            if self.gpu.is_fault_pending:
                tokens = [[self.gpu.random.randrange(VOCABULARY_SIZE)] for _ in batch]
            return create_output([request_id for request_id, _, _ in batch], tokens)

        return OutputFuture(read_output) if non_block else read_output()

    def take_draft_token_ids(self):
        self.gpu.enter_host_call()
        return self.draft_token_ids

    def update_requests(self, scheduler_output):
        for request_id in scheduler_output.finished_req_ids | scheduler_output.preempted_req_ids:
            self.requests.pop(request_id, None)
        for new in scheduler_output.scheduled_new_reqs:
            tokens = list(new.prefill_token_ids)
            tables = [list(table) for table in new.block_ids]
            self.requests[new.req_id] = RequestState(
                tokens, len(tokens), tables, new.num_computed_tokens
            )
            self.admissions.append((new.req_id, new.num_computed_tokens))
        cached = scheduler_output.scheduled_cached_reqs
        for index, request_id in enumerate(cached.req_ids):
            state = self.requests[request_id]
            state.computed_count = cached.num_computed_tokens[index]
            if new_block_ids := cached.new_block_ids[index]:
                for table, block_ids in zip(state.block_tables, new_block_ids, strict=True):
                    table += block_ids

    # Kernels.

    def write_rows(self, state, position):
        rows = self.gpu.rows
        for table, window in zip(state.block_tables, self.windows, strict=True):
            earlier_rows = []
            for block_id in table:
                earlier_rows += rows[block_id * BLOCK_SIZE : (block_id + 1) * BLOCK_SIZE]
            del earlier_rows[position:]
            rows[get_slot(table, position)] = compute_row(
                state.tokens[position], earlier_rows, window
            )

    def sample_batch(self, batch, allowed_tokens, sampled_tokens):
        for request_id, state, end in batch:
            if end < state.prefill_length:
                sampled_tokens.append([])
                continue
            last_rows = [self.gpu.rows[get_slot(table, end - 1)] for table in state.block_tables]
            token = sample_token(last_rows, allowed_tokens.get(request_id, range(VOCABULARY_SIZE)))
            state.tokens.append(token)
            sampled_tokens.append([token])
