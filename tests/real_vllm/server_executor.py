"""A FakeExecutor for a real EngineCore process. A prompt's first token can make it crash."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from random import Random

from vllm.v1.executor import Executor

from .engine import Settings
from .executor import FakeExecutor
from .gpu import FakeGpu

SETTINGS = Settings(is_async=True, token_budget=64)
SEGFAULT_TOKEN = 1000
FATAL_POSITION = 12
HANG_FILE = "hang"  # in the model's directory, it makes the next start hang
HOLD_FILE = "hold"  # in the same directory, it keeps every request from passing HOLD_POSITION
HOLD_POSITION = 60
_STEP_SECONDS = 0.01


class ServerExecutor(FakeExecutor):
    uses_ray = False
    is_sleeping = vars(Executor).get("is_sleeping", False)  # a property in 0.36
    sleep, wake_up = Executor.sleep, Executor.wake_up
    reset_mm_cache, reset_encoder_cache = Executor.reset_mm_cache, Executor.reset_encoder_cache
    supported_tasks = ("generate",)
    supports_async_scheduling = Executor.supports_async_scheduling

    def __init__(self, config):
        super().__init__(FakeGpu(SETTINGS.block_count, Random(0)), SETTINGS.windows)
        self.vllm_config = config
        self.is_faulting_batch = self.crash_on_poison
        self.lora_ids, self.sleeping_tags = set(), set()
        self.hold_path = Path(config.model_config.model, HOLD_FILE)
        with suppress(FileNotFoundError):
            Path(config.model_config.model, HANG_FILE).unlink()
            time.sleep(600)

    def crash_on_poison(self, batch):
        time.sleep(_STEP_SECONDS)
        for request_id, positions in batch.items():
            is_poison = self.requests[request_id].tokens[0] == SEGFAULT_TOKEN
            if is_poison and positions.stop > FATAL_POSITION:
                os.kill(os.getpid(), signal.SIGSEGV)
            while positions.stop > HOLD_POSITION and self.hold_path.exists():
                time.sleep(_STEP_SECONDS)

    def collective_rpc(self, method, *arguments, **keywords):
        return [None]

    def add_lora(self, request):
        Path(request.lora_path).stat()
        self.lora_ids.add(request.lora_int_id)
        return True

    def remove_lora(self, lora_id):
        self.lora_ids.remove(lora_id)
        return True

    def list_loras(self):
        return sorted(self.lora_ids)

    def register_failure_callback(self, callback):
        pass

    def shutdown(self):
        pass
