"""vLLM's real EngineCore and scheduler on a FakeExecutor, driven as the adapter drives them."""

import atexit
import json
import shutil
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace

import numpy
import torch
from concordia_retry import isolation, quarantine
from concordia_retry.errors import StepFaultedError
from concordia_vllm.scheduling import StepTracker
from vllm import ModelRegistry, SamplingParams
from vllm.config import CacheConfig, DeviceConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

from .executor import FakeExecutor
from .gpu import DeviceError, FakeGpu
from .model import BLOCK_SIZE, VOCABULARY_SIZE, get_allowed_tokens

MAX_MODEL_LENGTH = 96
MAX_BATCH_REQUESTS = 6
STEP_SECONDS = 0.1

# Isolation's delays pass as steps run.
CLOCK = SimpleNamespace(seconds=0.0, monotonic=lambda: CLOCK.seconds)
isolation.time = quarantine.time = CLOCK


@dataclass(frozen=True)
class Settings:
    is_async: bool
    has_prefix_caching: bool = True
    block_count: int = 256
    token_budget: int = 16
    policy: str = "fcfs"
    windows: tuple[int | None, ...] = (None,)
    defers_block_free: bool = False  # vLLM does so when a KV connector loads blocks
    rebuild_seconds: float = 0.0  # of the standby
    has_standby: bool = True  # without one, each recovery takes `rebuild_seconds`


