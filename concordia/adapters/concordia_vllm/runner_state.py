"""Step retry's view of one model runner, in the engine core's process or in a worker's."""

import sys
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from concordia_retry.baseline import Baseline
from concordia_retry.gpu_state import GpuState
from concordia_retry.kv_pool import KVPool

from .outputs import create_checked_output_class
from .runner import reset_runner
from .support import check_attention_backends, get_page_shape


class RunnerState(GpuState):
    def __init__(self, runner: Any, kv_cache_config: Any) -> None:
        self._runner = runner
        check_attention_backends(runner)
        pool = KVPool(
            runner.kv_caches,
            runner.block_tables.slot_mappings,
            kv_cache_config.num_blocks,
            *get_page_shape(kv_cache_config),
        )
        super().__init__(pool, Baseline(runner.device, pool.address_ranges), runner.device)
        self._module = sys.modules["vllm.v1.worker.gpu.model_runner"]
        self._output_class = vars(self._module)["AsyncOutput"]
        self.remove_output_check = partial(setattr, self._module, "AsyncOutput", self._output_class)

    def install_output_check(self) -> None:
        checked_class = create_checked_output_class(self._output_class, self._output_checker)
        vars(self._module)["AsyncOutput"] = checked_class

    def _get_parameters(self) -> Iterable[Any]:
        return list(self._runner.get_model().parameters())

    def _reset_runner(self) -> None:
        with torch.inference_mode():
            reset_runner(self._runner)
