"""Runs the engine with two requests."""

import sys

from tests.fakes.vllm.core import (
    create_config,
)
from tests.fakes.vllm.scheduler import BLOCKS_PER_REQUEST, Request

PROMPTS = {"first": [3, 1, 4, 1, 5], "second": [2, 7, 1]}
STEP_SECONDS = 0.06  # longer than the interval between the adapter's checks


class Server:
    """`outputs` is what the clients have received."""

    def __init__(self, gpu, changes=None):
        self._gpu, self.module = gpu, sys.modules["vllm.v1.engine.core"]
        self.core = self.module.EngineCore(gpu, create_config(changes or {}))
        self.runner, self.executor = self.core.runner, self.core.model_executor
        self.outputs = {}
        for index, (request_id, prompt) in enumerate(PROMPTS.items()):
            block_ids = range(index * BLOCKS_PER_REQUEST, (index + 1) * BLOCKS_PER_REQUEST)
            request = Request(request_id, list(prompt), block_ids)
            self.core.scheduler.requests[request_id] = request
            self.outputs[request_id] = request.token_outputs

    def run_steps(self, step_count, step_seconds=STEP_SECONDS):
        for _ in range(step_count):
            self._gpu.seconds += step_seconds
            step_outputs, _ = self.core.step_fn()
            assert not self._gpu.is_in_step
            for request_id, output in (step_outputs or {}).items():
                self.outputs[request_id].append(output)

    def finish_requests(self):
        self.run_steps(100)
        assert not self.core.scheduler.requests
        return self.outputs


def raise_error():
    raise ValueError("host code failed")