class FakeModel(torch.nn.Module):
    """Has the methods by which vLLM's registry recognizes a text generation model."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


class FakeGrammar(StructuredOutputGrammar):
    def __init__(self):
        self.tokens = []

    def accept_tokens(self, request_id, tokens):
        (token,) = tokens
        if token not in get_allowed_tokens(self.tokens):
            return False
        self.tokens.append(token)
        return True

    def fill_bitmask(self, bitmask, batch_index):
        bits = numpy.zeros(VOCABULARY_SIZE, numpy.uint8)
        bits[get_allowed_tokens(self.tokens)] = 1
        bitmask.numpy()[batch_index] = numpy.packbits(bits, bitorder="little").view(numpy.int32)

    def is_terminated(self):
        return False

    validate_tokens = rollback = reset = None  # only speculative decoding calls them


# With no GPU vLLM selects no platform, and then merges sliding-window and full groups.
type(current_platform).support_hybrid_kv_cache = classmethod(lambda _: True)
ModelRegistry.register_model("FakeModel", FakeModel)


@cache
def create_model_config():
    config = {"model_type": "llama", "architectures": ["FakeModel"], "vocab_size": VOCABULARY_SIZE}
    directory = mkdtemp()
    atexit.register(shutil.rmtree, directory)
    Path(directory, "config.json").write_text(json.dumps(config))
    return ModelConfig(
        model=directory,
        skip_tokenizer_init=True,
        dtype="float16",
        max_model_len=MAX_MODEL_LENGTH,
        enforce_eager=True,
    )


def create_config(settings):
    return VllmConfig(
        model_config=create_model_config(),
        device_config=DeviceConfig(device="cpu"),
        cache_config=CacheConfig(
            block_size=BLOCK_SIZE,
            enable_prefix_caching=settings.has_prefix_caching,
            num_gpu_blocks_override=settings.block_count,
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=MAX_MODEL_LENGTH,
            is_encoder_decoder=False,
            max_num_batched_tokens=settings.token_budget,
            max_num_seqs=MAX_BATCH_REQUESTS,
            async_scheduling=settings.is_async,
            policy=settings.policy,
        ),
    )


def create_core(settings, executor):
    core = EngineCore(create_config(settings), lambda _: executor, True)
    assert core.step_fn == (core.step_with_batch_queue if settings.is_async else core.step)
    core.scheduler.defer_block_free = settings.defers_block_free
    # A grammar backend would allocate this.
    bitmask = torch.zeros(MAX_BATCH_REQUESTS, VOCABULARY_SIZE // 32, dtype=torch.int32)
    core.structured_output_manager._grammar_bitmask = bitmask
    return core


class Engine:
    def __init__(self, settings, random):
        self.settings = settings
        self.gpu = FakeGpu(settings.block_count, random)
        self.executor = FakeExecutor(self.gpu, settings.windows)
        self.core = create_core(settings, self.executor)
        self.scheduler = self.core.scheduler
        self.block_pool = self.scheduler.kv_cache_manager.block_pool
        self.tracker = StepTracker()
        self.standby_time = 0.0  # when the standby is complete
        self.tracker.attach_core(
            self.core, lambda: self.gpu.is_fault_pending, lambda: CLOCK.seconds < self.standby_time
        )
        self.isolation = self.tracker._isolating_scheduler._isolation
        self.executor.get_step_number = lambda: self.tracker.scheduled_step_number
        self.arrival_times, self.fault_count = count(), 0
        # What the clients have received, by request id.
        self.tokens, self.finish_reasons = defaultdict(list), {}
        self.token_times = defaultdict(list)

    def add_request(
        self, request_id, prompt, max_tokens, stop_token=None, is_structured=False, priority=0
    ):
        parameters = SamplingParams(
            max_tokens=max_tokens,
            stop_token_ids=[] if stop_token is None else [stop_token],
            structured_outputs=StructuredOutputsParams(regex=".*") if is_structured else None,
        )
        request = Request(
            request_id,
            list(prompt),
            parameters,
            None,
            arrival_time=next(self.arrival_times),
            priority=priority,
            block_hasher=self.core.request_block_hasher,
        )
        if is_structured:
            request.structured_output_request.grammar = FakeGrammar()
        self.core.add_request(request)

    def has_work(self):
        return self.scheduler.has_requests() or bool(self.core.batch_queue)

    def is_retry_allowed(self):
        """False when one more fault could not be told from one that a request causes."""
        sites = self.isolation._sites.values()
        return all(site.failed_probe_step_counts is None for site in sites)

    def run_step(self):
        """Calls the step function once. A fault is left pending for `recover_from_fault`."""
        CLOCK.seconds += STEP_SECONDS
        try:
            outputs, _ = self.core.step_fn()
        except (StepFaultedError, DeviceError):
            assert self.gpu.is_fault_pending
            return
        for client_outputs in (outputs or {}).values():
            for output in client_outputs.outputs:
                assert output.request_id not in self.finish_reasons, "output after the finish"
                self.tokens[output.request_id] += output.new_token_ids
                self.token_times[output.request_id] += [CLOCK.seconds] * len(output.new_token_ids)
                if output.finish_reason is not None:
                    self.finish_reasons[output.request_id] = str(output.finish_reason)

    def recover_from_fault(self):
        """Returns the blocks that failed verification."""
        self.fault_count += 1
        if self.settings.has_standby:
            CLOCK.seconds = max(CLOCK.seconds, self.standby_time)
            self.standby_time = CLOCK.seconds + self.settings.rebuild_seconds
        else:
            CLOCK.seconds += self.settings.rebuild_seconds
        self.tracker.discard_steps()
        self.executor.requests.clear()
        block_ids = self.gpu.verify_pool(self.tracker.accepted_step_number)
        self.tracker.evict_blocks(block_ids)
        self.gpu.is_fault_pending = False
        return block_ids

    def run_until_idle(self, max_step_count=500):
        for _ in range(max_step_count):
            if self.gpu.is_fault_pending:
                self.recover_from_fault()
            if not self.has_work():
                return
            self.run_step()
        raise AssertionError(f"the engine is not idle after {max_step_count} steps")

    def assert_no_leaks(self):
        assert not self.scheduler.requests
        assert not self.executor.requests
        # Block 0 is the null block, which is never free.
        assert self.block_pool.get_num_free_blocks() == self.settings.block_count - 1
        assert not any(block.ref_cnt for block in self.block_pool.blocks[1:])
