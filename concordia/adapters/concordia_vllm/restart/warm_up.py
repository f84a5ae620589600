"""A replacement engine on a CPU skips a warm-up that compiles nothing and sizes nothing.

It is a forward pass of the largest batch. vLLM 0.36 always skips it under these conditions.
"""

import os
from collections.abc import Callable
from typing import Any

from concordia_retry.wrapping import wrap_method
from vllm.config import CompilationMode
from vllm.v1.worker.worker_base import WorkerWrapperBase

from .worker_spares import REPLACEMENT_VARIABLE


def install_warm_up_hook() -> None:
    if REPLACEMENT_VARIABLE in os.environ:
        wrap_method(WorkerWrapperBase, "init_device", _initialize_device)


def _initialize_device(original: Callable[..., Any], wrapper: Any) -> Any:
    result = original(wrapper)
    config, runner = wrapper.vllm_config, getattr(wrapper.worker, "model_runner", None)
    if (
        hasattr(runner, "warming_up_model")
        and config.device_config.device_type == "cpu"
        and config.compilation_config.mode == CompilationMode.NONE
        and config.cache_config.kv_cache_memory_bytes is not None
    ):
        wrap_method(runner, "warming_up_model", lambda _original: None)
    return result
